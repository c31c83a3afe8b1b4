"""The worker's writer, which commits a session's events together with its state."""

from collections.abc import Callable

import msgspec
from msgspec import Struct

from broker.logs.group_commit import GroupCommit
from broker.logs.reader import LogReader
from broker.logs.rewrite_buffer import RewriteBuffers
from broker.logs.writer import WRITE_BYTES, WRITE_ENTRIES, LogWriter, Owner
from broker.logs.writes import Commit, Write
from broker.schema.backends import EVENTS_PER_TERM
from broker.schema.entries import MAX_RUN, Deltas, counted_size
from broker.schema.keys import ShardKeys
from broker.schema.lease import Lease
from broker.schema.log_messages import Checkpoint, Extras, Operation, Record
from broker.store import Store
from stayline import events


class CommitState(Struct):
    """A session's state after all the events that it has emitted so far."""

    applied: int
    progress: bytes = b""
    checkpoint: Checkpoint | None = None
    record: Record | None = None


class EventWriter(LogWriter):
    """Commits the events emitted since the last commit, with the result of `commit_state`.

    A commit can be built at any `await`. So code that changes a session must emit the matching
    events before its next `await`.
    """

    counter = "term"
    log = "events"

    def __init__(
        self,
        owner: Owner,
        lease: Lease,
        shard: ShardKeys,
        commits: GroupCommit,
        buffers: RewriteBuffers,
        store: Store,
    ) -> None:
        super().__init__(owner, lease, shard, commits, buffers, store)
        self.commit_state: Callable[[], CommitState] = lambda: CommitState(lease.commands_applied)
        self.next_number = lease.events_head + 1
        self.commands: LogReader | None = None
        """Each commit names the last command read, so that Redis can detect lost commands."""
        self._commit_number = 0
        self._first = self.next_number
        self._events: list[str | Deltas] = []
        self._event_bytes = 0
        self._operations: list[Operation] = []
        self._wanted = self._is_full = self._marks_unseen = False
        self.next_backend_number = lease.term * EVENTS_PER_TERM + 1
        self.on_backends_changed: Callable[[], None] = lambda: None
        """Called when Redis has stored a commit that has something for a backend."""
        self._backend_events: list[tuple[int, str, str]] = []
        self._backend_bytes = 0

    def emit(self, event: events.ServerEvent) -> None:
        """Number an event, and add it to the next commit."""
        event.server_event_seq = number = self.next_number
        event.event_id = f"evt_{number}"
        encoded = msgspec.json.encode(event)
        self._events.append(encoded.decode())
        self._count(len(encoded))

    def emit_audio(self, delta: events.AudioDelta) -> None:
        """Add a delta. It joins the previous event's entry, if that is audio of the same format."""
        if self._store.layout.version == 1:
            return self.emit(delta)
        run, end_ms = self._events[-1] if self._events else None, delta.metadata.audio_duration_ms
        # Other events always come between the deltas of two responses.
        if (
            isinstance(run, Deltas)
            and run.count < MAX_RUN
            and run.format == delta.format
            and run.sample_rate_hz == delta.sample_rate_hz
        ):
            run.count += 1
            run.end_ms.append(end_ms)
            run.frames.append(delta.delta)
        else:
            self._events.append(
                Deltas(
                    1,
                    delta.response_id,
                    delta.item_id,
                    delta.output_index,
                    delta.content_index,
                    delta.format,
                    delta.sample_rate_hz,
                    [end_ms],
                    [delta.delta],
                )
            )
        self._count(counted_size(len(delta.delta), 1))

    def emit_to_backends(self, event: events.ServerEvent, audience: str) -> None:
        """Number an event, and add it to the next commit. Backends never hold a response back."""
        event.server_event_seq = number = self.next_backend_number
        event.event_id = f"evt_{number}"
        self._backend_events.append((number, audience, body := msgspec.json.encode(event).decode()))
        self.next_backend_number += 1
        self._backend_bytes += len(body)
        self.commit_soon(self._backend_bytes >= WRITE_BYTES)

    def _count(self, size: int) -> None:
        self.backlog += size
        self._event_bytes += size
        self.unstored_bytes += size
        self.next_number += 1
        self.commit_soon(
            self.next_number - self._first >= WRITE_ENTRIES or self._event_bytes >= WRITE_BYTES
        )

    def begin_operation(self, operation_id: str) -> None:
        """Suspend the idle timeout until the operation or the term ends."""
        self._operations.append(Operation(id=operation_id, begin=True))
        self.commit_soon()

    def end_operation(self, operation_id: str) -> None:
        self._operations.append(Operation(id=operation_id, begin=False))
        self.commit_soon()

    def commit_soon(self, is_full: bool = False) -> None:
        """Queue a commit. With `is_full`, the session should wait before it emits more events."""
        if is_full:
            self._is_full = True
        if is_full or not self._wanted:
            self._wanted = True
            self._commits.enqueue(self, is_full or not self._commit_number)

    def commit_now(self) -> None:
        """Queue a commit that does not wait for other sessions' writes to share its batch."""
        self._wanted = True
        self._commits.enqueue(self, True)

    def verify(self) -> None:
        """Check what Redis has stored, and set the lease's `events_unseen` with the next events.

        If Redis has lost a takeover, the client has another worker's events under those numbers.
        """
        super().verify()
        self._marks_unseen = True
        if self._in_flight is not None and self._in_flight.entries:
            self._mark_unseen(self._in_flight)

    def _mark_unseen(self, write: Write) -> None:
        write.extras = write.extras or Extras()
        # Naming the writer makes the gateway read the log, and that read removes the mark.
        write.extras.unseen, write.writer = True, self._process

    def lacks_room(self, max_unacknowledged: int) -> bool:
        return self._is_full or self.backlog >= max_unacknowledged

    async def wait_until_taken(self) -> None:
        """Wait while the next commit is full, because an oversized commit cannot be split."""
        while self._is_full and not self.stopped:
            await self._next_settle()

    async def wait_until_stored(self) -> None:
        """Wait until Redis has everything so far. Unlike `flush`, later commits do not count."""
        number = self._commit_number + self._wanted
        while (self.written or 0) < number and not self.stopped:
            await self._next_settle()

    def _has_unsent(self) -> bool:
        return self._wanted

    def _is_behind(self) -> bool:
        return self._is_full

    def _write_nothing(self) -> None:
        self.commit_soon()

    def _on_stored(self, write: Write) -> None:
        if (extras := write.extras) is not None:
            # If this write is ever resent, the client may have received it.
            extras.unseen = False
            has_events = extras.record and extras.record.backend_events
            if has_events or (extras.checkpoint and "backends" in extras.checkpoint.changed):
                self.on_backends_changed()

    def _take(self) -> Commit:
        state, size = self.commit_state(), self._event_bytes
        self._commit_number += 1
        commit = Commit(
            session=self._session_id,
            keys=self._keys,
            fence=self._fence,
            first=self._first,
            entries=self._events,
            size=size,
            total_size=size,
            position=self._commit_number,
            last_position=self._commit_number,
            applied=state.applied,
            progress=state.progress,
        )
        if state.checkpoint is not None or self._operations or self._backend_events:
            self._add_extras(commit, state.checkpoint, state.record)
        if self._marks_unseen and commit.entries:
            self._marks_unseen = False
            self._mark_unseen(commit)
        self._pack_runs(commit)
        self._first = self.next_number
        if self.commands is not None:
            commit.read, commit.read_from = self.commands.cursor, self.commands.read_from
        self._events, self._event_bytes, self._wanted, self._is_full = [], 0, False, False
        return commit

    def _add_extras(
        self, commit: Commit, checkpoint: Checkpoint | None, record: Record | None
    ) -> None:
        if self._backend_events:
            record = record or Record()
            record.backend_events = self._backend_events
        operations = self._operations or None
        commit.extras = Extras(operations=operations, checkpoint=checkpoint, record=record)
        commit.total_size += self._backend_bytes + (checkpoint.size if checkpoint else 0)
        if record and record.transcript:
            commit.total_size += sum(map(len, record.transcript.values()))
        self._operations, self._backend_events, self._backend_bytes = [], [], 0
