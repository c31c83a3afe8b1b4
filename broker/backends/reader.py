"""A worker's side of a session's backends. It reads their commands, and wakes their gateways."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import msgspec

from broker.concurrency.background_tasks import Spawn
from broker.concurrency.wakeup import Wakeup
from broker.schema.backends import ReadCommands, Waiting
from broker.schema.entries import pack
from broker.schema.lease import Fence
from broker.schema.log_messages import Copy
from broker.store import Store
from stayline import StaylineError

# A backend that never resumes sends no notification, so the worker also looks this often.
_POLL = 5.0
_RETRY_DELAY = 0.2


class BackendReader:
    """Runs no task, and sends nothing to Redis, until it is told that the session has a backend."""

    def __init__(self, store: Store, session_id: str, fence: Fence, spawn: Spawn) -> None:
        self._store = store
        self._session_id = session_id
        self._fence = fence
        self._spawn = spawn
        self._deliver: Callable[[Waiting], None] | None = None
        self._known: dict[str, int] = {}
        self._gateways: set[str] = set()
        self._wakeup: Wakeup | None = None
        self._is_due = self._is_stopped = self._is_notifying = self._must_notify = False

    def listen(self, deliver: Callable[[Waiting], None], applied: dict[str, int]) -> None:
        """Deliver each backend's commands after those in `applied`, once each and in order."""
        self._deliver, self._known = deliver, applied
        if self._is_due or applied:
            self.read_soon()

    def stop(self) -> None:
        self._is_stopped = True
        if self._wakeup is not None:
            self._wakeup.wake()
        self.notify_gateways()

    def read_soon(self) -> None:
        self._is_due = True
        if self._wakeup is not None:
            self._wakeup.wake()
        elif self._deliver is not None and not self._is_stopped:
            self._wakeup = Wakeup()
            self._spawn(self._read_while_joined)

    async def _read_while_joined(self) -> None:
        assert self._wakeup is not None
        while not self._is_stopped and (self._is_due or self._known):
            if not self._is_due:
                await asyncio.wait([waiting := self._wakeup.wait()], timeout=_POLL)
                waiting.cancel()
            self._is_due = False
            try:
                await self._read()
            except StaylineError:
                self._is_due = True
                await asyncio.sleep(_RETRY_DELAY)
        self._wakeup = None

    async def _read(self) -> None:
        call = ReadCommands(session=self._session_id, fence=self._fence, known=self._known)
        reply = None if self._is_stopped else await self._store.attempt(call)
        if reply is None or reply.outcome != "ok" or self._is_stopped or self._deliver is None:
            return
        waiting = msgspec.convert(reply.details, Waiting)
        present = {*(backend.id for backend in waiting.backends), *waiting.senders}
        if waiting.has_more:
            self._is_due, present = True, present | self._known.keys()
        self._known = {id: self._known.get(id, 0) for id in present}
        self._known.update((command.backend, command.number) for command in waiting.commands)
        gateways, self._gateways = self._gateways, {each.gateway for each in waiting.backends}
        if self._gateways - gateways:
            self.notify_gateways()
        self._deliver(waiting)

    def notify_gateways(self) -> None:
        """Tell the backends' gateways to read. They also poll, so a failure is only a delay."""
        self._must_notify = True
        if self._gateways and not self._is_notifying:
            self._is_notifying = True
            self._spawn(self._notify)

    async def _notify(self) -> None:
        shard = self._store.shard(self._session_id)
        copies = pack([Copy(session=self._session_id, backends=True)])
        while self._must_notify:
            self._must_notify = False
            for feed in map(shard.feed, self._gateways):
                with suppress(StaylineError):
                    await self._store.command(
                        "XADD", feed, "NOMKSTREAM", "MAXLEN", "~", 1024, "0-*", "copies", copies
                    )
        self._is_notifying = False
