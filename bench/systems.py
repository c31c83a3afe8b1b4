"""Starts Stayline and the baselines as real processes, and reads their CPU and memory use."""

import asyncio
import sys
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from redis.asyncio import Redis

from bench import environments
from bench.baselines.bare_echo import BareCaller
from stayline_cli.load.caller import Caller
from stayline_cli.load.conversation import ConversationCaller
from stayline_cli.load.realtime import CallerSettings, RealtimeCaller
from stayline_cli.local.child import Child
from stayline_cli.local.redis import own_redis
from stayline_cli.local.stack import local_stack
from workers.adapters import script

# Seconds until Stayline starts to trim its logs, so that samples include the cost of trimming.
_WARM_UP = 16


class System(NamedTuple):
    processes: dict[str, Child]
    url: str
    new_caller: Callable[[int], Caller]
    redis: str = ""
    warm_up: float = 1

    def cpu_seconds(self) -> dict[str, float]:
        """Return the CPU time of each process, including its threads. "callers" is this process."""
        used = {name: cpu_seconds(child.pid) for name, child in self.processes.items()}
        return used | {"callers": time.process_time()}

    async def memory(self) -> dict[str, int]:
        """Return each process's resident bytes. For Redis, what counts against `maxmemory`."""
        used = {name: resident_bytes(child.pid) for name, child in self.processes.items()}
        async with Redis.from_url(self.redis) as redis:
            return used | {"redis": (await redis.info("memory"))["used_memory"]}


def cpu_seconds(pid: int) -> float:
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def resident_bytes(pid: int) -> int:
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmRSS:")[2].split()[0]) * 1024


@asynccontextmanager
async def stayline(
    *flags: str, ack_every: int = 0, released: bool = False
) -> AsyncIterator[System]:
    """Start Stayline with the `echo` adapter. `flags` go to both the gateway and the worker."""
    async with _stack(flags, ("echo", *flags), released) as system:
        settings = CallerSettings(urls=[system.url], ack_every=ack_every)
        yield system._replace(new_caller=partial(RealtimeCaller, settings=settings))


@asynccontextmanager
async def scripted(*worker_flags: str, released: bool = False) -> AsyncIterator[System]:
    """Start Stayline with the `script` adapter, which the release loads as a file."""
    async with _stack((), (f"{script.__file__}:Script", *worker_flags), released) as system:
        yield system


@asynccontextmanager
async def _stack(
    gateway_flags: Sequence[str], worker_arguments: Sequence[str], released: bool
) -> AsyncIterator[System]:
    async with own_redis() as redis, local_stack(redis.url) as stack:
        if released:
            stack.environment["PYTHONPATH"] = str(environments.released_source())
        adapter, *worker_flags = worker_arguments
        gateway, worker = await asyncio.gather(
            stack.gateway(*gateway_flags), stack.worker(adapter, "--slots=100000", *worker_flags)
        )
        processes = {"gateway": gateway.process, "worker": worker.process, "redis": redis.process}
        yield System(
            processes, gateway.url, _conversation_callers(gateway.url), redis.url, _WARM_UP
        )


def _conversation_callers(url: str) -> Callable[[int], Caller]:
    return partial(ConversationCaller, settings=CallerSettings(urls=[url], model="script"))


async def _baseline(
    cleanup: AsyncExitStack, module: str, *arguments: str, python: str = sys.executable
) -> tuple[Child, str]:
    command = [python, "-m", f"bench.baselines.{module}", *arguments]
    cleanup.push_async_callback((child := await Child.start(module, command)).kill)
    return child, (await child.line_with("ready")).removeprefix("ready ")


@asynccontextmanager
async def pipecat() -> AsyncIterator[System]:
    async with AsyncExitStack() as cleanup:
        python = str(environments.pipecat_python())
        server, url = await _baseline(cleanup, "pipecat_bot.server", python=python)
        yield System({"worker": server}, url, _conversation_callers(url), warm_up=_WARM_UP)


@asynccontextmanager
async def socket_io() -> AsyncIterator[System]:
    # Import here, so that the other systems run without the `bench` extra.
    from bench.baselines.socket_io import SocketIoCaller

    async with own_redis() as redis, AsyncExitStack() as cleanup:
        (gateway, url), (worker, _) = await asyncio.gather(
            *(_baseline(cleanup, "socket_io", role, redis.url) for role in ("gateway", "worker"))
        )
        processes = {"gateway": gateway, "worker": worker, "redis": redis.process}
        yield System(processes, url, partial(SocketIoCaller, url=url))


@asynccontextmanager
async def bare_echo() -> AsyncIterator[System]:
    async with AsyncExitStack() as cleanup:
        server, url = await _baseline(cleanup, "bare_echo")
        yield System({"gateway": server}, url, partial(BareCaller, url=url))


Starter = Callable[[], AbstractAsyncContextManager[System]]
