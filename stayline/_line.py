"""Carries one session's events over as many sockets as it takes."""

import asyncio
from collections import deque
from contextlib import suppress

import aiohttp
import msgspec

from stayline import events
from stayline._dialer import Dialer, Greeting, hang_up
from stayline._errors import SessionEnded, StaylineError
from stayline._sequencing import EventCursor, MissedEvent, UnackedInput

_ACK_EVERY = 32
_ACK_BYTES = 256 * 1024
_TICK = 1.0


class Line:
    """The socket is always read. What the app has not consumed is not acknowledged, so the
    server's window bounds the inbox."""

    def __init__(
        self, dialer: Dialer, greeting: Greeting, resume_timeout: float, keepalive: float | None
    ) -> None:
        self.session = greeting.session
        self.resumes = 0
        self.ending: events.SessionClosed | StaylineError | None = None
        self._dialer = dialer
        self._token = greeting.resume_token
        self._resume_timeout = resume_timeout
        self._keepalive = keepalive
        self._input = UnackedInput()
        self._input.heed_limit(greeting.max_event_size)
        self._cursor = EventCursor()
        self._inbox: deque[events.ServerEvent] = deque()
        self._acked = self._unacked_bytes = 0
        self._arrived = asyncio.Event()
        self._stored = asyncio.Event()
        self._sendable = asyncio.Event()

    async def send(self, event: events.ClientEvent) -> None:
        while self._input.full and self.ending is None:
            await _next(self._stored)
        self._check_open()
        self._input.add(event)
        self._sendable.set()

    async def flush(self) -> None:
        head = self._input.head
        while self._input.acked < head:
            self._check_open()
            await _next(self._stored)

    async def receive(self) -> events.ServerEvent | None:
        """The next event, or `None` after the last."""
        while not self._inbox:
            if self.ending is not None:
                return None
            if self._owes_ack:
                self._sendable.set()
            await _next(self._arrived)
        event = self._inbox.popleft()
        if event.server_event_seq is not None:
            self._cursor.consumed = event.server_event_seq
        return event

    @property
    def _owes_ack(self) -> bool:
        owed = self._cursor.consumed - self._acked
        return owed > _ACK_EVERY or (owed > 0 and self._unacked_bytes >= _ACK_BYTES)

    async def wait_ended(self) -> None:
        while self.ending is None:
            await _next(self._stored)

    def failure(self) -> StaylineError:
        if isinstance(self.ending, events.SessionClosed):
            return SessionEnded(
                self.ending.reason, "The session has ended", retryable=self.ending.retryable
            )
        return self.ending or StaylineError("internal_error", "The call is still open")

    def _check_open(self) -> None:
        if self.ending is not None:
            raise self.failure()

    async def run(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        try:
            while True:
                await self._use(socket)
                if self.ending is not None:
                    return
                socket = await self._resume()
        except StaylineError as error:
            self.ending = error
        finally:
            self.ending = self.ending or SessionEnded("disconnected", "The call was left")
            self._arrived.set()
            self._stored.set()

    async def _resume(self) -> aiohttp.ClientWebSocketResponse:
        request = events.SessionResume(
            session_id=self.session.id,
            resume_token=self._token,
            last_received_server_event_seq=self._cursor.received,
        )
        socket, greeting = await self._dialer.resume(request, self._resume_timeout)
        self._accept(greeting)
        return socket

    async def _use(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        writing = asyncio.create_task(self._write(socket))
        try:
            with suppress(MissedEvent, msgspec.DecodeError, aiohttp.ClientError, OSError):
                async for message in socket:
                    if message.type is aiohttp.WSMsgType.TEXT:
                        self._unacked_bytes += len(message.data)
                        self._accept(events.decode_server_event(message.data))
                    if self.ending is not None:
                        break
        finally:
            writing.cancel()
            await hang_up(socket)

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
                self._input.heed_limit(event.max_event_size)
                self._input.rewind(event.last_received_client_event_seq)
                self._stored.set()
            case events.SessionClosed():
                self.ending = event
            case events.SessionReplaced():
                self.ending = SessionEnded("session_replaced", "Another socket took the session")
        self._inbox.append(event)
        self._arrived.set()

    async def _write(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        loop = asyncio.get_running_loop()
        # The first ack, even of nothing, retires the old token and says that this client acks.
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
                if self._owes_ack or (ticked and self._cursor.consumed > self._acked):
                    self._acked, self._unacked_bytes = self._cursor.consumed, 0
                    frames.append(_encode(events.EventAck(server_event_seq=self._acked)))
                if ticked:
                    ticked = False
                    loop.call_later(min(self._keepalive or _TICK, _TICK), tick)
                    if self._keepalive and loop.time() - last_heartbeat >= self._keepalive:
                        last_heartbeat = loop.time()
                        frames.append(_encode(events.SessionHeartbeat()))
                for frame in frames:
                    await socket.send_frame(frame, aiohttp.WSMsgType.TEXT)
                await self._sendable.wait()


_encode = msgspec.json.encode


async def _next(signal: asyncio.Event) -> None:
    signal.clear()
    await signal.wait()
