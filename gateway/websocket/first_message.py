"""Opens or resumes a duplex session, as the socket's first message asks."""

import asyncio
from contextlib import suppress

from aiohttp import WSCloseCode, WSMsgType

from gateway.session.envelope import Envelope, Rejected, binary_frame_error, parse_envelope
from gateway.session.handshake import Admission, Handshake, malformed_resume
from gateway.session.replies import error_event
from gateway.websocket.socket import Socket
from stayline import StaylineError, events

_MAX_BAD_FIRST_MESSAGES = 16


class Refused(Exception):
    """An upgraded socket cannot get a session. `event` tells the client why."""

    def __init__(self, code: str, event: events.ServerEvent) -> None:
        self.code = code
        self.event = event


async def from_first_message(
    handshake: Handshake, socket: Socket, model: str | None, timeout: float
) -> Admission | None:
    """Open or resume a duplex session. Returns `None` if the client leaves first."""
    event_id = None
    try:
        if (first := await _first_event_within(timeout, socket)) is None:
            return None
        text, envelope = first
        event_id = envelope.event_id
        if envelope.type == "session.resume":
            return await _resume_by_message(handshake, text)
        is_first = envelope.client_event_seq in (None, 1)
        configured = is_first and envelope.type == "session.update"
        model = model or _requested_model(text)
        admission = await handshake.open(model, "duplex", configured=configured)
    except StaylineError as error:
        raise Refused(error.code, error_event(error, event_id)) from None
    return admission._replace(first_event=text)


async def _resume_by_message(handshake: Handshake, text: str) -> Admission:
    try:
        request = events.decode_client_event(text)
        assert isinstance(request, events.SessionResume)
    except StaylineError as error:
        raise malformed_resume(error.message) from None
    try:
        return await handshake.resume(request)
    except StaylineError as error:
        if error.code != "journal_gap":
            raise
        event = events.ResyncRequired(session_id=request.session_id, reason=error.code)
        raise Refused(error.code, event) from None


async def _first_event_within(seconds: float, socket: Socket) -> tuple[str, Envelope] | None:
    try:
        async with asyncio.timeout(seconds):
            return await _first_event(socket)
    except TimeoutError:
        message = f"No event was received within {seconds:g} s of connecting"
        raise StaylineError("config_timeout", message) from None


async def _first_event(socket: Socket) -> tuple[str, Envelope] | None:
    bad_messages = 0
    async for message in socket:
        if message.type is WSMsgType.PING:
            await socket.pong(message.data)
        elif message.type is WSMsgType.BINARY:
            await socket.send_event(error_event(binary_frame_error()))
        elif message.type is WSMsgType.TEXT:
            try:
                text = message.data.decode()
                return text, parse_envelope(text, socket.max_event_size)
            except UnicodeDecodeError:
                await socket.close(code=WSCloseCode.INVALID_TEXT)
            except Rejected as rejected:
                # Open the session anyway, because only a session can use up the event's number.
                if (number := rejected.envelope.client_event_seq) is not None:
                    return text, Envelope("", number)
                await socket.send_event(error_event(rejected.error, rejected.envelope.event_id))
        if (bad_messages := bad_messages + 1) > _MAX_BAD_FIRST_MESSAGES:
            raise StaylineError("bad_event", "Too many messages before the first valid event")
    return None


def _requested_model(text: str) -> str | None:
    with suppress(StaylineError):
        if isinstance(event := events.decode_client_event(text), events.SessionUpdate):
            return event.session.model
    return None
