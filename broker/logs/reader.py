"""Reads one session's log: from the feed when possible, and from the log itself after a gap."""

import asyncio
from collections.abc import Callable

from broker.concurrency.background_tasks import Spawn
from broker.concurrency.backoff import Backoff
from broker.schema.entries import DECODERS, Decoded
from broker.schema.lease import Lease, LogName, writer_of
from broker.schema.log_messages import Copy
from broker.schema.messages import Read, Reply
from broker.store import Store
from stayline import StaylineError

Deliver = Callable[[int, list[Decoded]], None]
"""A callback that receives the number of the first entry, and a list of consecutive entries."""

# A gateway or worker polls for up to 15 s while the other one resends writes that Redis lost.
RESEND_POLL, RESEND_POLLS = 0.05, 300

_MAX_DEFERRED = 16


class LogReader:
    """Delivers each entry once, in order.

    Each read of the log also returns the lease. `may_read(lease)` decides whether to deliver the
    entries. `caught_up(lease)` is called after the log's last entry is delivered. `broken` is
    called if the log has lost or replaced entries and cannot be repaired.
    """

    def __init__(
        self,
        store: Store,
        lease: Lease,
        log: LogName,
        cursor: int,
        *,
        spawn: Spawn,
        deliver: Deliver,
        may_read: Callable[[Lease], bool],
        caught_up: Callable[[Lease], None],
        broken: Callable[[], None],
    ) -> None:
        self._store = store
        self._session_id = lease.id
        self._gateway_owner = lease.gateway_owner if log == "events" else None
        self._log: LogName = log
        self._decode = DECODERS[log]
        self.cursor = cursor
        self.read_from = writer_of(self._writers(lease), cursor)
        """The owner id of the lease holder that wrote the entry at the cursor."""
        self._resend_polls = 0
        self._resend_timer: asyncio.TimerHandle | None = None
        self._spawn = spawn
        self._deliver = deliver
        self._may_read = may_read
        self._caught_up = caught_up
        self._broken = broken
        self._behind = False
        self._reading = False
        self._stopped = False
        self._deferred: list[Copy] = []

    def stop(self) -> None:
        self._stopped = True

    def offer(self, copy: Copy) -> None:
        entries, is_next = copy.entries, copy.first == self.cursor + 1
        if self._reading and entries and len(self._deferred) < _MAX_DEFERRED:
            # Wait for the running read. Its lease shows whether this lease holder was replaced.
            self._deferred.append(copy)
        # Always read the first entry from the log, because the lease changes as a session begins.
        elif self._reading or not entries or not self.cursor or copy.first > self.cursor + 1:
            self.catch_up()
        elif is_next and copy.owner == self.read_from and copy.writer is None:
            decoded = self._decode(copy.first, entries)
            self.cursor += len(decoded)
            self._deliver(copy.first, decoded)
        elif self._has_same_history(copy):
            self.read_from = copy.owner
            self._accept(copy.first, self._decode(copy.first, entries))
        else:
            self.catch_up()

    def _has_same_history(self, copy: Copy) -> bool:
        """Whether a copy from the feed continues the entries that were already delivered."""
        if copy.writer is None:
            return copy.owner == self.read_from
        # A gateway reads a write that names its worker from the log, to clear `events_unseen`.
        return self._gateway_owner is None and copy.first == self.cursor + 1

    def _writers(self, lease: Lease) -> str:
        return lease.event_writers if self._log == "events" else lease.command_writers

    def catch_up(self) -> None:
        self._behind = True
        if not self._reading and not self._stopped:
            self._reading = True
            self._spawn(self._read_to_head)

    def _accept(self, first: int, entries: list[Decoded]) -> None:
        if new := entries[self.cursor + 1 - first :]:
            self.cursor += len(new)
            self._deliver(self.cursor + 1 - len(new), new)

    async def _read_to_head(self) -> None:
        backoff = Backoff()
        while self._behind and not self._stopped:
            self._behind, self._deferred = False, []
            read = Read(session=self._session_id, log=self._log, after=self.cursor)
            read.reader, read.read_from = self._gateway_owner, self.read_from
            try:
                page = await self._store.read(read)
            except StaylineError as error:
                if not error.retryable:
                    self._broken()
                self._behind = True
                await backoff.wait()
            else:
                self._take_page(page)
        self._reading, deferred, self._deferred = False, self._deferred, []
        for copy in deferred:
            if not self._stopped:
                self.offer(copy)

    def _take_page(self, page: Reply) -> None:
        lease = page.lease
        if self._stopped or (lease is not None and not self._may_read(lease)):
            return None
        if lease is None:
            return self._broken()
        if lease.purged_at is not None:
            return self._caught_up(lease)
        head = lease.events_head if self._log == "events" else lease.commands_head
        writer = writer_of(self._writers(lease), self.cursor)
        if None not in (writer, self.read_from) and writer != self.read_from:
            return self._broken()
        if head < self.cursor:
            return self._wait_for_resend(lease.worker if self._log == "events" else lease.gateway)
        if head > self.cursor and page.first != self.cursor + 1:
            return self._broken()
        self._resend_polls = 0
        self.read_from = writer_of(self._writers(lease), self.cursor + len(page.entries))
        self._accept(page.first, page.entries)
        if self.cursor < head:
            self._behind = True
        else:
            self._caught_up(lease)

    def _wait_for_resend(self, writer: str | None) -> None:
        """Poll for the lost entries. Use a timer, so that feed copies are accepted meanwhile."""
        if writer is None or self._resend_polls >= RESEND_POLLS:
            return self._broken()
        if self._resend_timer is None:
            self._resend_polls += 1
            loop = asyncio.get_running_loop()
            self._resend_timer = loop.call_later(RESEND_POLL, self._poll_again)

    def _poll_again(self) -> None:
        self._resend_timer = None
        self.catch_up()
