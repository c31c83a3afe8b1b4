"""A backend socket's side of a session. It stores commands and reads the events for backends.

A command is kept here until the worker has applied it, and is stored again if Redis loses it.
"""

import secrets
from collections import deque
from typing import Self

import msgspec

from broker.connection.errors import error_for
from broker.schema.backends import AttachBackend, BackendRecord, Exchange, Exchanged, NewCommand
from broker.schema.lease import Lease, Route, digest, new_owner, new_token
from broker.schema.messages import Reply
from broker.store import Store
from stayline import StaylineError

_MAX_UNAPPLIED = 16


class BackendAttachment:
    def __init__(
        self, store: Store, lease: Lease, record: BackendRecord, owner: str, token: str, cursor: int
    ) -> None:
        self.lease = lease
        """The lease as it was when this socket attached."""
        self.record = record
        self.resume_token = token
        self.session: str | None = None
        """The session as a backend sees it, once the worker has accepted this backend."""
        self.reason: str | None = None
        """Why the session has ended. It is set when there are no more events to read."""
        self.has_more = False
        self.applied_client_seq = record.client_seq
        self._store = store
        self._owner = owner
        self._route = lease.route
        self.cursor = self._position = cursor
        self._stored = self._last = record.head
        self._unapplied: deque[NewCommand] = deque()
        self._is_accepted = False

    @classmethod
    async def join(cls, store: Store, gateway: str, lease: Lease, *, audio: bool) -> Self:
        id = f"backend_{secrets.token_hex(8)}"
        return await cls._attach(store, gateway, lease, f"{id}.{new_token()}", 0, None, audio)

    @classmethod
    async def resume(
        cls, store: Store, gateway: str, lease: Lease, token: str, cursor: int
    ) -> Self:
        key = store.shard(lease.id).backends(lease.id)
        if (stored := await store.command("HGET", key, token.partition(".")[0])) is None:
            raise StaylineError("session_resume_expired", "That backend has left: join again")
        record = msgspec.json.decode(stored, type=BackendRecord)
        return await cls._attach(store, gateway, lease, token, cursor, record.generation, False)

    @classmethod
    async def _attach(
        cls,
        store: Store,
        gateway: str,
        lease: Lease,
        token: str,
        cursor: int,
        generation: int | None,
        audio: bool,
    ) -> Self:
        call = AttachBackend(
            session=lease.id,
            backend=token.partition(".")[0],
            gateway=gateway,
            owner=new_owner(),
            token=digest(token),
            audio=audio,
            generation=generation,
        )
        reply = await store.attempt(call, lease.route)
        if reply.outcome == "fenced":
            raise StaylineError("resume_raced", "Another resume came first", retryable=True)
        if reply.outcome != "ok" or reply.lease is None:
            raise error_for(reply)
        record = msgspec.convert(reply.details, BackendRecord)
        return cls(store, reply.lease, record, call.owner, token, cursor)

    @property
    def is_full(self) -> bool:
        return len(self._unapplied) >= _MAX_UNAPPLIED

    @property
    def has_unstored(self) -> bool:
        return bool(self._unapplied) and self._stored < self._last

    def append(self, command: str, client_seq: int = 0) -> None:
        """Queue a command for the next `exchange`. Call this only once `session` is set."""
        self._last += 1
        self._unapplied.append(NewCommand(number=self._last, body=command, client_seq=client_seq))

    async def exchange(
        self, *, acked: int = 0, reads: bool = True, reminds: bool = False, leaves: bool = False
    ) -> tuple[list[str], int]:
        """Store new commands, and return the next events with the number of the last of them.

        `reminds` repeats the worker's notification, which a takeover or a failover can lose.
        """
        commands = [command for command in self._unapplied if command.number > self._stored]
        is_waiting = bool(self._unapplied) or self.session is None
        call = Exchange(
            session=self.lease.id,
            backend=self.record.id,
            owner=self._owner,
            head=self._stored,
            commands=commands,
            acked=acked,
            after=self._position if reads and self._is_accepted else None,
            notify=bool(commands) or leaves or (reminds and is_waiting),
            wants_session=self.session is None,
            leave=(self._last if self._unapplied else 0) if leaves else None,
        )
        reply = await self._store.attempt(call, self._route)
        if reply.outcome != "ok":
            raise error_for(reply)
        return self._take(msgspec.convert(reply.details, Exchanged), call)

    def _take(self, reply: Exchanged, call: Exchange) -> tuple[list[str], int]:
        self._stored, self._route = reply.head, Route(self.lease.model, worker=reply.worker)
        if (progress := reply.progress) is not None:
            self.session = self.session or reply.session
            self._position = max(self._position, progress.first_event - 1)
            # The worker may have applied commands that Redis then lost.
            self._last = max(self._last, progress.applied)
            while self._unapplied and self._unapplied[0].number <= progress.applied:
                client_seq = self._unapplied.popleft().client_seq
                self.applied_client_seq = max(self.applied_client_seq, client_seq)
        elif reply.reason is not None and self.record.generation > 1 and self._position:
            # An ended session has no checkpoint, but its last events can still be replayed.
            self.session = self.session or msgspec.json.encode({"id": self.lease.id}).decode()
        was_accepted, self._is_accepted = self._is_accepted, self.session is not None
        # Report a gap only while the backend reads. Otherwise its socket would close unread.
        checks_gap = call.after is not None or not was_accepted
        if self._is_accepted and checks_gap and self._position < reply.trimmed:
            raise error_for(Reply(outcome="journal_gap"))
        self._position = max(self._position, reply.position)
        self.has_more = reply.has_more or self._is_accepted != was_accepted
        if not self._is_accepted or (call.after is not None and not reply.has_more):
            self.reason = reply.reason
        return reply.events, reply.last_event
