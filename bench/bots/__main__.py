"""`python -m bench.bots`: measures the example bots on model servers that answer at once."""

import asyncio
import signal
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import aiohttp
import click
import numpy as np

from bench import environments
from bench.bots.caller import TURN_SECONDS, Caller
from bench.bots.models import model_server
from bench.sampling import Row, spread
from bench.systems import cpu_seconds, resident_bytes
from stayline_cli.local.child import Child
from stayline_cli.local.stack import LocalStack, local_stack
from stayline_cli.running import asynchronous
from stayline_cli.terminal import ProgressLine, show_table

_EXAMPLES = environments.ROOT / "examples"
_OPTIONS = {
    "pipecat": f"-obot={_EXAMPLES / 'pipecat_bot.py'}",
    "livekit": f"-oagent={_EXAMPLES / 'livekit_agent.py'}",
}
_ALONE = "pipecat-alone"
_TURNS = 2
# A system holds its calls while this share of the answers starts within this many seconds of the
# slowest answer of a single call. The wait depends on the verdict of the framework's turn model.
_PERCENTILE, _MAX_EXTRA_WAIT = 95, 0.5


def _python(framework: str) -> str:
    return str(environments.python_with(Path(__file__).with_name(f"{framework}.txt")))


async def _worker(stack: LocalStack, framework: str) -> Child:
    flags = (_OPTIONS[framework], "--model=bot", "--slots=1000", "--max-lag=never")
    return (await stack.worker(framework, *flags, python=_python(framework))).process


@asynccontextmanager
async def _system(name: str) -> AsyncIterator[tuple[str, Child, LocalStack]]:
    """Yield the URL to call, and the process that runs the bots."""
    async with model_server() as variables, local_stack() as stack:
        stack.environment |= variables
        if name != _ALONE:
            gateway, worker = await asyncio.gather(stack.gateway(), _worker(stack, name))
            yield gateway.url, worker, stack
            return
        module, file = "bench.baselines.pipecat_bot.own_transport", _EXAMPLES / "pipecat_bot.py"
        command = [_python("pipecat"), "-m", module, str(file)]
        stack.children.append(server := await Child.start(name, command, variables))
        yield (await server.line_with("ready")).removeprefix("ready "), server, stack


@asynccontextmanager
async def _calling(url: str, count: int) -> AsyncIterator[list[Caller]]:
    """Start the calls evenly over one turn, so that they do not all speak at once."""
    callers = [Caller() for _ in range(count)]
    async with AsyncExitStack() as cleanup:
        http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        await cleanup.enter_async_context(http)
        for index, caller in enumerate(callers):
            await asyncio.sleep(TURN_SECONDS / count if index else 0)
            cleanup.callback(asyncio.create_task(caller.run(http, url)).cancel)
        yield callers


async def _load(name: str, calls: int, single_wait: float | None) -> tuple[Row, float]:
    """Return a row of the table, and the longest wait for an answer."""
    async with _system(name) as (url, bots, _), _calling(url, calls) as callers:
        began, before = time.monotonic(), cpu_seconds(bots.pid)
        await asyncio.sleep(_TURNS * TURN_SECONDS + 1)
        cpu = (cpu_seconds(bots.pid) - before) / calls / (time.monotonic() - began)
        waits = [caller.wait_after(turn) for caller in callers for turn in range(_TURNS)]
        p50, high = np.percentile(waits, [50, _PERCENTILE])
        row: Row = {
            "system": name,
            "calls": calls,
            "held": "yes" if high < (single_wait or high) + _MAX_EXTRA_WAIT else "no",
            "wait p50 ms": round(p50 * 1000),
            f"wait p{_PERCENTILE} ms": round(high * 1000),
            "CPU ms/s": round(cpu * 1000),
            "memory MB": resident_bytes(bots.pid) >> 20,
        }
        return row, max(waits)


async def _silence(framework: str, number: signal.Signals) -> float:
    """Return the longest gap in an answer whose worker gets the signal one second into it."""
    async with _system(framework) as (url, worker, stack), _calling(url, 1) as (caller,):
        while not caller.arrivals:
            await asyncio.sleep(0.01)
        await _worker(stack, framework)
        turn = 0 if time.monotonic() < caller.speech_ends(0) else 1
        while caller.arrivals[-1] < caller.speech_ends(turn):
            await asyncio.sleep(0.01)
        await asyncio.sleep(1)
        lost_at = time.monotonic()
        worker.signal(number)
        await asyncio.sleep(5)
        assert caller.arrivals[-1] > lost_at + 1, "the answer did not continue"
        return caller.longest_gap(since=lost_at) * 1000


@click.command(context_settings={"show_default": True})
@click.argument("systems", nargs=-1, type=click.Choice([*_OPTIONS, _ALONE]))
@click.option("--calls", multiple=True, type=click.IntRange(1), default=(10, 15, 20, 30))
@click.option("--rounds", type=click.IntRange(0), default=3, help="Repeats of each fault.")
@asynchronous
async def main(systems: tuple[str, ...], calls: tuple[int, ...], rounds: int) -> None:
    """Raise the load until a system does not hold its calls. Then kill and drain a worker."""
    loads: list[Row] = []
    silences: list[Row] = []
    with ProgressLine() as progress:
        for name in systems or (*_OPTIONS, _ALONE):
            single_wait = None
            for count in (1, *calls):
                progress.update(name, f"{count} calls")
                row, wait = await _load(name, count, single_wait)
                loads.append(row)
                single_wait = single_wait or wait
                if row["held"] == "no":
                    break
            faults = {"killed": signal.SIGKILL, "drained": signal.SIGTERM}
            for fault, number in faults.items() if rounds and name != _ALONE else ():
                progress.update(name, fault)
                gaps = [await _silence(name, number) for _ in range(rounds)]
                silences.append({"system": name, "worker": fault, "gap ms": spread(gaps, 0)})
    for rows in filter(None, (loads, silences)):
        show_table(list(rows[0]), rows)


if __name__ == "__main__":
    main()
