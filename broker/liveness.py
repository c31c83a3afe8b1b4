"""Proof of life, which is per process and not per session.

It runs in a thread of its own, so a model that holds up the event loop does not look dead.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from threading import Thread

import anyio
import msgspec

from broker.fleet import Member
from broker.keys import ShardKeys
from broker.lease import milliseconds
from broker.link import Backoff, Link
from broker.messages import Heartbeat
from broker.scripts import run_script
from broker.store import Store
from stayline import StaylineError

_BEATS_PER_TIMEOUT = 6
_LEAVE_TIMEOUT = 1.0


class Liveness:
    """Heartbeats stop while the event loop has stood still for longer than `stall_limit`."""

    def __init__(
        self, store: Store, process: str, member: Member, timeout: float, stall_limit: float
    ) -> None:
        self.timeout = timeout
        self.on_orders: Callable[[list[str]], None] = lambda orders: None
        self._store = store
        self._process = process
        self._member = member
        self._stall_limit = stall_limit
        self._interval = timeout / _BEATS_PER_TIMEOUT
        self._main_loop = asyncio.get_running_loop()
        self._own_loop = asyncio.new_event_loop()
        self._proven_at = self._presence_lost_at = time.monotonic() - timeout
        self._unanswered_since: float | None = None
        # These belong to the thread. The timeout is short enough to replace a stalled link in time.
        self._link = Link(store.endpoint, "heartbeat", timeout=timeout / 3)
        self._beating = asyncio.Lock()
        self._beat_now = asyncio.Event()
        self._leaving = asyncio.Event()

    @property
    def proven(self) -> bool:
        return time.monotonic() - self._proven_at < self.timeout

    @property
    def witness(self) -> str | None:
        """This process, unless it lost its own presence lately: then others may have too."""
        return self._process if time.monotonic() - self._presence_lost_at > self.timeout else None

    async def announce(self) -> None:
        """Wait until every shard has the member's present description."""
        await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self._beat(), self._own_loop))

    def announce_soon(self) -> None:
        self._own_loop.call_soon_threadsafe(self._beat_now.set)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        stopped = self._main_loop.create_future()

        def run() -> None:
            with asyncio.Runner(loop_factory=lambda: self._own_loop) as runner:
                runner.run(self._live())
            with suppress(RuntimeError):
                self._main_loop.call_soon_threadsafe(stopped.set_result, None)

        Thread(target=run, name="liveness", daemon=True).start()
        try:
            await self.announce()
            yield
        finally:
            self._own_loop.call_soon_threadsafe(self._leaving.set)
            with anyio.CancelScope(shield=True):
                await asyncio.wait([stopped])

    async def _pass_on(self, orders: list[str]) -> None:
        """In a task, since anyio cannot find its event loop from a plain callback."""
        self.on_orders(orders)

    # All that follows runs in the thread.

    async def _live(self) -> None:
        async with self._link, anyio.create_task_group() as presences:
            for shard in self._store.shards:
                presences.start_soon(self._be_present, shard)
            async with anyio.create_task_group() as beats:
                beats.start_soon(self._keep_beating)
                await self._leaving.wait()
                beats.cancel_scope.cancel()
            with anyio.move_on_after(_LEAVE_TIMEOUT), suppress(StaylineError):
                await self._leave()
            presences.cancel_scope.cancel()

    async def _keep_beating(self) -> None:
        backoff = Backoff()
        while True:
            self._beat_now.clear()
            try:
                await self._beat()
            except StaylineError:
                await backoff.wait()
                continue
            backoff = Backoff()
            with anyio.move_on_after(self._interval):
                await self._beat_now.wait()

    async def _beat(self) -> None:
        async with self._beating:
            started, stalled = time.monotonic(), self._stall()
            if stalled > self._stall_limit or self._leaving.is_set():
                return
            self._member.stalled_ms = milliseconds(stalled)
            for shard in self._store.shards:
                await self._beat_on(shard)
            self._proven_at = started

    async def _beat_on(self, shard: ShardKeys) -> None:
        process = self._process
        heartbeat = Heartbeat(
            process=process,
            channel=shard.presence(process),
            timeout_ms=milliseconds(self.timeout),
            description=msgspec.json.encode(self._member).decode(),
            model=self._member.model,
        )
        keys = [*shard.of_fleet, shard.feed(process), shard.orders(process)]
        if orders := (await run_script(self._link, "heartbeat", keys, heartbeat)).orders:
            asyncio.run_coroutine_threadsafe(self._pass_on(orders), self._main_loop)

    def _stall(self) -> float:
        """How long the event loop has left a callback waiting."""
        now, since = time.monotonic(), self._unanswered_since
        if since is None:
            self._unanswered_since = now
            self._main_loop.call_soon_threadsafe(setattr, self, "_unanswered_since", None)
        return 0 if since is None else now - since

    async def _be_present(self, shard: ShardKeys) -> None:
        backoff = Backoff()
        while True:
            async with Link(self._store.endpoint, "presence", timeout=self.timeout) as link:
                with suppress(StaylineError):
                    await link.call(("SSUBSCRIBE", shard.presence(self._process)))
                    self._beat_now.set()
                    try:
                        while await link.is_quiet_for(self.timeout):
                            await link.call(("PING",))
                            backoff = Backoff()
                    finally:
                        self._presence_lost_at = time.monotonic()
                        self._beat_now.set()
            await backoff.wait()

    async def _leave(self) -> None:
        """Be dead at once, so that whatever this process still holds is reaped without a wait."""
        async with self._beating:
            for shard in self._store.shards:
                await self._link.pipeline(
                    [
                        ("HDEL", shard.fleet, self._process),
                        ("ZADD", shard.processes, 0, self._process),
                        ("UNLINK", shard.feed(self._process)),
                    ]
                )
