"""A socket's first message, which opens a session or resumes one."""

from contextlib import suppress
from typing import NamedTuple

import anyio
from aiohttp import WSMsgType

from broker import Attachment, Broker
from gateway.envelope import Envelope, Rejected, peek
from gateway.metrics import OPENS, RESUMES
from gateway.settings import GatewaySettings
from gateway.socket import Socket, binary_frame, error_event
from stayline import StaylineError, events

_DEFAULT_SETTINGS = '{"type":"session.update","session":{}}'


class Admission(NamedTuple):
    attachment: Attachment
    resumed_from: int | None
    first_event: str | None = None
    """The event that opened the session, which is then handled like any other."""


class Refused(Exception):
    """The socket gets no session, and is told so with this event."""

    def __init__(self, code: str, event: events.ServerEvent) -> None:
        self.code = code
        self.event = event


async def admit(
    socket: Socket, broker: Broker, settings: GatewaySettings, model: str | None
) -> Admission | None:
    """Returns `None` if the client leaves first."""
    with anyio.move_on_after(settings.handshake_timeout) as waiting:
        first = await _first_event(socket)
    if waiting.cancelled_caught:
        message = f"No event came within {settings.handshake_timeout:g} s of connecting"
        raise _refusal(StaylineError("config_timeout", message))
    if first is None:
        return None
    text, envelope = first
    if envelope.type == "session.resume":
        return await _resume(broker, text)
    try:
        attachment = await _open(broker, settings, model or _model_in(text))
    except StaylineError as error:
        OPENS.labels(error.code).inc()
        raise _refusal(error) from None
    # The worker's answer to an update is what opens the session, so one has to reach it.
    if envelope.type != "session.update" or envelope.client_event_seq not in (None, 1):
        attachment.append(_DEFAULT_SETTINGS)
    return Admission(attachment, None, text)


async def _first_event(socket: Socket) -> tuple[str, Envelope] | None:
    async for message in socket:
        if message.type is WSMsgType.PING:
            await socket.pong(message.data)
        elif message.type is WSMsgType.BINARY:
            await socket.send_event(error_event(binary_frame()))
        elif message.type is WSMsgType.TEXT:
            try:
                return message.data, peek(message.data)
            except Rejected as rejected:
                # Only a session can use up its number.
                if (number := rejected.envelope.client_event_seq) is not None:
                    return message.data, Envelope("", number)
                await socket.send_event(error_event(rejected.error, rejected.envelope.event_id))
    return None


def _model_in(text: str) -> str | None:
    with suppress(StaylineError):
        if isinstance(event := events.decode_client_event(text), events.SessionUpdate):
            return event.session.model
    return None


async def _open(broker: Broker, settings: GatewaySettings, asked: str | None) -> Attachment:
    for model in filter(None, (asked, settings.default_model)):
        try:
            return await broker.open(
                model, timeouts=settings.timeouts, queue_limit=settings.queue_limit
            )
        except StaylineError as error:
            if error.code != "model_not_found":
                raise
    wanted = asked or settings.default_model
    problem = f"No worker has served the model {wanted!r}" if wanted else "No model was named"
    served = ", ".join(await broker.store.models()) or "none yet"
    raise StaylineError("model_not_found", f"{problem}. Models: {served}")


async def _resume(broker: Broker, text: str) -> Admission:
    try:
        request = events.decode_client_event(text)
        assert isinstance(request, events.SessionResume)
    except StaylineError as error:
        RESUMES.labels("invalid_session_resume").inc()
        raise _refusal(StaylineError("invalid_session_resume", error.message)) from None
    cursor = request.last_received_server_event_seq
    try:
        attachment = await broker.resume(
            request.session_id,
            request.resume_token,
            cursor,
            generation=request.attachment_generation,
        )
    except StaylineError as error:
        RESUMES.labels(error.code).inc()
        if error.code == "journal_gap":
            event = events.ResyncRequired(session_id=request.session_id, reason=error.code)
            raise Refused(error.code, event) from None
        if error.code == "unknown_session":
            error = StaylineError("session_resume_expired", error.message)
        raise _refusal(error, request.event_id) from None
    RESUMES.labels("ok").inc()
    return Admission(attachment, cursor)


def _refusal(error: StaylineError, event_id: str | None = None) -> Refused:
    return Refused(error.code, error_event(error, event_id))
