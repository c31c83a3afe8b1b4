import asyncio
import json
import os
import signal
from contextlib import suppress

import anyio
import click

from stayline import StaylineError
from stayline_cli.flags import (
    COUNT,
    ModelName,
    adapter_options,
    flag,
    own_redis_flag,
    prefix_flag,
    record_flags,
)
from stayline_cli.local.child import Child
from stayline_cli.local.stack import LocalStack, local_stack
from stayline_cli.logs import as_text
from stayline_cli.running import asynchronous
from stayline_cli.terminal import ProgressLine, printable, say, show_table
from workers import loader

_STOP_TIMEOUT = 5.0
# A child gets no other `STAYLINE_` variables.
_PASSED_ON = ("STAYLINE_WEBHOOK_SECRET", "STAYLINE_OTLP_ENDPOINT", "STAYLINE_TRACE_WORDS")


@click.command()
@flag("--adapter", default="parrot", help=f"{loader.CHOICES}.")
@adapter_options
@flag("--model", type=ModelName(), show_default="the adapter's name in lower case")
@flag("--slots", type=COUNT, default=64, help="Concurrent sessions per worker.")
@flag(
    "--port",
    type=click.IntRange(0, 65534),
    default=8080,
    help="The first gateway's port. The second gateway uses the next port. 0 picks free ports.",
)
@flag("--webrtc", is_flag=True, help="Also take WebRTC calls. Needs the extra `webrtc`.")
@record_flags
@own_redis_flag
@prefix_flag
@asynchronous
async def dev(
    adapter: str,
    options: dict[str, str],
    model: str | None,
    slots: int,
    port: int,
    webrtc: bool,
    webhook_url: str | None,
    transcript_ttl: float | None,
    redis: str | None,
    prefix: str,
) -> None:
    """Run Redis, two gateways and two workers until Ctrl-C."""
    model = model or loader.default_model(adapter)
    common = ["--drain-timeout=0"]
    for_workers = [f"--model={model}", f"--slots={slots}", *common]
    for_workers += [f"--option={key}={value}" for key, value in options.items()]
    for_gateways = [f"--default-model={model}", *common]
    for_gateways += [f"--transcript-ttl={transcript_ttl}"] if transcript_ttl else []
    for_gateways += ["--webrtc-host=127.0.0.1"] if webrtc else []
    logs = _Logs(progress := ProgressLine())
    async with local_stack(redis, prefix=prefix, on_line=logs.show) as stack:
        stack.environment |= {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
        if webhook_url is not None:
            stack.environment["STAYLINE_WEBHOOK_URL"] = webhook_url
        with progress:
            progress.update("Starting the gateways")
            for number in (port, port and port + 1):
                await stack.gateway(f"--port={number}", *for_gateways)
            # Start the workers one at a time, so that the model is downloaded only once.
            for count in (1, 2):
                progress.update(f"Loading {adapter} in worker {count} of 2")
                await stack.worker(adapter, *for_workers)
        _describe(stack, model, own_redis=redis is None)
        logs.shown = True
        with suppress(asyncio.CancelledError):
            await asyncio.gather(*map(_report_exit, stack.children))
            raise StaylineError("stack_ended", "All gateways and workers have exited")
        logs.shown = False
        await _stop(stack)


class _Logs:
    def __init__(self, progress: ProgressLine) -> None:
        self.shown = False
        self._progress = progress

    def show(self, name: str, line: str) -> None:
        if not self.shown and '"event": "downloading"' in line:
            with suppress(ValueError, KeyError):
                record = json.loads(line)
                self._progress.update(f"Downloading {record['model']}", f"{record['megabytes']} MB")
        elif self.shown:
            try:
                text = as_text(json.loads(line))
            except (ValueError, KeyError, TypeError, AttributeError):
                text = printable(line)
            click.echo(f"{name:9} {text}", err=True)


def _describe(stack: LocalStack, model: str, *, own_redis: bool) -> None:
    rows = [
        {"name": node.name, "pid": node.process.pid, "url": node.url or None, "admin": node.admin}
        for node in stack.nodes.values()
    ]
    show_table(["name", "pid", "url", "admin"], rows)
    urls = " ".join(f"--url {node.url}" for node in stack.nodes.values() if node.url)
    where = f"--redis {stack.redis if own_redis else 'URL'}"
    say()
    say(f"Console:  {stack.nodes['gateway-2'].admin}")
    say(f"Call:     stayline talk FILE.wav {urls}")
    say(f"Sessions: stayline sessions list {where} --prefix {stack.prefix}")
    say(f"Serving the model {model!r}. Try killing a process during a call. Press Ctrl-C to stop.")


async def _report_exit(child: Child) -> None:
    say(f"{child.name} exited with status {await child.wait()}")


async def _stop(stack: LocalStack) -> None:
    for child in stack.children:
        child.signal(signal.SIGTERM)
    with anyio.move_on_after(_STOP_TIMEOUT):
        for child in stack.children:
            await child.wait()
