"""What a gateway's attachment and a worker's claim have in common.

Each holds one side of a session's lease behind a fence. It writes one log and reads the other,
until it lets go, is replaced, or the session ends.

A holder is also its session's error boundary. Tasks that all sessions share (the feed and the
group commit) pass any exception from one session's code to `fail`, which ends only that session.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Literal, NamedTuple

import structlog
from msgspec import Struct

from broker.concurrency.background_tasks import Job, Spawn, ends_task
from broker.logs.group_commit import GroupCommit
from broker.logs.reader import Deliver, LogReader
from broker.logs.rewrite_buffer import RewriteBuffers
from broker.logs.writer import LogWriter
from broker.monitoring import tracing
from broker.monitoring.log_context import fences_of
from broker.monitoring.metrics import LOST_TAILS
from broker.schema import messages
from broker.schema.keys import ShardKeys
from broker.schema.lease import Fence, Lease, Route
from broker.schema.log_messages import Copy
from broker.schema.member import Member
from broker.store import Store
from stayline import StaylineError

_log = structlog.get_logger()

_BACKLOG_POLL = 0.05
_REFUSAL_POLL = 0.5


class Loss(Struct, frozen=True):
    """Why a holder no longer has its lease.

    `ended`: the session has ended, for `reason`. `replaced`: another holder took this side.
    `dropped`: this holder let go, or was declared dead. `state_lost`: Redis lost writes that it
    had confirmed, and they could not be resent.
    """

    kind: Literal["ended", "replaced", "dropped", "state_lost"]
    reason: str


_STATE_LOST = Loss("state_lost", "state_lost")
_FAILED = Loss("ended", "internal_error")
_DROPPED = Loss("dropped", "dropped")


class ShardServices(NamedTuple):
    """What a process provides to its lease holders on one shard."""

    store: Store
    member: Member
    shard: ShardKeys
    commits: GroupCommit
    buffers: RewriteBuffers
    spawn: Spawn
    forget: Callable[["LeaseHolder"], None]


class LeaseHolder:
    def __init__(
        self, services: ShardServices, lease: Lease, writer: LogWriter, cursor: int
    ) -> None:
        self.lease = lease
        """The lease as it was last read. A write does not refresh it."""
        self.session_id = lease.id
        self.shard = services.shard
        self.writer = writer
        self.fence = lease.fence(writer.counter)
        self.loss: Loss | None = None
        self.needs_log = True
        """Whether the reader must read the log first, because the feed may have missed entries."""
        self._services = services
        self._is_gateway = writer.counter == "generation"
        self._fences = fences_of(lease)
        self._cursor = cursor
        self._reader: LogReader | None = None
        self._on_loss: Callable[[Loss], None] | None = None
        self._consumed = 0
        self._began = time.time()

    # Reading

    def listen_decoded(self, deliver: Deliver, on_loss: Callable[[Loss], None]) -> None:
        """Start delivering the other side's entries. `on_loss` is called once, after the last."""
        self._on_loss = on_loss
        if self.loss is not None:
            return on_loss(self.loss)
        self._reader = LogReader(
            self._services.store,
            self.lease,
            "events" if self._is_gateway else "commands",
            self._cursor,
            spawn=self._spawn,
            deliver=deliver,
            may_read=self._still_held,
            caught_up=self._check_ended,
            broken=self.lose_state,
        )
        if self.needs_log:
            self._reader.catch_up()

    def offer(self, copy: Copy) -> None:
        """Take this session's part of a feed entry."""
        if copy.writer is not None:
            self.writer.peer = copy.writer
            self._fences.note("term" if self._is_gateway else "generation", copy.fence)
        if self._reader is not None:
            try:
                self._reader.offer(copy)
            except Exception as error:
                self.fail(error)
        self.needs_log = True

    def on_backends_changed(self) -> None:
        """Called when a backend has joined, left or stored a command. Only a worker acts on it."""

    def catch_up(self) -> None:
        """Read the lease, and any entries that the feed has not delivered."""
        self.needs_log = True
        if self._reader is not None:
            self._reader.catch_up()

    def _still_held(self, lease: Lease) -> bool:
        self.lease = lease
        stored = lease.fence(self.fence.counter)
        if stored.number < self.fence.number:
            self.lose_state()
        elif stored.owner != self.fence.owner:
            self._lose(Loss("replaced", "replaced"))
        elif lease.state != "ended" and lease.holder(self.fence.counter) is None:
            self._lose(_DROPPED)
        elif not self._is_gateway:
            # A worker stops as soon as the session ends. A gateway first delivers the last events.
            self._check_ended(lease)
        return self.loss is None

    def _check_ended(self, lease: Lease) -> None:
        if lease.reason is not None:
            self._lose(Loss("ended", lease.reason))

    # Writing

    def restate(self) -> None:
        """After a failed connection, resend whatever a new primary may lack."""
        self.writer.verify()

    def on_fence_refused(self) -> None:
        """Read the lease, to learn why Redis has refused a write and the writer has stopped."""
        self.catch_up()
        self._spawn(self._end_if_lease_reverts)

    async def _end_if_lease_reverts(self) -> None:
        """End the session if the lease names this holder again, because its writer has stopped.

        That happens when a failover loses the takeover or session end that caused the refusal.
        """
        await asyncio.sleep(_REFUSAL_POLL)
        while self.loss is None:
            with suppress(StaylineError):
                lease = await self._services.store.lease(self.session_id)
                counter = self.fence.counter
                if lease.holder(counter) is not None and lease.fence(counter) == self.fence:
                    return self.lose_state()
            await asyncio.sleep(_REFUSAL_POLL)

    async def flush(self) -> None:
        """Wait until Redis has every write, or until this holder can no longer write."""
        await self.writer.flush()

    async def wait_under(self, limit: int) -> None:
        """Wait until the other side has fewer than `limit` bytes left to consume."""
        writer = self.writer
        while writer.backlog >= limit and self.loss is None:
            with suppress(StaylineError):
                read = messages.Read(session=self.session_id, log=writer.log)
                reply = await self._services.store.attempt(read)
                if reply.lease is None:
                    return self.lose_state()
                self.lease = reply.lease
                # Redis's own figure leaves out writes that are in flight or were lost.
                consumed = self.lease.bytes_of(writer.log) - reply.backlog
                writer.backlog -= consumed - self._consumed
                self._consumed = consumed
            if writer.backlog >= limit:
                await asyncio.sleep(_BACKLOG_POLL)

    # Leaving

    async def end(self, reason: str, *, retryable: bool = False, hangup: bool = False) -> None:
        """End the session. `on_loss` follows, as it does when anyone else ends it."""
        call = messages.End(
            session=self.session_id, reason=reason, retryable=retryable or None, fence=self.fence
        )
        call.hangup = hangup
        await self._leave(call)
        self.catch_up()

    async def let_go(self, why: str | None = None) -> None:
        """Give up this side, so that another holder can take it. Flush first, to lose nothing.

        `why` goes into the session's timeline. It defaults to the state of this process.
        """
        await self._let_go(messages.LetGo(session=self.session_id, fence=self.fence, why=why))

    async def _let_go(self, call: messages.LetGo) -> None:
        member = self._services.member
        if call.why is None and member.state != "serving":
            call.why = f"{member.role}_{member.state}"
        if self.loss is None:
            try:
                lease = (await self._leave(call)).lease
                if lease is not None and lease.reason is not None:
                    self.lease = lease
                    self._check_ended(lease)
            finally:
                self.abandon()

    async def _leave(self, call: messages.End | messages.LetGo) -> messages.Reply:
        """Run the call, after resending any writes that Redis lost. No other process has them."""
        while True:
            call.written = self.writer.written
            reply = await self._services.store.attempt(call, self._route())
            if reply.outcome != "gap" or self.writer.stopped:
                return reply
            self.restate()
            await self.flush()

    def _route(self) -> Route:
        own, peer = self.lease.holder(self.fence.counter), self.writer.peer
        return Route(self.lease.model, *((own, peer) if self._is_gateway else (peer, own)))

    def abandon(self) -> None:
        """Drop this holder without telling Redis. The registry's next check releases the lease."""
        self._lose(_DROPPED)

    def lose_state(self) -> None:
        """End the session, because Redis lacks writes that cannot be resent."""
        if self.loss is None:
            LOST_TAILS.labels("state_lost").inc()
            self._end_now(_STATE_LOST, fence=None)

    def fail(self, error: BaseException) -> None:
        """Log an unexpected error, and end the session as `internal_error`."""
        _log.error("session failed", session=self.session_id, exc_info=error)
        if self.loss is None:
            self._end_now(_FAILED, self.fence)

    def _end_now(self, loss: Loss, fence: Fence | None) -> None:
        """Stop at once, and tell Redis in the background."""

        async def tell_redis() -> None:
            with suppress(StaylineError):
                await self._services.store.attempt(call, self._route())

        call = messages.End(session=self.session_id, reason=loss.reason, fence=fence)
        self._services.spawn(tell_redis)
        self._lose(loss)

    def _spawn(self, job: Job) -> None:
        self._services.spawn(partial(self.guarded, job))

    async def guarded(self, job: Job) -> None:
        """Run a job for this session. If the job raises, the session fails."""
        task = asyncio.current_task()
        try:
            await job()
        except BaseException as error:
            if ends_task(error, task):
                raise
            self.fail(error)

    def _lose(self, loss: Loss) -> None:
        if self.loss is not None:
            return
        self.loss = loss
        self.writer.stop()
        self._services.forget(self)
        if self.lease.traceparent is not None:
            # A caller can choose the reason for a close, so the span has only the kind of loss.
            fields = {
                f"stayline.{self.fence.counter}": self.fence.number,
                "stayline.end": loss.kind,
            }
            name = "socket" if self._is_gateway else "claim"
            tracing.add_span(self.lease.traceparent, name, self._began, time.time(), fields)
        if self._reader is not None:
            self._reader.stop()
        if self._on_loss is not None:
            try:
                self._on_loss(loss)
            except Exception as error:
                self.fail(error)
