"""Group commit: what gathered while one script was in flight goes out in the next."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

import structlog

from broker.keys import ShardKeys
from broker.link import Backoff, Link
from broker.messages import Batch, Write, WriteResult
from broker.metrics import HOP_SECONDS
from broker.scripts import run_script
from stayline import StaylineError

_log = structlog.get_logger()

_BATCH_ENTRIES = 128
_BATCH_BYTES = 256 * 1024


class Writer(Protocol):
    def next_write(self) -> Write | None:
        """The write to send. It stays the same until `settle` has had its result."""

    def write_keys(self) -> list[str]: ...

    def settle(self, result: WriteResult) -> None: ...


class GroupCommit:
    """Writers take turns, one write each, so a busy session cannot crowd out a quiet one."""

    def __init__(
        self,
        link: Link,
        shard: ShardKeys,
        script: str,
        *,
        hop: str,
        on_reconnect: Callable[[], None],
    ) -> None:
        self._hop = HOP_SECONDS.labels(hop)
        self._waiting_since = 0.0
        self._on_reconnect = on_reconnect
        self._link = link
        self._shard = shard
        self._script = script
        self._queue: dict[Writer, None] = {}
        self._work = asyncio.Event()

    def enqueue(self, writer: Writer) -> None:
        if not self._queue:
            self._waiting_since = time.monotonic()
            self._work.set()
        self._queue[writer] = None

    async def run(self) -> None:
        async with self._link:
            # A spare's first write comes in a rush, which should not wait for a connection.
            with suppress(StaylineError):
                await self._link.call(("PING",))
            while True:
                await self._work.wait()
                since, (writers, writes) = self._waiting_since, self._gather()
                if writes:
                    results = await self._send(writers, writes)
                    self._hop.observe(time.monotonic() - since)
                    for writer, result in zip(writers, results, strict=True):
                        writer.settle(result)

    def _gather(self) -> tuple[list[Writer], list[Write]]:
        writers, writes, entries, size = [], [], 0, 0
        while self._queue and entries < _BATCH_ENTRIES and size < _BATCH_BYTES:
            writer = next(iter(self._queue))
            del self._queue[writer]
            if (write := writer.next_write()) is not None:
                writers.append(writer)
                writes.append(write)
                entries += len(write.entries) or 1
                size += sum(map(len, write.entries))
        if self._queue:
            self._waiting_since = time.monotonic()
        else:
            self._work.clear()
        return writers, writes

    async def _send(self, writers: list[Writer], writes: list[Write]) -> list[WriteResult]:
        """Repeats until Redis answers. The logs' numbering makes a repeat harmless."""
        keys = [self._shard.deadlines]
        for writer in writers:
            keys += writer.write_keys()
        batch, backoff = Batch(writes=writes), Backoff()
        while True:
            try:
                reply = await run_script(self._link, self._script, keys, batch)
                break
            except StaylineError as error:
                if backoff.is_fresh:
                    _log.warning("writes are held back", cause=error.message)
            await backoff.wait()
        if not backoff.is_fresh:
            self._on_reconnect()
        return reply.results
