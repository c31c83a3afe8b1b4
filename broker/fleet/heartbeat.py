"""A process's heartbeat on one shard, independent of any other shard's outage."""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import anyio
import msgspec

from broker.concurrency.backoff import Backoff
from broker.connection.link import Link
from broker.connection.scripts import run_script
from broker.connection.topology import Topology
from broker.fleet.presence import Presence
from broker.schema.keys import ShardKeys
from broker.schema.lease import milliseconds
from broker.schema.member import Member
from broker.schema.messages import Heartbeat
from stayline import StaylineError

_BEATS_PER_TIMEOUT = 6


class ShardHeartbeat:
    """Sends heartbeats to one shard, except while `describe` returns `None`."""

    def __init__(
        self,
        topology: Topology,
        shard: ShardKeys,
        process: str,
        current_timeout: Callable[[], float],
        describe: Callable[[], Member | None],
        on_orders: Callable[[list[str]], None],
        *,
        is_worker: bool,
    ) -> None:
        self._shard = shard
        self._process = process
        self._current_timeout = current_timeout
        self._timeout = timeout = current_timeout()
        self._describe = describe
        self._on_orders = on_orders
        self._is_worker = is_worker
        self.presence = Presence(topology, shard, process, timeout, self.beat_soon)
        # A short timeout leaves time to replace a stalled connection before the heartbeat expires.
        self._link = Link(topology, shard.shard, "heartbeat", timeout=timeout / 3)
        self._last_beat_at = time.monotonic() - timeout
        self._failed = False
        self._beating = asyncio.Lock()
        self._beat_now = asyncio.Event()

    @property
    def is_alive(self) -> bool:
        return not self._failed and time.monotonic() - self._last_beat_at < self._timeout

    def beat_soon(self) -> None:
        self._beat_now.set()

    async def run(self) -> None:
        async with self._link, anyio.create_task_group() as tasks:
            tasks.start_soon(partial(self.presence.run, is_worker=self._is_worker))
            backoff, due = Backoff(), math.inf
            while True:
                self._beat_now.clear()
                try:
                    await self.beat()
                except StaylineError:
                    await backoff.wait()
                    continue
                if (delay := time.monotonic() - due) > 0:
                    self.presence.note_delay(delay)
                interval = self._timeout / _BEATS_PER_TIMEOUT
                backoff, due = Backoff(), time.monotonic() + interval
                with anyio.move_on_after(interval):
                    await self._beat_now.wait()

    async def beat(self) -> None:
        shard, process = self._shard, self._process
        async with self._beating:
            started = time.monotonic()
            if (member := self._describe()) is None:
                return
            if self._is_worker:
                member = msgspec.structs.replace(member, grace_ms=milliseconds(self.presence.grace))
            heartbeat = Heartbeat(
                process=process,
                # Until the grace period includes the time to connect, only heartbeats count.
                channel=shard.presence(process) if self.presence.has_connected else None,
                timeout_ms=milliseconds(self._current_timeout()),
                description=msgspec.json.encode(member).decode(),
                model=member.model,
                is_pool=member.is_pool or None,
                reconnected=self._failed or None,
            )
            keys = [*shard.of_fleet, shard.feed(process), shard.orders(process)]
            try:
                reply = await run_script(self._link, "fleet/heartbeat", keys, heartbeat)
            except StaylineError:
                self._failed = True
                raise
            self._last_beat_at, self._failed = started, False
        if reply.orders:
            self._on_orders(reply.orders)

    async def leave(self) -> None:
        """Mark this process as dead, so that any sessions it still holds are reaped at once."""
        shard, process = self._shard, self._process
        with suppress(StaylineError):
            async with self._beating:
                await self._link.pipeline(
                    [
                        ("HDEL", shard.fleet, process),
                        ("ZADD", shard.processes, 0, process),
                        ("UNLINK", shard.feed(process)),
                    ]
                )
