"""Runs each system on one random model, and prints the tables."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import click
import msgspec
import torch

from bench import environments
from bench.gpu.bandwidth import bytes_per_second
from bench.gpu.job import CHURN_ROWS, STEPS, WARM_UP_STEPS, Figures, Job
from bench.gpu.models import SHAPES, save_random_model
from bench.gpu.search import MAX_CALLS
from stayline import StaylineError
from stayline_cli.terminal import ProgressLine, say, show_table
from workers.adapters.voice.local.devices import parse_devices

_SYSTEMS = ("graphs", "eager", "release", "transformers")
_PARTS = ("decode", "churn", "calls")
# On a CPU, transformers attends over all rows' tokens at once, so more tokens take many minutes.
_MAX_TRANSFORMERS_CPU_TOKENS = 4096
_MAX_BANDWIDTH_BYTES = 4 * 2**30


def _run(system: str, job: Job) -> Figures | None:
    try:
        job = _job_for(system, job)
    except StaylineError as error:
        say(error.message)
        return None
    command = (sys.executable, "-m", "bench.gpu.process", msgspec.json.encode(job).decode())
    # On a GPU, transformers would download a flash attention kernel.
    env = {"HF_HUB_OFFLINE": "1", **os.environ}
    result = subprocess.run(command, cwd=environments.ROOT, stdout=subprocess.PIPE, env=env)
    if result.returncode:
        return None
    return msgspec.json.decode(result.stdout.splitlines()[-1], type=Figures)


def _job_for(system: str, job: Job) -> Job:
    job = msgspec.structs.replace(job, system=system)
    if system == "release":
        release = str(environments.released_source())
        return msgspec.structs.replace(job, release=release, calls=False)
    if system == "transformers" and job.device == "cpu":
        rows = tuple(n for n in job.rows if n * job.tokens <= _MAX_TRANSFORMERS_CPU_TOKENS)
        return msgspec.structs.replace(job, rows=rows)
    return job


def _ms(seconds: float | None) -> str | None:
    return None if seconds is None else f"{seconds * 1000:.1f}"


def _report(job: Job, results: Mapping[str, Figures], limits: Mapping[int, float]) -> None:
    steps = [
        {"rows": str(rows), "limit": _ms(limits[rows])}
        | {name: _ms(figures.decode.get(rows)) for name, figures in results.items()}
        for rows in job.rows
    ]
    if job.churn:
        steps.append(
            {"rows": f"{CHURN_ROWS}, joining and leaving", "limit": None}
            | {name: _ms(figures.churn) for name, figures in results.items()}
        )
    if steps:
        say("")
        say(f"One step in ms, with about {job.tokens} tokens in each row:")
        show_table(list(steps[0]), steps)
    for name, figures in results.items():
        if figures.attention:
            say(f"{name} used the attention `{figures.attention}`")
        if waits := sorted(figures.first_sentence.items()):
            held = max((calls for calls, wait in waits if wait <= job.deadline), default=0)
            say("")
            calls = f"at least {held}" if held >= MAX_CALLS else held
            say(f"{name}: {calls} calls get their first sentence within {job.deadline:g} s at p95")
            say("That counts the chat step alone, without transcription, speech or the broker.")
            show_table(["calls", "p95 ms"], [{"calls": n, "p95 ms": _ms(s)} for n, s in waits])


@click.command(context_settings={"show_default": True})
@click.option("--device", "device_name", help="A torch device.  [default: cuda if there is one]")
@click.option(
    "--shape",
    type=click.Choice(list(SHAPES)),
    help="The model's shape.  [default: Qwen3-4B on a GPU, SmolLM2-135M on a CPU]",
)
@click.option(
    "--system",
    "systems",
    type=click.Choice(_SYSTEMS),
    multiple=True,
    help="A system to measure. Can be repeated.  [default: all that the device can run]",
)
@click.option(
    "--part",
    "parts",
    type=click.Choice(_PARTS),
    multiple=True,
    default=_PARTS,
    help="A part of the benchmark. Can be repeated.",
)
@click.option(
    "--rows",
    type=click.IntRange(1, 256),
    multiple=True,
    default=[1, 8, 32, 64],
    help="A batch size for `decode`. Can be repeated.",
)
@click.option(
    "--tokens",
    type=click.IntRange(WARM_UP_STEPS + STEPS + 1, 4096),
    default=500,
    help="The tokens in each row.",
)
@click.option(
    "--deadline-ms",
    type=click.IntRange(1),
    default=800,
    help="For `calls`: the time that the chat stage has for the first sentence.",
)
def main(
    device_name: str | None,
    shape: str | None,
    systems: Sequence[str],
    parts: Sequence[str],
    rows: tuple[int, ...],
    tokens: int,
    deadline_ms: int,
) -> None:
    """Benchmark the chat step, with random weights in the shape of a real model."""
    try:
        (device,) = parse_devices(device_name)
    except (RuntimeError, ValueError) as error:
        raise click.BadParameter(str(error), param_hint="--device") from None
    is_gpu = device.type == "cuda"
    if "graphs" in systems and not is_gpu:
        raise click.UsageError("The system `graphs` needs a CUDA device")
    systems = systems or [system for system in _SYSTEMS if is_gpu or system != "graphs"]
    shape = shape or ("Qwen3-4B" if is_gpu else "SmolLM2-135M")
    with tempfile.TemporaryDirectory() as folder, ProgressLine() as progress:
        progress.update("Saving a random model")
        weight_bytes, token_bytes = save_random_model(shape, device, Path(folder))
        bandwidth = bytes_per_second(device, min(2 * weight_bytes, _MAX_BANDWIDTH_BYTES))
        torch.cuda.empty_cache()
        hardware = (
            torch.cuda.get_device_name(device) if is_gpu else f"{torch.get_num_threads()} threads"
        )
        progress.say(f"Random weights in the shape of {shape}: {weight_bytes / 1e9:.2f} GB")
        progress.say(f"{device} ({hardware}) reads {bandwidth / 1e9:.0f} GB/s")
        job = Job(
            system="",
            folder=folder,
            device=str(device),
            tokens=tokens,
            rows=rows if "decode" in parts else (),
            churn="churn" in parts,
            calls="calls" in parts,
            deadline=deadline_ms / 1000,
        )
        results = {}
        for system in systems:
            progress.update(system)
            results[system] = _run(system, job)
    row_bytes = (tokens - STEPS // 2) * token_bytes
    limits = {count: (weight_bytes + count * row_bytes) / bandwidth for count in job.rows}
    _report(job, {name: figures or Figures() for name, figures in results.items()}, limits)
    if failed := [name for name, figures in results.items() if figures is None]:
        raise click.ClickException(f"These systems failed, as shown above: {', '.join(failed)}")


if __name__ == "__main__":
    main()
