"""A socket's hold on a session: it appends commands and reads events."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from broker import messages
from broker.hold import Hold, Home, byte_size
from broker.lease import Activity, Lease
from broker.messages import Append, Write
from stayline import StaylineError

_TURN_ENTRIES = 32
_TURN_BYTES = 64 * 1024
# Clients may acknowledge every event. Redis hears of it at most this often.
_ACK_INTERVAL = 0.5


class _Unsent(NamedTuple):
    command: str | None
    client_seq: int
    activity: Activity
    close_reason: str | None


class Attachment(Hold):
    counter = "generation"
    writes_to = "commands"
    reads_from = "events"

    def __init__(self, home: Home, lease: Lease, cursor: int, token: str) -> None:
        super().__init__(home, lease, cursor)
        self.resume_token = token
        self.on_stored: Callable[[int], None] | None = None
        """Told the client's own number of the last input that Redis has."""
        self._stored_backlog = lease.commands_bytes
        self._head = lease.commands_head
        self._unsent: deque[_Unsent] = deque()
        self._received = self._acknowledged = lease.events_acked
        self._client_seq = 0
        self._acknowledging = False

    def append(
        self,
        command: str | None,
        *,
        client_seq: int = 0,
        activity: Activity = "signal",
        close_reason: str | None = None,
    ) -> None:
        """Queue a command for the worker. With none, only the client's number is used up.

        A `close_reason` starts the deadline by which the session ends, whatever the worker does.
        """
        if command is None and self._unsent and self._unsent[-1].command is None:
            self._unsent.pop()
        self._unsent.append(_Unsent(command, client_seq, activity, close_reason))
        self.unstored_bytes += byte_size(command or "")
        self._home.commits.enqueue(self)

    async def touch(self, activity: Activity) -> None:
        """Record that the client has spoken, which also retires its previous token."""
        call = messages.Touch(session=self.session_id, fence=self.fence, activity=activity)
        if (await self._home.store.attempt(call)).outcome != "ok":
            self.catch_up()

    def retire_old_token(self) -> None:
        """A touch that the client's input need not wait for."""
        # An append does it too.
        if not self._unsent:
            self._home.spawn(self._touch_until_stored)

    async def _touch_until_stored(self) -> None:
        while self.loss is None:
            with suppress(StaylineError):
                return await self.touch("attach")
            await asyncio.sleep(_ACK_INTERVAL)

    def acknowledge(self, number: int) -> None:
        """The client has the events up to here, so they may be trimmed."""
        if number > self._received:
            self._received = number
            self._store_acks_soon()

    def _store_acks_soon(self) -> None:
        if not self._acknowledging:
            self._acknowledging = True
            self._home.spawn(self._store_acks)

    async def _store_acks(self) -> None:
        while self._acknowledged < self._received and self.loss is None:
            await asyncio.sleep(_ACK_INTERVAL)
            call = messages.Acknowledge(
                session=self.session_id, fence=self.fence, cursor=self._received
            )
            with suppress(StaylineError):
                # Events that Redis has forgotten can be trimmed only once they are back.
                if (await self._home.store.attempt(call)).outcome != "cursor_ahead":
                    self._acknowledged = call.cursor
        self._acknowledging = False

    def restate(self) -> None:
        super().restate()
        self._acknowledged = 0
        self._store_acks_soon()

    def _write_nothing(self) -> None:
        if not self._unsent:
            self.append(None, client_seq=self._client_seq)

    def _has_unsent(self) -> bool:
        return bool(self._unsent)

    def _take(self) -> Append:
        write = Append(
            session=self.session_id,
            fence=self.fence,
            reader=self._route.worker,
            first=self._head + 1,
            entries=[],
            client_seq=0,
            activity="signal",
        )
        # In a rush of resumes each call is heard again before any call's backlog is stored.
        size, most = 0, _TURN_ENTRIES if self._introduced else 1
        while self._unsent and len(write.entries) < most and size < _TURN_BYTES:
            command, client_seq, write.activity, close_reason = self._unsent.popleft()
            write.client_seq = max(write.client_seq, client_seq)
            write.close_reason = write.close_reason or close_reason
            if command is not None:
                write.entries.append(command)
                size += len(command)
        self._head += len(write.entries)
        self._client_seq = max(self._client_seq, write.client_seq)
        return write

    def write_keys(self) -> list[str]:
        shard, session_id = self.shard, self.session_id
        return [shard.lease(session_id), shard.commands(session_id), shard.feed(self._route.worker)]

    def _stored(self, write: Write) -> None:
        super()._stored(write)
        if isinstance(write, Append) and write.client_seq and self.on_stored is not None:
            self.on_stored(write.client_seq)
