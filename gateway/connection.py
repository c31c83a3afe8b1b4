"""One attached socket, from its greeting to its goodbye."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

import anyio
import msgspec
import structlog
from aiohttp import WSCloseCode, WSMsgType

from broker import Loss
from gateway.handshake import Admission
from gateway.inbound import Inbound
from gateway.metrics import OPENS
from gateway.outbox import Outbox
from gateway.receipts import Receipts
from gateway.settings import GatewaySettings
from gateway.socket import Socket, error_event, render
from stayline import StaylineError, events

_LAST_EVENTS_TIMEOUT = 5.0
_CLOSE_TIMEOUT = 1.0
_LEAVE_TIMEOUT = 3.0


class Connection:
    def __init__(self, socket: Socket, admission: Admission, settings: GatewaySettings) -> None:
        self._socket = socket
        self._admission = admission
        self._attachment = attachment = admission.attachment
        self._settings = settings
        self._receipts = Receipts(admission.resumed_from or 0)
        self._outbox = Outbox(socket, self._receipts, self._greeting)
        self._inbound = Inbound(
            socket,
            attachment,
            self._outbox,
            self._receipts,
            settings.backpressure_timeout,
            self._spawn,
        )
        self._scope = anyio.CancelScope()
        self._tasks = anyio.create_task_group()
        self._last_event = ""
        self._log = structlog.get_logger().bind(
            session=attachment.session_id, generation=attachment.fence.number
        )

    @property
    def will_resume(self) -> bool:
        """Whether the client has a token, and has shown that it speaks the resume protocol."""
        return self._outbox.greeted and (
            self._admission.resumed_from is not None
            or self._receipts.client_acks
            or self._inbound.numbered
        )

    def send_away(self) -> None:
        """Ask the client to resume elsewhere. What it sends until it hears that is still stored."""
        self._outbox.say_goodbye(WSCloseCode.SERVICE_RESTART)
        self._scope.deadline = min(self._scope.deadline, anyio.current_time() + _CLOSE_TIMEOUT)

    async def run(self) -> None:
        self._attachment.listen(self._deliver, self._on_loss)
        try:
            with self._scope:
                async with self._tasks as tasks:
                    tasks.start_soon(self._read)
                    tasks.start_soon(self._ping)
                    with suppress(ConnectionError):
                        await self._outbox.run()
                    self._scope.cancel()
        finally:
            loss = self._attachment.loss
            await self._leave()
            await self._say_goodbye(loss)

    def _spawn(self, chore: Callable[[], Coroutine[Any, Any, None]]) -> None:
        if not self._scope.cancel_called:
            self._tasks.start_soon(chore)

    async def _read(self) -> None:
        if self._admission.first_event is not None:
            self._inbound.handle(self._admission.first_event)
        with suppress(ConnectionError):
            await self._inbound.run()
        self._scope.cancel()

    async def _ping(self) -> None:
        while not self._receipts.silent:
            self._outbox.control(WSMsgType.PING, b"%d" % self._receipts.sent)
            await asyncio.sleep(self._settings.ping_interval)
            self._receipts.on_ping_due()
            self._attachment.acknowledge(self._receipts.received)
        self._log.info("client missed its pongs")
        self._scope.cancel()

    def _deliver(self, first: int, entries: list[str]) -> None:
        self._outbox.add_logged(entries)
        self._last_event = entries[-1]

    def _greeting(self) -> bytes | None:
        attachment, lease = self._attachment, self._attachment.lease
        if lease.session is None:
            return None
        session = msgspec.json.decode(lease.session, type=events.SessionInfo)
        if self._admission.resumed_from is None:
            OPENS.labels("ok").inc()
            self._log.info("session opened", model=lease.model)
            return render(
                events.SessionCreated(
                    session=session,
                    resume_token=attachment.resume_token,
                    attachment_generation=attachment.fence.number,
                )
            )
        self._log.info("session resumed")
        return render(
            events.SessionResumed(
                session_id=lease.id,
                session=session,
                resume_token=attachment.resume_token,
                attachment_generation=attachment.fence.number,
                last_received_client_event_seq=lease.client_seq,
            )
        )

    def _on_loss(self, loss: Loss) -> None:
        if loss.kind == "ended":
            self._outbox.finish()
            self._scope.deadline = anyio.current_time() + _LAST_EVENTS_TIMEOUT
        else:
            self._scope.cancel()

    async def _leave(self) -> None:
        attachment = self._attachment
        try:
            with anyio.move_on_after(_LEAVE_TIMEOUT, shield=True), suppress(StaylineError):
                if attachment.loss is not None:
                    return
                if self._outbox.greeted or self._admission.resumed_from is not None:
                    await attachment.flush()
                    await attachment.let_go()
                    self._log.info("socket detached")
                else:
                    # The client never got a token, so nobody could resume.
                    await attachment.end("abandoned")
        finally:
            attachment.abandon()

    async def _say_goodbye(self, loss: Loss | None) -> None:
        session_id, goodbye = self._attachment.session_id, self._socket.goodbye
        if loss is None or loss.kind == "dropped":
            await goodbye(WSCloseCode.SERVICE_RESTART, "resume")
        elif loss.kind == "replaced":
            generation = self._attachment.fence.number
            event = events.SessionReplaced(session_id=session_id, attachment_generation=generation)
            await goodbye(WSCloseCode.OK, "session_replaced", event)
        elif not self._outbox.greeted:
            error = _never_opened(loss.reason, self._attachment.lease.model)
            OPENS.labels(error.code).inc()
            await goodbye(WSCloseCode.TRY_AGAIN_LATER, error.code, error_event(error))
        elif loss.reason == "state_lost" and '"event_id":"evt_end"' not in self._last_event:
            # A log that has lost entries cannot be trusted to carry the news.
            closed = events.SessionClosed(session_id=session_id, reason=loss.reason)
            await goodbye(WSCloseCode.OK, loss.reason, closed)
        else:
            await goodbye(WSCloseCode.OK, loss.reason)


def _never_opened(reason: str, model: str) -> StaylineError:
    if reason == "resource_exhausted":
        message = f"No worker of the model {model!r} was there with a free slot in time"
        return StaylineError(reason, message, retryable=True)
    return StaylineError("session_closed", f"The session ended before it began: {reason}")
