"""Defines the writes to a log, and encodes a batch of them for broker/lua/lib/batch.lua.

The common fields are sent as plain arguments, because unpacking a map in Lua takes longer than
storing the entry. Feed entries are packed here, and not in Lua, for the same reason.
"""

from typing import Any

from msgspec import Struct

from broker.connection.link import Caller
from broker.connection.scripts import run_script
from broker.schema.entries import pack
from broker.schema.keys import ShardKeys
from broker.schema.lease import Activity, Fence
from broker.schema.log_messages import Batch, Copy, Extras
from broker.schema.messages import WriteResult

# A larger write is not copied to the feed. The reader is told to fetch the entries from the log.
_MAX_COPY_BYTES = 128 * 1024

Arguments = tuple[str | bytes | int, ...]


class Write(Struct, kw_only=True, gc=False):
    session: str
    keys: tuple[str, str]
    """The keys of the lease and the log."""
    fence: Fence
    first: int
    entries: list[Any]
    """Each is an `Entry` once the write is taken. Until then, a run is a struct that can grow."""
    size: int = 0
    total_size: int = 0
    """The bytes of the entries (`size`) plus the bytes of the checkpoint."""
    reader: str | None = None
    """The process that reads this log, as far as the writer knows."""
    writer: str | None = None
    """The writing process. Sent once, so that the reader learns where to send its own copies."""
    client_seq: int = 0
    extras: Extras | None = None
    position: int
    last_position: int
    """A write covers `position` to `last_position`. An `Append` counts these in commands."""
    kept_at: int = 0
    has_runs: bool = False

    def arguments(self) -> Arguments:
        """Return this script's extra arguments. They go after the common ones, before entries."""
        raise NotImplementedError


class Append(Write, kw_only=True, gc=False):
    activity: Activity = "signal"

    def arguments(self) -> Arguments:
        return self.client_seq, self.activity


class Commit(Write, kw_only=True, gc=False):
    """A worker's write. `position` and `last_position` are both the commit's number in the term."""

    applied: int
    progress: bytes
    read: int = 0
    """The number of the last command that the worker read. `read_from` identifies its writer."""
    read_from: str | None = None

    def arguments(self) -> Arguments:
        return self.position, self.applied, self.progress, self.read, self.read_from or ""


async def write_all(
    link: Caller, script: str, shard: ShardKeys, writes: list[Write], queued_at: float | None = None
) -> dict[int, WriteResult]:
    """Send a batch. Return the results of the refused writes, by their index in `writes`."""
    keys: list[str] = []
    arguments: list[str | bytes | int] = []
    feeds: dict[str, list[Copy]] = {}
    extras: dict[int, Extras] = {}
    has_runs = False
    for index, write in enumerate(writes):
        has_runs = has_runs or write.has_runs
        fence, entries, reader = write.fence, write.entries, write.reader
        keys += write.keys
        arguments += fence.number, fence.owner, reader or "", write.first, len(entries)
        arguments += write.arguments()
        arguments += entries
        if write.extras is not None:
            extras[index], count = write.extras, len(keys) - len(write.keys)
            if write.extras.checkpoint is not None:
                keys += shard.commands(write.session), shard.checkpoint(write.session)
            if write.extras.record is not None:
                keys += shard.of_record(write.session)
            write.extras.keys = len(keys) - count
        if entries and reader is not None:
            copy = Copy(session=write.session, owner=fence.owner)
            if write.size <= _MAX_COPY_BYTES:
                copy.first, copy.entries = write.first, entries
            if write.writer is not None:
                copy.writer, copy.fence = write.writer, fence.number
            if reader in feeds:
                feeds[reader].append(copy)
            else:
                copy.queued_at, feeds[reader] = queued_at, [copy]
    reply = await run_script(
        link,
        script,
        [shard.deadlines, *map(shard.feed, feeds), *keys],
        Batch(feeds=len(feeds), has_runs=has_runs, extras=list(extras.items()) or None),
        plain=[*map(pack, feeds.values()), *arguments],
    )
    return {result.index: result for result in reply.results}
