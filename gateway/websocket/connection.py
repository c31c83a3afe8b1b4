"""Serves one socket that is attached to a session: greeting, pings, and the close."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import anyio
import msgspec
from aiohttp import WSCloseCode, web

from broker import Loss
from broker.schema.entries import Decoded, as_json
from gateway.metrics import SOCKETS
from gateway.session.caller_connection import CallerConnection, open_failed
from gateway.session.handshake import Admission
from gateway.session.replies import error_event
from gateway.settings import GatewaySettings
from gateway.websocket.inbound import Inbound
from gateway.websocket.outbox import Outbox
from gateway.websocket.receipts import Receipts
from gateway.websocket.socket import HANG_UP_CODES, Socket
from stayline import StaylineError, events

_LAST_EVENTS_TIMEOUT = 5.0
_CLOSE_REPLY_TIMEOUT = 1.0
# Ping times are rounded to a tick, because a separate wakeup would cost more than the ping.
_TICKS_PER_PING = 100


class Connection(CallerConnection):
    def __init__(
        self,
        socket: Socket,
        admission: Admission,
        settings: GatewaySettings,
        on_start_or_end: Callable[[str], None],
    ) -> None:
        super().__init__(admission, settings, on_start_or_end)
        self._socket = socket
        self._first_event = admission.first_event
        self._receipts = Receipts(admission.resumed_from or 0)
        self._loop = asyncio.get_running_loop()
        attachment, spawn = admission.attachment, self._background.start
        self._outbox = Outbox(
            socket, self._receipts, greeting=self._greet, spawn=spawn, on_done=self._scope.cancel
        )
        self._inbound = Inbound(socket, attachment, self._outbox, self._receipts, settings, spawn)
        self._ping_timer: asyncio.TimerHandle | None = None
        self._last_event: Decoded = ""
        self._is_ga = attachment.lease.dialect == "ga"

    @property
    def will_resume(self) -> bool:
        """Whether the client has a token, and has shown that it supports resuming."""
        return self._outbox.greeted and (
            self._is_resumed or self._receipts.client_acks or self._inbound.numbered
        )

    @property
    def unsent_bytes(self) -> int:
        return self._outbox.unsent_bytes

    def ask_to_resume(self) -> None:
        """Ask the client to resume elsewhere. New input is stored until the socket closes."""
        self.asked_to_resume = True
        self._outbox.queue_close(WSCloseCode.SERVICE_RESTART)
        self._scope.deadline = min(self._scope.deadline, self._loop.time() + _CLOSE_REPLY_TIMEOUT)

    async def run(self, request: web.Request) -> None:
        """Serve the socket until it closes. Raises if the session ends before the upgrade."""
        self._attachment.listen_decoded(self._deliver, self._on_loss)
        try:
            if not self._socket.prepared:
                await self._wait_for_worker(request)
                await self._socket.prepare(request)
            with self._scope, SOCKETS.track_inprogress():
                self._schedule_ping()
                self._outbox.open()
                # In its own task, each frame resumes two coroutines and not aiohttp's whole stack.
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(self._read)
        finally:
            self._outbox.close()
            if self._ping_timer is not None:
                self._ping_timer.cancel()
            loss = self._attachment.loss
            await self._release_session(has_started=self._outbox.greeted)
            if self._socket.prepared:
                await self._close_socket(loss)

    async def _read(self) -> None:
        if self._first_event is not None:
            await self._inbound.handle(self._first_event)
        with suppress(ConnectionError):
            code = await self._inbound.run()
            self._hung_up = self._is_ga and code in HANG_UP_CODES and not self.asked_to_resume

    def _schedule_ping(self) -> None:
        interval = self._settings.ping_interval
        tick = interval / _TICKS_PER_PING
        due = round((self._loop.time() + interval) / tick) * tick
        self._ping_timer = self._loop.call_at(due, self._ping)

    def _ping(self) -> None:
        self._receipts.on_ping_due()
        self._attachment.acknowledge(self._receipts.received)
        if self._receipts.timed_out:
            self._why_detached = "missed_pongs"
            return self._scope.cancel()
        self._outbox.ping()
        self._schedule_ping()

    def _deliver(self, first: int, entries: list[Decoded]) -> None:
        self._last_event = entries[-1]
        self._outbox.add_logged(entries)
        if not self._outbox.greeted:
            self._wakeup.wake()

    def _greet(self) -> bytes | None:
        """Return the socket's first event, or `None` if no worker has stored the settings yet."""
        if self._attachment.lease.session is None:
            return None
        event = self._greeting(self._settings.max_event_size)
        if self._socket.takes_binary:
            event["binary_audio"] = True
        self._note_start()
        return msgspec.json.encode(event)

    def _on_loss(self, loss: Loss) -> None:
        self._wakeup.wake()
        if loss.kind == "ended":
            self._outbox.finish()
            self._scope.deadline = self._loop.time() + _LAST_EVENTS_TIMEOUT
        else:
            self._scope.cancel()

    async def _close_socket(self, loss: Loss | None) -> None:
        session_id, close = self._attachment.session_id, self._socket.close_gracefully
        if self._hung_up:
            await close(WSCloseCode.OK, "client_close")
        elif loss is None or loss.kind == "dropped":
            await close(WSCloseCode.SERVICE_RESTART, "resume")
        elif loss.kind == "replaced":
            generation = self._attachment.fence.number
            event = events.SessionReplaced(session_id=session_id, attachment_generation=generation)
            await close(WSCloseCode.OK, "session_replaced", event)
        elif not self._outbox.greeted:
            error = open_failed(loss, self._attachment.lease.model)
            await close(WSCloseCode.TRY_AGAIN_LATER, error.code, error_event(error))
        elif self._may_have_missed_end(loss):
            closed = events.SessionClosed(session_id=session_id, reason=loss.reason)
            ended = error_event(StaylineError(loss.reason, f"The session has ended: {loss.reason}"))
            await close(WSCloseCode.OK, loss.reason, ended if self._is_ga else closed)
        else:
            await close(WSCloseCode.OK, loss.reason)

    def _may_have_missed_end(self, loss: Loss) -> bool:
        """Whether the client may never get the logged event that reports the session's end."""
        was_purged = self._attachment.lease.purged_at is not None
        is_gone = was_purged or loss.reason in ("state_lost", "internal_error")
        return is_gone and '"event_id":"evt_end"' not in as_json(self._last_event)
