"""Sends and receives one session's events, and resumes on a new socket after a failure."""

import asyncio
from collections import deque
from contextlib import suppress

import aiohttp
import msgspec

from stayline import events
from stayline._dialer import Dialer, Greeting, close_socket
from stayline._errors import SessionEnded, StaylineError
from stayline._sequencing import EventCursor, MissedEvent, UnackedInput

_ACK_EVERY = 32
_ACK_BYTES = 256 * 1024
_TICK = 1.0


class Connection:
    """A session's connection, which continues on a new socket after each resume.

    The socket is read continuously. An event is acknowledged only after the app has consumed it, so
    the server's limit on unacknowledged events also limits the size of the inbox.
    """

    def __init__(
        self, dialer: Dialer, greeting: Greeting, resume_timeout: float, keepalive: float | None
    ) -> None:
        self.session = greeting.session
        self.resumes = 0
        self.end_cause: events.SessionClosed | StaylineError | None = None
        self._dialer = dialer
        self._token = greeting.resume_token
        self._earlier_token: str | None = None
        """The token of a resume that was given up. It works again if that resume arrives late."""
        self._was_replaced = False
        self._resume_timeout = resume_timeout
        self._keepalive = keepalive
        self._input = UnackedInput()
        self._input.set_size_limit(greeting.max_event_size)
        self._sends_binary = greeting.binary_audio
        self._cursor = EventCursor()
        self._inbox: deque[events.ServerEvent] = deque()
        self._acked = self._unacked_bytes = 0
        self._arrived = asyncio.Event()
        self._stored = asyncio.Event()
        self._sendable = asyncio.Event()

    async def send(self, event: events.ClientEvent | bytes) -> None:
        """Queue an event, or a JSON object that has at least one field."""
        while self._input.full and self.end_cause is None:
            await _wait_for(self._stored)
        self._check_open()
        self._input.add(event)
        self._sendable.set()

    async def flush(self) -> None:
        head = self._input.head
        while self._input.acked < head:
            self._check_open()
            await _wait_for(self._stored)

    async def receive(self) -> events.ServerEvent | None:
        """Return the next event, or `None` after the last event."""
        while not self._inbox:
            if self.end_cause is not None:
                return None
            if self._ack_is_due:
                self._sendable.set()
            await _wait_for(self._arrived)
        event = self._inbox.popleft()
        if event.server_event_seq is not None:
            self._cursor.consumed = event.server_event_seq
        return event

    @property
    def _ack_is_due(self) -> bool:
        unacked = self._cursor.consumed - self._acked
        return unacked > _ACK_EVERY or (unacked > 0 and self._unacked_bytes >= _ACK_BYTES)

    async def wait_ended(self) -> None:
        while self.end_cause is None:
            await _wait_for(self._stored)

    def failure(self) -> StaylineError:
        if isinstance(self.end_cause, events.SessionClosed):
            return SessionEnded(
                self.end_cause.reason, "The session has ended", retryable=self.end_cause.retryable
            )
        return self.end_cause or StaylineError("internal_error", "The call is still open")

    def _check_open(self) -> None:
        if self.end_cause is not None:
            raise self.failure()

    async def run(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        try:
            while True:
                await self._run_socket(socket)
                if self.end_cause is not None:
                    return
                socket = await self._resume()
        except StaylineError as error:
            self.end_cause = error
        finally:
            self.end_cause = self.end_cause or SessionEnded(
                "disconnected", "The client has disconnected"
            )
            self._arrived.set()
            self._stored.set()

    async def _resume(self) -> aiohttp.ClientWebSocketResponse:
        was_replaced, self._was_replaced = self._was_replaced, False
        tokens = [*filter(None, (None if was_replaced else self._token, self._earlier_token))]
        while True:
            try:
                return await self._resume_with(tokens.pop(0))
            except StaylineError as error:
                if error.code != "invalid_resume_token":
                    raise
                if not tokens:
                    raise _replaced() if was_replaced else error from None

    async def _resume_with(self, token: str) -> aiohttp.ClientWebSocketResponse:
        request = events.SessionResume(
            session_id=self.session.id,
            resume_token=token,
            last_received_server_event_seq=self._cursor.received,
        )
        socket, greeting = await self._dialer.resume(request, self._resume_timeout)
        self._earlier_token = token if self._dialer.had_failures else None
        self._accept(greeting)
        return socket

    async def _run_socket(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        writing = asyncio.create_task(self._write(socket))
        try:
            with suppress(MissedEvent, msgspec.DecodeError, aiohttp.ClientError, OSError):
                while not socket.closed:
                    self._take(await socket.receive())
                    if self.end_cause is not None or self._was_replaced:
                        break
        finally:
            writing.cancel()
            await close_socket(socket)

    def _take(self, message: aiohttp.WSMessage) -> None:
        if message.type is aiohttp.WSMsgType.TEXT:
            self._unacked_bytes += len(message.data)
            self._accept(self._decode(message.data))
        elif message.type is aiohttp.WSMsgType.BINARY:
            self._unacked_bytes += len(message.data)
            self._accept(_decode_audio(message.data))

    def _decode(self, text: str) -> events.ServerEvent:
        return events.decode_server_event(text)

    def _accept(self, event: events.ServerEvent) -> None:
        if not self._cursor.admit(event.server_event_seq):
            return
        match event:
            case events.HeartbeatAck():
                return
            case events.InputAck():
                self._input.acknowledge(event.client_event_seq)
                self._stored.set()
                return
            case events.SessionUpdated():
                self.session = event.session
            case events.SessionResumed():
                self._token = event.resume_token
                self.resumes += 1
                self._input.set_size_limit(event.max_event_size)
                self._sends_binary = event.binary_audio
                self._input.rewind(event.last_received_client_event_seq)
                self._stored.set()
            case events.SessionClosed():
                self.end_cause = event
            case events.SessionReplaced() if self._earlier_token is not None:
                self._was_replaced = True
                return
            case events.SessionReplaced():
                self.end_cause = _replaced()
        self._inbox.append(event)
        self._arrived.set()

    async def _write(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        loop = asyncio.get_running_loop()
        # Always send a first ack, even if no event has been consumed. This ack invalidates the old
        # resume token, and tells the gateway that this client sends acks.
        self._acked, last_heartbeat = -1, loop.time()
        ticked = True

        def tick() -> None:
            nonlocal ticked
            ticked = True
            self._sendable.set()

        # A failed write needs no handling: the reader sees the same failure and resumes.
        with suppress(aiohttp.ClientError, OSError):
            while True:
                self._sendable.clear()
                frames = self._input.take_unsent()
                if self._ack_is_due or (ticked and self._cursor.consumed > self._acked):
                    self._acked, self._unacked_bytes = self._cursor.consumed, 0
                    frames.append(_encode(events.EventAck(server_event_seq=self._acked)))
                if ticked:
                    ticked = False
                    loop.call_later(min(self._keepalive or _TICK, _TICK), tick)
                    if self._keepalive and loop.time() - last_heartbeat >= self._keepalive:
                        last_heartbeat = loop.time()
                        frames.append(_encode(events.SessionHeartbeat()))
                for frame in frames:
                    await socket.send_frame(*self._with_type(frame))
                await self._after_writing(socket)
                await self._sendable.wait()

    async def _after_writing(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        """Lets a subclass send frames that have no sequence number."""

    def _with_type(self, frame: bytes) -> tuple[bytes, aiohttp.WSMsgType]:
        if frame.startswith(b"{"):
            return frame, aiohttp.WSMsgType.TEXT
        if self._sends_binary:
            return frame, aiohttp.WSMsgType.BINARY
        return _encode(msgspec.msgpack.decode(frame)), aiohttp.WSMsgType.TEXT


_encode = msgspec.json.encode
_decode_audio = msgspec.msgpack.Decoder(events.AudioDelta).decode


def _replaced() -> SessionEnded:
    return SessionEnded("session_replaced", "Another socket resumed the session")


async def _wait_for(signal: asyncio.Event) -> None:
    signal.clear()
    await signal.wait()
