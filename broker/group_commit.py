"""Group commit: what gathered while one script was in flight goes out in the next."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

import structlog

from broker.keys import ShardKeys
from broker.link import Backoff, Link
from broker.messages import Batch, Write, WriteResult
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
        self, link: Link, shard: ShardKeys, script: str, on_reconnect: Callable[[], None]
    ) -> None:
        self._on_reconnect = on_reconnect
        self._link = link
        self._shard = shard
        self._script = script
        self._queue: dict[Writer, None] = {}
        self._work = asyncio.Event()

    def enqueue(self, writer: Writer) -> None:
        self._queue[writer] = None
        self._work.set()

    async def run(self) -> None:
        async with self._link:
            # A spare's first write comes in a rush, which should not wait for a connection.
            with suppress(StaylineError):
                await self._link.call(("PING",))
            while True:
                await self._work.wait()
                writers, writes = self._gather()
                if writes:
                    for writer, result in zip(
                        writers, await self._send(writers, writes), strict=True
                    ):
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
        if not self._queue:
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
