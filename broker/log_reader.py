"""Follows one session's log: from the feed while that is in step, else from the log itself."""

from collections.abc import Callable

from broker.chores import Spawn
from broker.lease import Lease
from broker.link import Backoff
from broker.messages import Copy, LogName
from broker.store import Store
from stayline import StaylineError

Deliver = Callable[[int, list[str]], None]
"""Takes the number of the first entry, and entries that follow one another from there."""

_MOST_EARLY = 16


class LogReader:
    """Delivers each entry once, in order.

    Whenever it reads the log it also reads the lease. It shows that to `may_read` first, which
    decides whether the entries are still this reader's, and to `caught_up` after the last of them.
    """

    def __init__(
        self,
        store: Store,
        session_id: str,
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
        self._session_id = session_id
        self._log: LogName = log
        self._cursor = cursor
        self._spawn = spawn
        self._deliver = deliver
        self._may_read = may_read
        self._caught_up = caught_up
        self._broken = broken
        self._behind = False
        self._reading = False
        self._stopped = False
        self._early: list[Copy] = []

    def stop(self) -> None:
        self._stopped = True

    def offer(self, copy: Copy) -> None:
        if self._reading and copy.entries and len(self._early) < _MOST_EARLY:
            # It may be meant for this reader's replacement, which only the lease can tell.
            self._early.append(copy)
        # A log's first entry comes with a lease worth reading: the session has begun.
        elif self._reading or not copy.entries or self._cursor < max(copy.first - 1, 1):
            self.catch_up()
        else:
            self._accept(copy.first, copy.entries)

    def catch_up(self) -> None:
        self._behind = True
        if not self._reading and not self._stopped:
            self._reading = True
            self._spawn(self._read_until_level)

    def _accept(self, first: int, entries: list[str]) -> None:
        if new := entries[self._cursor + 1 - first :]:
            self._cursor += len(new)
            self._deliver(self._cursor + 1 - len(new), new)

    async def _read_until_level(self) -> None:
        backoff = Backoff()
        while self._behind and not self._stopped:
            self._behind, self._early = False, []
            try:
                await self._read_page()
            except StaylineError as error:
                if not error.retryable:
                    self._broken()
                self._behind = True
                await backoff.wait()
        self._reading, early, self._early = False, self._early, []
        for copy in early:
            if not self._stopped:
                self.offer(copy)

    async def _read_page(self) -> None:
        page = await self._store.page(self._session_id, self._log, self._cursor)
        lease = page.lease
        if self._stopped or (lease is not None and not self._may_read(lease)):
            return None
        if lease is None:
            return self._broken()
        head = lease.events_head if self._log == "events" else lease.commands_head
        if head != self._cursor and page.first != self._cursor + 1:
            return self._broken()
        self._accept(page.first, page.entries)
        if self._cursor < head:
            self._behind = True
        else:
            self._caught_up(lease)
