"""Runs each system on one set of calls, and prints the tables."""

import asyncio
import os
import statistics
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import click
import msgspec

from bench import environments
from bench.turns import run_stayline
from bench.turns.calls import Detected, LabelledCall
from bench.turns.corpus import SETS, call_files
from bench.turns.scoring import Outcome, outcomes, summary
from stayline import StaylineError
from stayline_cli.running import asynchronous
from stayline_cli.terminal import ProgressLine, say, show_table

_System = Callable[[Sequence[Path], Callable[[int], None]], Awaitable[list[Detected]]]

_PIPECAT_VARIABLES = {"ORT_DISABLE_TELEMETRY": "1", "OPENBLAS_NUM_THREADS": "1"}


async def _pipecat(files: Sequence[Path], on_call: Callable[[int], None]) -> list[Detected]:
    on_call(0)
    process = await asyncio.create_subprocess_exec(
        environments.pipecat_python(),
        *("-m", "bench.turns.run_pipecat"),
        *files,
        cwd=environments.ROOT,
        env=os.environ | _PIPECAT_VARIABLES,
        stdout=asyncio.subprocess.PIPE,
    )
    assert process.stdout is not None
    results = []
    async for line in process.stdout:
        results.append(msgspec.json.decode(line, type=Detected))
        on_call(len(results))
    if await process.wait():
        raise StaylineError("did_not_start", "Pipecat failed with the error above")
    return results


_SYSTEMS: dict[str, _System] = {
    "pipecat": _pipecat,
    "semantic": partial(run_stayline.detect, vad="auto", eagerness="auto"),
    "semantic-low": partial(run_stayline.detect, vad="auto", eagerness="low"),
    "semantic-high": partial(run_stayline.detect, vad="auto", eagerness="high"),
    "server": partial(run_stayline.detect, vad="auto", eagerness=None),
    "server-light": partial(run_stayline.detect, vad="light", eagerness=None),
}
_TABLES: dict[str, Callable[[Outcome], str]] = {
    "calls": lambda outcome: "all",
    "format": lambda outcome: outcome.encoding,
    "noise": lambda outcome: outcome.noise,
    "scene": lambda outcome: outcome.scene.group,
}


async def _measure(name: str, files: Sequence[Path], progress: ProgressLine) -> list[Outcome]:
    detected = await _SYSTEMS[name](files, lambda n: progress.update(name, f"{n} of {len(files)}"))
    model_seconds = statistics.median([s for d in detected for s in d.model_seconds] or [0])
    if model_seconds:
        progress.say(f"{name}: the model takes {model_seconds * 1000:.0f} ms of CPU for a pause")
    return [
        outcome
        for path, one in zip(files, detected, strict=True)
        for outcome in outcomes(LabelledCall.read(path), one, model_seconds)
    ]


def _report(results: Mapping[str, Sequence[Outcome]]) -> None:
    for column, key in _TABLES.items():
        rows = [
            {column: value, "system": name} | summary([o for o in scenes if key(o) == value])
            for value in sorted({key(o) for scenes in results.values() for o in scenes})
            for name, scenes in results.items()
        ]
        say("")
        show_table(list(rows[0]), rows)


@click.command(context_settings={"show_default": True})
@click.option(
    "--system",
    "systems",
    type=click.Choice(list(_SYSTEMS)),
    multiple=True,
    default=["pipecat", "semantic", "server"],
    help="A system to measure. Can be repeated.",
)
@click.option(
    "--calls",
    type=click.Choice(list(SETS)),
    default="report",
    help="The set of calls. Choose settings only on `tuning`.",
)
@click.option("--seed", type=click.IntRange(0), default=0, help="Varies order, levels and noise.")
@asynchronous
async def main(systems: Sequence[str], calls: str, seed: int) -> None:
    """Benchmark turn detection. Times are in ms."""
    with ProgressLine() as progress:
        progress.update("Building the calls")
        files = call_files(calls, seed)
        results = {name: await _measure(name, files, progress) for name in systems}
    _report(results)


if __name__ == "__main__":
    main()
