"""Sends a process's heartbeats to every shard. Sessions have no heartbeats of their own.

The heartbeats run in their own thread, so a model that blocks the event loop does not look dead.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from threading import Thread

import anyio
from anyio.abc import TaskGroup

from broker.concurrency.background_tasks import keep_running
from broker.connection.errors import gather_available
from broker.connection.topology import Topology, open_topology
from broker.fleet.heartbeat import ShardHeartbeat
from broker.schema.keys import ShardKeys
from broker.schema.lease import milliseconds
from broker.schema.member import Member
from broker.store import Store

_LEAVE_TIMEOUT = 1.0
# How long the timeout stays lengthened after a stall.
_LONGER_TIMEOUT_SECONDS = 600.0


class Liveness:
    """Runs the heartbeats, and pauses them once the main loop is blocked for `stall_limit`."""

    def __init__(
        self, store: Store, process: str, member: Member, timeout: float, stall_limit: float
    ) -> None:
        self.timeout = timeout
        self.on_orders: Callable[[list[str]], None] = lambda orders: None
        self._store = store
        self._process = process
        self._member = member
        self.stall_limit = stall_limit
        self._main_loop = asyncio.get_running_loop()
        self._thread_loop = asyncio.new_event_loop()
        self._probe_sent_at: float | None = None
        self._longer_timeout, self._longer_until = timeout, 0.0
        # The heartbeat thread owns these.
        self._heartbeats: list[ShardHeartbeat] = []
        self._started: Future[tuple[Topology, TaskGroup]] = Future()
        self._leaving = asyncio.Event()

    @property
    def alive_on(self) -> set[int]:
        return {number for number, heartbeat in enumerate(self._heartbeats) if heartbeat.is_alive}

    def witness(self, shard: ShardKeys) -> str | None:
        """Return this process's id if its reaper may mark other processes as absent."""
        # A fault that recently closed its own presence connection may have closed theirs too.
        heartbeats = self._heartbeats[shard.number : shard.number + 1]
        return self._process if heartbeats and heartbeats[0].presence.is_stable else None

    async def announce(self) -> None:
        """Wait until every shard that answers, including new shards, has the current `member`."""
        await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self._beat(), self._thread_loop))

    def allow_for_stall(self, seconds: float) -> None:
        """Temporarily raise the timeout to twice the length of a stall, up to `stall_limit`.

        Code that holds the GIL stops the heartbeat thread too. Without a longer timeout, each
        worker that ran the same code would be declared dead in turn.
        """
        wanted = min(2 * seconds, self.stall_limit)
        if wanted > self.timeout:
            self._longer_timeout = max(wanted, self._current_timeout())
            self._longer_until = time.monotonic() + _LONGER_TIMEOUT_SECONDS
            self.announce_soon()

    def _current_timeout(self) -> float:
        return self._longer_timeout if time.monotonic() < self._longer_until else self.timeout

    def announce_soon(self) -> None:
        for heartbeat in self._heartbeats:
            self._thread_loop.call_soon_threadsafe(heartbeat.beat_soon)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        stopped = self._main_loop.create_future()

        def run() -> None:
            try:
                with asyncio.Runner(loop_factory=lambda: self._thread_loop) as runner:
                    runner.run(self._run_thread())
            except Exception as error:
                if self._started.done():
                    raise
                self._started.set_exception(error)
            finally:
                with suppress(RuntimeError):
                    self._main_loop.call_soon_threadsafe(stopped.set_result, None)

        # Mark the future as running, so that cancelling the caller cannot cancel it.
        self._started.set_running_or_notify_cancel()
        Thread(target=run, name="liveness", daemon=True).start()
        try:
            await asyncio.wrap_future(self._started)
            await self.announce()
            yield
        finally:
            with suppress(RuntimeError):
                self._thread_loop.call_soon_threadsafe(self._leaving.set)
            with anyio.CancelScope(shield=True):
                await asyncio.wait([stopped])

    async def _deliver_orders(self, orders: list[str]) -> None:
        """Call `on_orders` from a task, because anyio cannot find its event loop in a callback."""
        self.on_orders(orders)

    # The methods below run in the heartbeat thread.

    async def _run_thread(self) -> None:
        endpoint = self._store.topology.endpoint
        async with open_topology(endpoint) as topology, anyio.create_task_group() as tasks:
            self._started.set_result((topology, tasks))
            await self._leaving.wait()
            with anyio.move_on_after(_LEAVE_TIMEOUT):
                await asyncio.gather(*(heartbeat.leave() for heartbeat in self._heartbeats))
            tasks.cancel_scope.cancel()

    async def _beat(self) -> None:
        topology, tasks = self._started.result()
        for shard in self._store.shards[len(self._heartbeats) :]:
            heartbeat = ShardHeartbeat(
                topology,
                shard,
                self._process,
                self._current_timeout,
                self._describe,
                self._on_orders,
                is_worker=self._member.role == "worker",
            )
            self._heartbeats.append(heartbeat)
            tasks.start_soon(keep_running, heartbeat.run)
        await gather_available(heartbeat.beat() for heartbeat in self._heartbeats)

    def _describe(self) -> Member | None:
        if (stalled := self._measure_stall()) > self.stall_limit or self._leaving.is_set():
            return None
        self._member.stalled_ms = milliseconds(stalled)
        return self._member

    def _on_orders(self, orders: list[str]) -> None:
        asyncio.run_coroutine_threadsafe(self._deliver_orders(orders), self._main_loop)

    def _measure_stall(self) -> float:
        """Return how long a probe callback has been waiting for the main event loop."""
        now, since = time.monotonic(), self._probe_sent_at
        if since is None:
            self._probe_sent_at = now
            self._main_loop.call_soon_threadsafe(setattr, self, "_probe_sent_at", None)
        return 0 if since is None else now - since
