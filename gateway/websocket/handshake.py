"""Opens or resumes a socket's session, from the HTTP request or from the first message."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import msgspec
from aiohttp import WSCloseCode, WSMsgType
from msgspec.structs import replace

from broker import Attachment, Broker, Quota
from broker.monitoring import tracing
from gateway.auth.access import Access, Caller
from gateway.metrics import OPENS, RESUMES
from gateway.settings import GatewaySettings
from gateway.websocket.envelope import Envelope, Rejected, binary_frame_error, parse_envelope
from gateway.websocket.socket import Socket, error_event
from stayline import StaylineError, events
from stayline.events.ga import SessionOpen

_DEFAULT_OPENING = SessionOpen(session=events.SessionConfig())
_MAX_BAD_FIRST_MESSAGES = 16


class Admission(NamedTuple):
    attachment: Attachment
    resumed_from: int | None
    first_event: str | None = None
    """The event that opened the session. It must still be handled like any other event."""


class Refused(Exception):
    """An upgraded socket cannot get a session. `event` tells the client why."""

    def __init__(self, code: str, event: events.ServerEvent) -> None:
        self.code = code
        self.event = event


class Handshake:
    def __init__(
        self,
        broker: Broker,
        access: Access,
        settings: GatewaySettings,
        caller: Caller,
        traceparent: str | None,
    ) -> None:
        self._traceparent = traceparent
        self._broker = broker
        self._access = access
        self._settings = settings
        self._caller = caller

    async def open(
        self,
        requested: str | None,
        dialect: str,
        *,
        configured: bool = False,
        transcribes_only: bool = False,
    ) -> Admission:
        """Create a session. It is ready once a worker has answered its first command.

        The gateway sends that command, unless the client does (`configured`) and has no secret.
        """
        caller = self._caller
        opening = caller.grant.opening if caller.grant else _DEFAULT_OPENING
        try:
            if transcribes_only and opening.restricted and not opening.session.transcribes_only:
                raise StaylineError("forbidden", "This client secret is not for transcription")
            attachment = await self._open(await self._access.model_for(caller, requested), dialect)
        except StaylineError as error:
            OPENS.labels(error.code).inc()
            raise
        if caller.grant is not None or not configured:
            if transcribes_only:
                opening = replace(opening, session=replace(opening.session, transcribes_only=True))
            attachment.append(msgspec.json.encode(opening).decode())
        return Admission(attachment, None)

    async def _open(self, model: str, dialect: str) -> Attachment:
        caller, settings = self._caller, self._settings
        with tracing.first_span("open", self._traceparent) as (traceparent, attributes):
            attributes |= {"stayline.model": model, "stayline.tenant": caller.tenant}
            attachment = await self._broker.open(
                model,
                timeouts=settings.timeouts,
                queue_limit=settings.queue_limit,
                tenant=caller.tenant,
                quota=Quota(caller.rights.max_sessions, caller.rights.opens_per_minute),
                dialect=dialect,
                displaceable=True,
                webhooks=settings.webhook is not None,
                traceparent=traceparent,
            )
            attributes["session.id"] = attachment.session_id
        return attachment

    async def resume(self, request: events.SessionResume) -> Admission:
        cursor = request.last_received_server_event_seq
        try:
            await self._check_model(request.session_id)
            attachment = await self._broker.resume(
                request.session_id,
                request.resume_token,
                cursor,
                tenant=self._caller.tenant,
                generation=request.attachment_generation,
            )
        except StaylineError as error:
            if error.code == "unknown_session":
                error = StaylineError("session_resume_expired", error.message)
            RESUMES.labels(error.code).inc()
            raise error from None
        RESUMES.labels("ok").inc()
        return Admission(attachment, cursor)

    async def _check_model(self, session_id: str) -> None:
        caller = self._caller
        if caller.grant is not None or caller.rights.models is not None:
            lease = await self._broker.store.lease(session_id)
            if lease.tenant == caller.tenant and not caller.may_use(lease.model):
                raise StaylineError("model_not_allowed", "This key may not use the session's model")

    async def from_first_message(self, socket: Socket, model: str | None) -> Admission | None:
        """Open or resume a duplex session. Returns `None` if the client leaves first."""
        timeout, event_id = self._settings.handshake_timeout, None
        try:
            if (first := await _first_event_within(timeout, socket)) is None:
                return None
            text, envelope = first
            event_id = envelope.event_id
            if envelope.type == "session.resume":
                return await self._resume_by_message(text)
            is_first = envelope.client_event_seq in (None, 1)
            configured = is_first and envelope.type == "session.update"
            model = model or _requested_model(text)
            admission = await self.open(model, "duplex", configured=configured)
        except StaylineError as error:
            raise Refused(error.code, error_event(error, event_id)) from None
        return admission._replace(first_event=text)

    async def _resume_by_message(self, text: str) -> Admission:
        try:
            request = events.decode_client_event(text)
            assert isinstance(request, events.SessionResume)
        except StaylineError as error:
            raise _malformed_resume(error.message) from None
        try:
            return await self.resume(request)
        except StaylineError as error:
            if error.code != "journal_gap":
                raise
            event = events.ResyncRequired(session_id=request.session_id, reason=error.code)
            raise Refused(error.code, event) from None


def resume_from_query(query: Mapping[str, str]) -> events.SessionResume | None:
    if "resume_token" not in query and "last_received_server_event_seq" not in query:
        return None
    try:
        return msgspec.convert(
            {**query, "type": "session.resume"}, events.SessionResume, strict=False
        )
    except (msgspec.ValidationError, UnicodeError) as error:
        raise _malformed_resume(str(error)) from None


def _malformed_resume(cause: str) -> StaylineError:
    RESUMES.labels("invalid_session_resume").inc()
    return StaylineError("invalid_session_resume", cause)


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
