"""The sidecar's connection to a session. It passes events on as text, without changing them."""

import logging

import aiohttp
import msgspec
from aiohttp import WSCloseCode, WSMsgType

from stayline import events
from stayline._connection import Connection
from stayline._dialer import Dialer, Greeting
from stayline._errors import StaylineError
from stayline._sequencing import EventCursor

_log = logging.getLogger("stayline.sidecar")

# A gateway's other close codes mean that the session goes on.
_FINAL_CODES = (WSCloseCode.OK, WSCloseCode.POLICY_VIOLATION)


class Forwarded(events.ServerEvent, kw_only=True):
    text: str


class Closed(StaylineError):
    """A gateway has closed the socket for good."""

    def __init__(self, close_code: int, reason: str) -> None:
        super().__init__(reason, "The socket has closed")
        self.close_code = close_code


class _Envelope(msgspec.Struct):
    type: str
    server_event_seq: int | None = None
    client_event_seq: int = 0


_read_envelope = msgspec.json.Decoder(_Envelope).decode


class Upstream(Connection):
    def __init__(
        self, dialer: Dialer, greeting: Greeting, resume_timeout: float, *, is_backend: bool
    ) -> None:
        # The sidecar sends no heartbeats of its own, so that an idle call expires as usual.
        super().__init__(dialer, greeting, resume_timeout, keepalive=None)
        # A backend is not sent every event.
        self._cursor = EventCursor(allows_gaps=is_backend)
        self._heartbeats = 0
        self._hangs_up = False

    def send_heartbeat(self) -> None:
        self._heartbeats += 1
        self._sendable.set()

    def hang_up(self) -> None:
        """Close the socket cleanly after the last input, on as many gateways as that takes."""
        self._hangs_up = True
        self._sendable.set()

    async def _after_writing(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        while self._heartbeats:
            self._heartbeats -= 1
            await socket.send_str('{"type":"session.heartbeat"}')
        if self._hangs_up and not self._input.has_unsent:
            await socket.send_frame(WSCloseCode.OK.to_bytes(2), WSMsgType.CLOSE)
            await self.wait_ended()

    def _take(self, message: aiohttp.WSMessage) -> None:
        super()._take(message)
        # A gateway gives a reason for an end. A close without one may come from a proxy.
        is_final = message.type is WSMsgType.CLOSE and message.data in _FINAL_CODES
        if is_final and (message.extra or self._hangs_up):
            self.end_cause = Closed(message.data, message.extra or "")

    def _decode(self, text: str) -> events.ServerEvent:
        envelope = _read_envelope(text)
        if envelope.type == "session.input_ack":
            return events.InputAck(client_event_seq=envelope.client_event_seq)
        if envelope.type == "session.replaced" and self._earlier_token is not None:
            return events.decode_server_event(text)
        return Forwarded(text=text, server_event_seq=envelope.server_event_seq)

    async def _resume(self) -> aiohttp.ClientWebSocketResponse:
        socket = await super()._resume()
        _log.info("resumed %s on %s", self.session.id, self._dialer.gateway)
        return socket
