"""Extends aiohttp's WebSocket with direct frame writes and a controlled close."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal

import anyio
import msgspec
from aiohttp import WSCloseCode, WSMsgType, web

from broker.schema.entries import Decoded, pack
from gateway.session.envelope import too_large
from gateway.session.replies import encode_event, error_event
from stayline import events

# Close codes that end a GA session: no code, a normal close, and a closed browser tab.
HANG_UP_CODES = (0, WSCloseCode.OK, WSCloseCode.GOING_AWAY)

_CLOSE_TIMEOUT = 2.0
_FINAL, _BINARY = 0x80, WSMsgType.BINARY.value
_to_json = msgspec.json.Encoder().encode
_MEDIUM_HEADER, _LONG_HEADER = struct.Struct("!BBH").pack, struct.Struct("!BBQ").pack


def to_frame(payload: bytes, kind: int = WSMsgType.TEXT.value) -> bytes:
    """Build a server frame (RFC 6455). aiohttp can write only one frame at a time, from a task."""
    size = len(payload)
    if size < 126:
        return bytes((_FINAL | kind, size)) + payload
    if size < 2**16:
        return _MEDIUM_HEADER(_FINAL | kind, 126, size) + payload
    return _LONG_HEADER(_FINAL | kind, 127, size) + payload


class Socket(web.WebSocketResponse[Literal[False]]):
    def __init__(
        self, request: web.Request, offered_protocols: list[str], max_event_size: int
    ) -> None:
        self.max_event_size = max_event_size
        self.takes_binary = request.query.get("binary_audio") == "1"
        self._connection = request.protocol
        self._stream = request.writer
        self._close_sent = False
        # Browsers require one offered subprotocol back. Prefer a short one, which is not a key.
        protocols = sorted(offered_protocols, key=lambda name: (name != "realtime", len(name)))[:1]
        # The gateway needs to see pongs, as receipts. Compressing audio is not worth the CPU.
        # A client's close is answered after its input is stored, so a resume cannot overtake it.
        super().__init__(
            protocols=protocols,
            autoping=False,
            autoclose=False,
            compress=False,
            # Receiving a large event blocks the loop for long enough without decoding it too.
            decode_text=False,
            # Up to this size, an oversized event is rejected without closing the socket.
            max_msg_size=2 * max_event_size,
        )

    @property
    def is_congested(self) -> bool:
        return self._connection.writing_paused and self._connection.connected

    async def drained(self) -> None:
        await self._stream.drain()

    @contextmanager
    def reading_paused(self) -> Iterator[None]:
        """Stop aiohttp from receiving the next message during the block."""
        transport = self._connection.transport
        paused = transport if transport is not None and transport.is_reading() else None
        if paused is not None:
            paused.pause_reading()
        try:
            yield
        finally:
            if paused is not None and not paused.is_closing():
                paused.resume_reading()

    def write_frames(self, frames: bytes) -> bool:
        """Write encoded frames. Returns false if the socket has closed."""
        transport = self._connection.transport
        if self.closed or transport is None or transport.is_closing():
            return False
        transport.write(frames)
        return True

    def try_write(self, frame: bytes) -> bool:
        """Write a frame, or return false if the socket is congested or has closed."""
        return not self._connection.writing_paused and self.write_frames(frame)

    def frame_of(self, event: Decoded) -> bytes:
        """Build the frame for an event of the events log."""
        if isinstance(event, str):
            return to_frame(event.encode())
        return to_frame(pack(event), _BINARY) if self.takes_binary else to_frame(_to_json(event))

    def close_frame(self, code: int, reason: str) -> bytes:
        """Build a close frame for `write_frames`. Unlike `close`, it leaves the socket readable."""
        self._close_sent = True
        return to_frame(code.to_bytes(2) + _close_reason(reason), WSMsgType.CLOSE)

    async def send_event(self, event: events.ServerEvent) -> None:
        await self.send_frame(encode_event(event), WSMsgType.TEXT)

    async def close(
        self, *, code: int = WSCloseCode.OK, message: bytes = b"", drain: bool = True
    ) -> bool:
        # aiohttp would send a second close frame, which strict clients treat as an error.
        if self._close_sent and self._connection.transport is not None:
            self._connection.transport.close()
        # aiohttp calls this for an oversized frame, and would not tell the client why.
        if code == WSCloseCode.MESSAGE_TOO_BIG and not self.closed:
            message = b"event_too_large"
            with suppress(ConnectionError):
                await self.send_event(error_event(too_large(self.max_event_size)))
        return await super().close(code=code, message=message, drain=drain)

    async def close_gracefully(
        self, code: int, reason: str, last_event: events.ServerEvent | None = None
    ) -> None:
        """Send `last_event` and do the closing handshake, within a short timeout."""
        if not self.prepared:
            return
        with anyio.move_on_after(_CLOSE_TIMEOUT, shield=True), suppress(ConnectionError):
            if last_event is not None and not self.closed:
                await self.send_event(last_event)
            await self.close(code=code, message=_close_reason(reason))


def _close_reason(reason: str) -> bytes:
    """Cut a reason to the whole characters that fit in a close frame's 123 bytes."""
    return reason.encode()[:123].decode(errors="ignore").encode()
