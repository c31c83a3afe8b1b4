"""Sends the writes of many sessions to Redis in one run of a script.

A batch has a fixed cost of several writes. So while many sessions are writing, batches start a
few milliseconds apart, and each carries the writes that arrived meanwhile.
"""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

import structlog

from broker.concurrency.backoff import Backoff
from broker.concurrency.wakeup import Wakeup
from broker.connection.errors import Disconnected
from broker.connection.link import Link
from broker.logs.clock import RedisClock
from broker.logs.writes import Write, write_all
from broker.schema.keys import ShardKeys
from broker.schema.messages import WriteResult
from stayline import StaylineError

_log = structlog.get_logger()

_BATCH_ENTRIES = 128
_BATCH_BYTES = 256 * 1024
# The time between batches, by script. A worker's is shorter, so that it stays in step with a
# gateway's batches and a round trip does not wait twice.
_INTERVALS = {"log/append": 0.005, "log/commit": 0.004}
# A turn-based model answers only after a long silence, so its input can wait. This is the length
# of the voice detector's window, so a worker can score all of a batch's sessions together.
_TURN_BASED_INTERVAL = 0.032
# A larger batch would save no more CPU, and would keep its worker from other work for too long.
_MAX_TURN_BASED_WRITERS = 64
# Batches wait only if this many sessions wrote within this many seconds.
_BUSY_SESSIONS, _BUSY_WINDOW = 8, 0.1
# The event loop's timers cannot wait for less than this.
_MIN_WAIT = 0.0005
# A session's first writes are only setup, so the overload guard ignores their delay.
_OPENING_WRITES = 8
# A batch that fails this many times, while Redis accepts empty batches, contains a bad write.
_ATTEMPTS = 3
# Redis drops the connection if a request is too large, but it always accepts this size.
_ALWAYS_ACCEPTED_BYTES = 2**20


class Writer(Protocol):
    is_turn_based: bool
    """Whether the writes are a caller's input for a turn-based model."""

    def next_write(self) -> Write | None:
        """Return the write to send. Return the same write until `settle` receives its result."""

    def settle(self, write: Write, refusal: WriteResult | None) -> None: ...

    def fail(self, error: BaseException) -> None:
        """End the writer's session, because a write cannot be built or stored."""


class GroupCommit:
    """Sends batches with one write per writer, so that a busy session cannot delay the others.

    An exception from a writer, or a write that can never be stored, ends only that session.
    """

    def __init__(
        self,
        link: Link,
        shard: ShardKeys,
        script: str,
        clock: RedisClock,
        on_stored: Callable[[list[str], float], None],
        on_failure: Callable[[], None],
    ) -> None:
        self._link = link
        self._shard = shard
        self._script = script
        self._clock = clock
        self._on_stored = on_stored
        self._on_failure = on_failure
        self._min_round_trip = math.inf
        self._queue: dict[Writer, float] = {}
        """The writers that have something to send, oldest first, with the time each was queued."""
        self._work = Wakeup()
        self._due_at = math.inf
        """The earliest time at which a queued writer has asked for the next batch to start."""
        self._is_busy = False
        self._last_sent_at = self._window_end = 0.0
        self._recent: set[str] = set()

    def enqueue(self, writer: Writer, is_urgent: bool) -> None:
        """Queue a writer for the next batch. With `is_urgent`, that batch starts without delay."""
        now = time.monotonic()
        due_at = now if is_urgent else max(now, self._last_sent_at + self._interval_of(writer))
        if due_at < self._due_at:
            self._due_at = due_at
            self._work.wake()
        self._queue.setdefault(writer, now)

    def _interval_of(self, writer: Writer) -> float:
        if not self._is_busy:
            return 0
        if writer.is_turn_based and len(self._queue) < _MAX_TURN_BASED_WRITERS:
            return _TURN_BASED_INTERVAL
        return _INTERVALS[self._script]

    async def run(self) -> None:
        async with self._link:
            # Connect now, because an idle process may suddenly get a dead process's sessions.
            with suppress(StaylineError):
                await self._link.call(("PING",))
            while True:
                await self._wait_until_due()
                queued_at, due_at = next(iter(self._queue.values())), self._due_at
                writers, writes = self._gather()
                if writes:
                    sent_at = time.monotonic()
                    self._plan_next(writes, sent_at)
                    await self._commit(writers, writes, queued_at)
                    self._note_delay(writes, min(due_at, sent_at), sent_at)

    async def _wait_until_due(self) -> None:
        while not self._queue:
            await self._work.wait()
        while (wait := self._due_at - time.monotonic()) > _MIN_WAIT:
            timer = asyncio.get_running_loop().call_later(wait, self._work.wake)
            await self._work.wait()
            timer.cancel()

    def _plan_next(self, writes: list[Write], sent_at: float) -> None:
        if sent_at > self._window_end:
            self._is_busy = len(self._recent) >= _BUSY_SESSIONS
            self._recent, self._window_end = set(), sent_at + _BUSY_WINDOW
        if len(self._recent) < _BUSY_SESSIONS:
            self._recent.update(write.session for write in writes)
        self._last_sent_at = sent_at

    def _note_delay(self, writes: list[Write], due_at: float, sent_at: float) -> None:
        """Report a batch's delay, minus the round trips of this batch and the previous batch."""
        now = time.monotonic()
        self._min_round_trip = min(self._min_round_trip, now - sent_at)
        calls = [write.session for write in writes if write.position > _OPENING_WRITES]
        self._on_stored(calls, now - due_at - 2 * self._min_round_trip)

    def _gather(self) -> tuple[list[Writer], list[Write]]:
        writers, writes, entries, size = [], [], 0, 0
        queue, self._queue = iter(self._queue.items()), {}
        due_at, self._due_at = self._due_at, math.inf
        for writer, _ in queue:
            try:
                write = writer.next_write()
            except Exception as error:
                writer.fail(error)
                continue
            if write is not None:
                writers.append(writer)
                writes.append(write)
                entries += len(write.entries) or 1
                size += write.total_size
                if entries >= _BATCH_ENTRIES or size >= _BATCH_BYTES:
                    self._queue = dict(queue) | self._queue
                    # The writers that did not fit were due with this batch.
                    if self._queue:
                        self._due_at = max(due_at, next(iter(self._queue.values())))
                    break
        return writers, writes

    async def _commit(self, writers: list[Writer], writes: list[Write], queued_at: float) -> None:
        try:
            refusals = await self._send(writes, self._clock.at(queued_at))
        except Exception as error:
            if len(writes) == 1:
                return writers[0].fail(error)
            # Find the bad write by halving the batch.
            for half in (slice(len(writes) // 2), slice(len(writes) // 2, None)):
                await self._commit(writers[half], writes[half], queued_at)
            return None
        for index, writer in enumerate(writers):
            try:
                writer.settle(writes[index], refusals.get(index))
            except Exception as error:
                writer.fail(error)

    async def _send(self, writes: list[Write], queued_at: float | None) -> dict[int, WriteResult]:
        """Send a batch, and retry while Redis is failing. Redis ignores repeated entries."""
        backoff, attempts = None, 0
        while True:
            try:
                return await write_all(self._link, self._script, self._shard, writes, queued_at)
            except StaylineError as error:
                if backoff is None:
                    _log.warning("cannot write to Redis, and will retry", cause=error.message)
                    backoff = Backoff()
                # The next attempt may reach another server, which may have lost writes.
                self._min_round_trip = math.inf
                self._on_failure()
                attempts = attempts + 1 if await self._is_bad_batch(writes, error) else 0
                if attempts == _ATTEMPTS:
                    raise
            await backoff.wait()

    async def _is_bad_batch(self, writes: list[Write], error: StaylineError) -> bool:
        """Whether these writes may have caused the error, and Redis accepts an empty batch."""
        is_large = sum(write.total_size for write in writes) > _ALWAYS_ACCEPTED_BYTES // 2
        if not error.retryable or (isinstance(error, Disconnected) and is_large):
            # Try twice, because Redis may have closed the connection after the error.
            for _ in range(2):
                with suppress(StaylineError):
                    await write_all(self._link, self._script, self._shard, [])
                    return True
        return False
