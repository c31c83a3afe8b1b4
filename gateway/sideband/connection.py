"""Serves one backend's socket. Nothing that happens to this socket affects the call."""

import asyncio
from contextlib import suppress

import anyio
import msgspec
import structlog
from aiohttp import WSCloseCode, WSMsgType, web

from broker import Broker
from broker.backends.attachment import BackendAttachment
from broker.concurrency.wakeup import Wakeup
from gateway.metrics import BACKENDS
from gateway.session.envelope import Envelope, InputNumbers, Rejected, parse_envelope
from gateway.session.replies import encode_event, error_event, first_event
from gateway.settings import GatewaySettings
from gateway.sideband.calls import call_not_found
from gateway.websocket.receipts import Receipts
from gateway.websocket.socket import HANG_UP_CODES, Socket, to_frame
from stayline import StaylineError, events

_log = structlog.get_logger()

MAX_BACKEND_EVENT = 2**20
# The worker notifies this gateway of new events. Polling covers a notification that was lost.
_POLL = 1.0
_CLOSE_TIMEOUT, _LAST_COMMANDS_TIMEOUT = 2.0, 3.0
_RETRY_DELAY = 0.05


class BackendConnection:
    unsent_bytes = 0

    def __init__(
        self,
        socket: Socket,
        attachment: BackendAttachment,
        broker: Broker,
        settings: GatewaySettings,
    ) -> None:
        self.asked_to_resume = self._is_closing = False
        self._socket = socket
        self._attachment = attachment
        self._registry = broker.registry
        self._settings = settings
        self._session_id = attachment.lease.id
        self._receipts = Receipts(attachment.cursor)
        self._numbers = InputNumbers(attachment.record.client_seq)
        self._input_acked = attachment.record.client_seq
        self._wakeup = Wakeup()
        self._exchanged = asyncio.Event()
        self._scope = anyio.CancelScope()
        self._is_resumed = attachment.record.generation > 1
        self._leaves = not self._is_resumed
        self._log = _log.bind(session=self._session_id, backend=attachment.record.id)

    @property
    def will_resume(self) -> bool:
        knows_how = self._is_resumed or self._receipts.client_acks or self._input_acked > 0
        return self._socket.prepared and knows_how

    def ask_to_resume(self) -> None:
        self.asked_to_resume = True
        self._close(WSCloseCode.SERVICE_RESTART, "resume")

    async def run(self, request: web.Request) -> None:
        """Serve the socket until it closes. Raises if the backend is refused before the upgrade."""
        watching = self._registry.watching_backends(self._session_id, self._wakeup.wake)
        try:
            with watching, BACKENDS.track_inprogress():
                await self._wait_for_worker()
                await self._socket.prepare(request)
                self._greet()
                with self._scope:
                    async with anyio.create_task_group() as tasks:
                        for job in (self._read, self._exchange, self._ping):
                            tasks.start_soon(job)
        finally:
            await self._store_last_commands()
            self._log.info("backend left" if self._leaves else "backend detached")
        if self._leaves:
            await self._socket.close_gracefully(WSCloseCode.OK, "")

    async def _wait_for_worker(self) -> None:
        attachment = self._attachment
        with anyio.move_on_after(self._settings.handshake_timeout):
            await attachment.exchange()
            while attachment.session is None and attachment.reason is None:
                is_late = await self._wait()
                await attachment.exchange(reminds=is_late)
        if attachment.reason is not None:
            raise call_not_found()
        if attachment.session is None:
            message = "The call's worker has not accepted the backend: try again"
            raise StaylineError("worker_unavailable", message, retryable=True)

    def _greet(self) -> None:
        attachment = self._attachment
        event = first_event(
            self._session_id,
            attachment.session,
            attachment.resume_token,
            self._socket.max_event_size,
            resumed_after=attachment.record.client_seq if self._is_resumed else None,
        )
        self._write(to_frame(msgspec.json.encode(event)))
        self._leaves = False
        self._log.info("backend resumed" if self._is_resumed else "backend joined")

    # Events

    async def _exchange(self) -> None:
        attachment, is_late = self._attachment, False
        while attachment.reason is None:
            reads = not (self._socket.is_congested or self._is_closing)
            try:
                new, last = await attachment.exchange(
                    acked=self._receipts.received, reads=reads, reminds=is_late
                )
            except StaylineError as error:
                if not error.retryable:
                    return self._close_for(error)
                attachment.has_more = False
            else:
                self._write(b"".join(to_frame(event.encode()) for event in new))
                self._receipts.sent = max(self._receipts.sent, last)
            if attachment.applied_client_seq > self._input_acked:
                self._input_acked = attachment.applied_client_seq
                self._reply(events.InputAck(client_event_seq=self._input_acked))
            self._exchanged.set()
            if not (attachment.has_more or attachment.reason):
                is_late = await self._wait()
        self._close(WSCloseCode.OK, attachment.reason)

    async def _wait(self) -> bool:
        """Wait until there may be something to do. Returns whether the wait timed out."""
        with anyio.move_on_after(_POLL) as scope:
            async with anyio.create_task_group() as tasks:
                if self._socket.is_congested:
                    tasks.start_soon(self._wake_when_drained)
                await self._wakeup.wait()
                tasks.cancel_scope.cancel()
        return scope.cancelled_caught

    async def _wake_when_drained(self) -> None:
        with suppress(ConnectionError):
            await self._socket.drained()
        self._wakeup.wake()

    async def _ping(self) -> None:
        while not self._receipts.timed_out:
            await asyncio.sleep(self._settings.ping_interval)
            self._receipts.on_ping_due()
            self._write(to_frame(b"%d" % self._receipts.sent, WSMsgType.PING))
        self._scope.cancel()

    def _reply(self, event: events.ServerEvent) -> None:
        self._write(to_frame(encode_event(event)))

    def _write(self, frames: bytes) -> None:
        if frames and not self._is_closing:
            self._socket.write_frames(frames)

    # Commands

    async def _read(self) -> None:
        with suppress(ConnectionError):
            while True:
                kind, data, _ = await self._socket.receive()
                self._receipts.mark_alive()
                if kind is WSMsgType.PONG:
                    self._receipts.on_pong(bytes(data))
                elif kind is WSMsgType.PING:
                    self._write(to_frame(bytes(data), WSMsgType.PONG))
                elif kind in (WSMsgType.TEXT, WSMsgType.BINARY):
                    self._handle(data)
                else:
                    is_clean = kind is WSMsgType.CLOSE and data in HANG_UP_CODES
                    self._leaves |= is_clean and not self._is_closing
                    break
                await self._wait_for_room()
        self._scope.cancel()

    async def _wait_for_room(self) -> None:
        await self._socket.drained()
        await asyncio.sleep(0)
        while self._attachment.is_full:
            self._exchanged.clear()
            await self._exchanged.wait()
            # The backend's pongs are queued behind the commands that have not been read.
            self._receipts.mark_alive()

    def _handle(self, data: bytes) -> None:
        envelope = Envelope("")
        try:
            try:
                envelope = parse_envelope(text := data.decode(), self._socket.max_event_size)
            except UnicodeDecodeError:
                raise StaylineError("invalid_json", "A backend sends JSON in UTF-8") from None
            except Rejected as rejected:
                # An empty command uses up the event's number.
                envelope, text = rejected.envelope, ""
                self._reply(error_event(rejected.error, envelope.event_id))
            number = envelope.client_event_seq
            if text and envelope.type in ("session.event_ack", "session.heartbeat"):
                self._answer(events.decode_client_event(text))
            elif self._numbers.admit(number) if number is not None else text:
                self._attachment.append(text, number or 0)
                self._wakeup.wake()
            elif text:
                self._reply(events.InputAck(client_event_seq=self._input_acked))
        except StaylineError as error:
            self._reply(error_event(error, envelope.event_id))

    def _answer(self, event: events.ClientEvent) -> None:
        if isinstance(event, events.EventAck):
            self._receipts.on_ack(event.server_event_seq)
        else:
            self._reply(events.HeartbeatAck(session_id=self._session_id))

    # Closing

    def _close_for(self, error: StaylineError) -> None:
        if error.code == "fenced":
            generation = self._attachment.record.generation
            event = events.SessionReplaced(
                session_id=self._session_id, attachment_generation=generation
            )
            return self._close(WSCloseCode.OK, "session_replaced", event)
        if error.code == "unknown_session":
            error = StaylineError("state_lost", "The session is no longer in Redis")
        elif error.code == "journal_gap":
            error = StaylineError(error.code, "This backend fell too far behind: join again")
        self._leaves = True
        self._close(WSCloseCode.POLICY_VIOLATION, error.code, error_event(error))

    def _close(self, code: int, reason: str, last: events.ServerEvent | None = None) -> None:
        """Send a close frame. Commands are still read until the backend answers it."""
        if last is not None:
            self._reply(last)
        self._write(self._socket.close_frame(code, reason))
        self._is_closing = True
        self._scope.deadline = min(self._scope.deadline, anyio.current_time() + _CLOSE_TIMEOUT)

    async def _store_last_commands(self) -> None:
        attachment = self._attachment
        if attachment.reason is not None or not (self._leaves or attachment.has_unstored):
            return
        with anyio.move_on_after(_LAST_COMMANDS_TIMEOUT, shield=True), suppress(StaylineError):
            await attachment.exchange(reads=False, leaves=self._leaves)
            while attachment.has_unstored:
                await asyncio.sleep(_RETRY_DELAY)
                await attachment.exchange(reads=False, leaves=self._leaves)
