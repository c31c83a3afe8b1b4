"""The longest silence that each caller hears when a process is taken from under its call."""

import asyncio
import gc
import signal
import time

import click
import numpy as np

from bench.callers import all_hear_more, calling
from bench.light_callers import calling_lightly
from stayline_cli.local.stack import local_stack
from stayline_cli.running import asynchronous
from stayline_cli.terminal import ProgressLine, show_table

Fault = tuple[str, signal.Signals] | None

FAULTS: dict[str, Fault] = {
    "none": None,
    "gateway-killed": ("gateway", signal.SIGKILL),
    "gateway-drained": ("gateway", signal.SIGTERM),
    "worker-killed": ("worker", signal.SIGKILL),
    "worker-drained": ("worker", signal.SIGTERM),
    "worker-frozen": ("worker", signal.SIGSTOP),
}
# A process judges others by their presence only once it has run for one liveness timeout.
_WARM_UP = 3.5
_AFTERMATH = 1.5


async def silences(fault: Fault, calls: int, client: str) -> list[float]:
    """Every call is on the process that goes. Each is checked byte for byte."""
    slots = f"--slots={calls}"
    async with local_stack() as stack:
        worker, gateway, spare = await asyncio.gather(
            stack.worker("echo", slots), stack.gateway(), stack.gateway()
        )
        urls = [gateway.url, spare.url]
        async with (calling_lightly if client == "light" else calling)(urls, calls) as callers:
            await stack.worker("echo", slots)
            await asyncio.sleep(_WARM_UP)
            struck_at = time.monotonic()
            if fault is not None:
                victim = (worker if fault[0] == "worker" else gateway).process
                victim.signal(fault[1])
                if fault[1] != signal.SIGSTOP:
                    await victim.wait()
            await all_hear_more(callers)
            await asyncio.sleep(_AFTERMATH)
        return [caller.longest_silence(struck_at) * 1000 for caller in callers]


@click.command(context_settings={"show_default": True})
@click.argument("faults", nargs=-1, type=click.Choice(list(FAULTS)))
@click.option("--calls", type=click.IntRange(1), default=50)
@click.option("--rounds", type=click.IntRange(1), default=10, help="Each has a fresh stack.")
@click.option(
    "--client",
    type=click.Choice(["light", "stayline"]),
    default="light",
    help="All callers share one process, so with `stayline` they mostly wait for each other.",
)
@asynchronous
async def main(faults: tuple[str, ...], calls: int, rounds: int, client: str) -> None:
    """Report the longest gap between two audio deltas of a call, in ms. With no fault it is 20."""
    # Or this process's own collections would be heard as silence.
    gc.disable()
    rows = []
    with ProgressLine() as progress:
        for name in faults or FAULTS:
            heard: list[float] = []
            for index in range(rounds):
                progress.update(name, f"round {index + 1} of {rounds}")
                gc.collect()
                heard += await silences(FAULTS[name], calls, client)
            p50, p99, most = (round(ms) for ms in np.percentile(heard, [50, 99, 100]))
            rows.append({"fault": name, "calls": len(heard), "p50": p50, "p99": p99, "max": most})
    show_table(list(rows[0]), rows)


if __name__ == "__main__":
    main()
