"""Sends requests over one attachment to a pool session, and sorts their outputs."""

import asyncio
import itertools
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field

import msgspec

from broker import Attachment, Loss
from stayline import StaylineError, events
from workers.pools import messages

# Above this, events are not acknowledged, so the pool's worker stops producing.
_MAX_UNREAD = 8 * 2**20
# After any other end, a new session would fare no better.
_WORTH_A_NEW_SESSION = ("state_lost", "disconnect_grace_expired", "operator_close", "client_close")
_CAUSES = {
    "resource_exhausted": "is full or has no serving worker: no slot came free in {timeout:g} s",
    "worker_unavailable": "lost its worker, and no other had a free slot within {timeout:g} s",
    "not_a_pool": "is served by an adapter that is not a stayline.PoolAdapter",
}


class Interrupted(StaylineError):
    """The request's worker has left. Another worker may be able to run the request."""

    def __init__(self, pool: str) -> None:
        message = f"The pool {pool!r} lost its worker during a request"
        super().__init__("pool_interrupted", message, retryable=True)


@dataclass
class _Pending:
    outputs: asyncio.Queue[bytes | StaylineError | None] = field(default_factory=asyncio.Queue)
    pieces: list[bytes] = field(default_factory=list)
    is_done: bool = False


class Channel:
    def __init__(self, attachment: Attachment, timeout: float) -> None:
        self.attachment = attachment
        self._pool = attachment.lease.model
        self._timeout = timeout
        self._ids = (f"{attachment.fence.number}.{number}" for number in itertools.count(1))
        self._pending: dict[str, _Pending] = {}
        self._received = self._unread = 0
        attachment.listen(self._deliver, self._on_loss)

    def send(self, command: messages.Command) -> None:
        if self.attachment.loss is None:
            self.attachment.append(msgspec.json.encode(command).decode())

    async def request(self, payload: bytes) -> AsyncGenerator[bytes]:
        id = next(self._ids)
        for offset, data, more in messages.split(payload):
            self.send(messages.Request(id, data, offset, more))
        pending = self._pending[id] = _Pending()
        if self.attachment.loss is not None:
            self._on_loss(self.attachment.loss)
        try:
            while (output := await pending.outputs.get()) is not None:
                if isinstance(output, StaylineError):
                    raise output
                self._count_as_read(output)
                yield output
        finally:
            del self._pending[id]
            while not pending.outputs.empty():
                self._count_as_read(pending.outputs.get_nowait())
            if not pending.is_done:
                self.send(messages.Cancel(id))

    def _count_as_read(self, output: object) -> None:
        if isinstance(output, bytes):
            self._unread -= len(output)
        if self._unread < _MAX_UNREAD and self.attachment.loss is None:
            self.attachment.acknowledge(self._received)

    def _deliver(self, first: int, entries: list[str]) -> None:
        for event in map(messages.decode_event, entries):
            if isinstance(event, messages.Ready) and event.term > 1:
                self._fail_all(Interrupted(self._pool))
            elif isinstance(event, events.Error):
                self._fail_all(StaylineError.from_info(event.error))
            elif isinstance(event, messages.Output | messages.Done) and event.id in self._pending:
                self._add(self._pending[event.id], event)
        self._received = first + len(entries) - 1
        self._count_as_read(None)

    def _add(self, pending: _Pending, event: messages.Output | messages.Done) -> None:
        if isinstance(event, messages.Done):
            pending.is_done = True
            error = None if event.error is None else StaylineError.from_info(event.error)
            return pending.outputs.put_nowait(error)
        pending.pieces.append(event.data)
        if not event.more:
            pending.outputs.put_nowait(output := b"".join(pending.pieces))
            pending.pieces.clear()
            self._unread += len(output)

    def _on_loss(self, loss: Loss) -> None:
        if loss.kind != "ended" or loss.reason in _WORTH_A_NEW_SESSION:
            return self._fail_all(Interrupted(self._pool))
        cause = _CAUSES.get(loss.reason, "").format(timeout=self._timeout)
        self._fail_all(unavailable(self._pool, cause or f"ended the session: {loss.reason}"))

    def _fail_all(self, error: StaylineError) -> None:
        for pending in self._pending.values():
            pending.outputs.put_nowait(error)


def unavailable(pool: str, cause: str) -> StaylineError:
    return StaylineError("pool_unavailable", f"The pool {pool!r} {cause}", retryable=True)
