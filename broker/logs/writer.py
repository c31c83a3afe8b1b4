"""Writes one session's log in order, and resends writes that Redis lost in a failover."""

import asyncio
import math
from abc import ABC, abstractmethod
from typing import ClassVar, Protocol

import structlog

from broker.logs.group_commit import GroupCommit
from broker.logs.reader import RESEND_POLL, RESEND_POLLS
from broker.logs.rewrite_buffer import RewriteBuffer, RewriteBuffers
from broker.logs.writes import Write
from broker.monitoring.metrics import FENCE_REFUSALS, LOST_TAILS
from broker.schema.entries import counted_size, pack
from broker.schema.keys import ShardKeys
from broker.schema.lease import Counter, Lease, LogName
from broker.schema.messages import WriteResult
from broker.store import Store

_log = structlog.get_logger()

# One write holds about this many entries or bytes, so that sessions share a batch fairly.
WRITE_ENTRIES = 32
WRITE_BYTES = 64 * 1024


class Owner(Protocol):
    """The lease holder that a writer works for."""

    def on_fence_refused(self) -> None:
        """Read the lease again, because Redis has refused this holder's fence."""

    def lose_state(self) -> None:
        """End the session, because Redis lacks writes that cannot be resent."""

    def fail(self, error: BaseException) -> None:
        """End the session, because of an unexpected error."""


class LogWriter(ABC):
    """Writes one log, one write at a time. New entries wait until the current write is stored."""

    counter: ClassVar[Counter]
    log: ClassVar[LogName]
    is_turn_based = False

    def __init__(
        self,
        owner: Owner,
        lease: Lease,
        shard: ShardKeys,
        commits: GroupCommit,
        buffers: RewriteBuffers,
        store: Store,
    ) -> None:
        self.peer = lease.worker if self.log == "commands" else lease.gateway
        """The process that reads this log, as far as this writer knows."""
        self.backlog = lease.bytes_of(self.log)
        """An upper bound on the bytes that the peer has not consumed."""
        self.unstored_bytes = 0
        self.written: int | None = None
        """The position of the last write that Redis confirmed."""
        self.stopped = False
        self._owner = owner
        self._store = store
        self._session_id = lease.id
        self._fence = lease.fence(self.counter)
        self._process = lease.holder(self.counter)
        self._keys = shard.of_writer(lease.id, self.counter)
        self._commits = commits
        self._buffer = RewriteBuffer(buffers)
        self._in_flight: Write | None = None
        self._early_polls = 0
        self._introduced = self._paused = False
        self._settled: asyncio.Event | None = None

    @property
    def layout_version(self) -> int:
        return self._store.layout.version

    @abstractmethod
    def _take(self) -> Write:
        """Build the next write from the entries that have accumulated."""

    @abstractmethod
    def _has_unsent(self) -> bool: ...

    @abstractmethod
    def _is_behind(self) -> bool:
        """Whether a full write is waiting, so that waiting for more entries would gain nothing."""

    @abstractmethod
    def _write_nothing(self) -> None:
        """Queue a write that adds no entry to the log."""

    def _on_stored(self, write: Write) -> None:  # noqa: B027
        """Called once for each write that Redis has stored."""

    def verify(self) -> None:
        """Check that Redis still has the last write, by sending an empty write after it."""
        if self.written is not None:
            self._write_nothing()

    def stop(self) -> None:
        self.stopped = True
        self._wake_waiters()
        self._buffer.forget_before(math.inf)

    async def flush(self) -> None:
        """Wait until Redis has every write, or until this writer has stopped."""
        while (self._in_flight or self._has_unsent()) and not self.stopped:
            await self._next_settle()

    # `GroupCommit` calls the next three methods.

    def next_write(self) -> Write | None:
        if self.stopped or self._paused:
            return None
        write = self._in_flight
        if write is None and self._has_unsent():
            write = self._in_flight = self._take()
            if not self._introduced and write.entries:
                self._introduced, write.writer = True, self._process
        if self._buffer.lost:
            write = self._buffer.lost[-1]
        if write is not None:
            write.reader = self.peer
        return write

    def settle(self, write: Write, refusal: WriteResult | None) -> None:
        if self.stopped:
            return
        if refusal is not None:
            self._on_refusal(refusal)
        elif write is self._in_flight:
            self._in_flight, self.written, self._early_polls = None, write.last_position, 0
            self.unstored_bytes -= write.size
            if write.last_position >= write.position:
                self._buffer.keep(write)
            self._on_stored(write)
        else:
            self._buffer.lost.pop()
        if self._settled is not None:
            self._wake_waiters()
        if self._in_flight is not None or self._has_unsent():
            self._commits.enqueue(self, self._in_flight is not None or self._is_behind())

    def fail(self, error: BaseException) -> None:
        self._owner.fail(error)

    def _on_refusal(self, refusal: WriteResult) -> None:
        match refusal.outcome:
            case "misrouted":
                self.peer = refusal.reader
            case "gap" if self._buffer.rewind(refusal.wanted or 0):
                LOST_TAILS.labels("rewritten").inc()
                _log.warning("rewriting", session=self._session_id, writes=len(self._buffer.lost))
            case "early" if self._early_polls < RESEND_POLLS:
                # Redis lost commands that this worker has applied. Their gateway will resend them.
                self._paused, self._early_polls = True, self._early_polls + 1
                asyncio.get_running_loop().call_later(RESEND_POLL, self._unpause)
            case "fenced" | "ended":
                if refusal.outcome == "fenced":
                    FENCE_REFUSALS.labels(self.counter).inc()
                self.stop()
                self._owner.on_fence_refused()
            case _:
                _log.error("write refused", session=self._session_id, result=refusal)
                self._owner.lose_state()

    def _unpause(self) -> None:
        self._paused = False
        self._commits.enqueue(self, True)

    def _pack_runs(self, write: Write) -> None:
        """Encode a write's runs, and replace its estimated size with the size that Redis counts."""
        entries, size = write.entries, 0
        for index, entry in enumerate(entries):
            if type(entry) is str:
                size += len(entry) if entry.isascii() else len(entry.encode())
            else:
                entries[index] = packed = pack(entry)
                size += counted_size(len(packed), entry.count)
                write.has_runs = True
        error, write.size = size - write.size, size
        write.total_size += error
        self.backlog += error
        self.unstored_bytes += error

    async def _next_settle(self) -> None:
        self._settled = self._settled or asyncio.Event()
        await self._settled.wait()

    def _wake_waiters(self) -> None:
        if self._settled is not None:
            self._settled.set()
            self._settled = None
