"""Opens or resumes a caller's session."""

from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import NamedTuple

import msgspec

from broker import Attachment, Broker, Quota
from broker.monitoring import tracing
from gateway.auth.access import Access, Caller
from gateway.auth.opening import opening_of, with_settings
from gateway.metrics import OPENS, RESUMES
from gateway.settings import GatewaySettings
from stayline import StaylineError, events
from stayline.events.ga import SessionOpen


class Admission(NamedTuple):
    attachment: Attachment
    resumed_from: int | None
    first_event: str | None = None
    """The event that opened the session. It must still be handled like any other event."""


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
        opening: SessionOpen | None = None,
    ) -> Admission:
        """Create a session. It is ready once a worker has answered its first command.

        The gateway sends that command, unless the client does (`configured`) and has no secret.
        `opening` replaces the command that the caller's secret holds.
        """
        caller = self._caller
        opening = opening or opening_of(caller)
        try:
            if transcribes_only and opening.restricted and not opening.session.transcribes_only:
                raise StaylineError("forbidden", "This client secret is not for transcription")
            attachment = await self._open(await self._access.model_for(caller, requested), dialect)
        except StaylineError as error:
            OPENS.labels(error.code).inc()
            raise
        if caller.grant is not None or not configured:
            if transcribes_only:
                opening = with_settings(opening, transcribes_only=True)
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
                allows_pool=model in (caller.rights.models or ()),
            )
            attributes["session.id"] = attachment.session_id
        return attachment

    async def resume(self, request: events.SessionResume, *, plays: bool = False) -> Admission:
        """Resume a session. With `plays`, the gateway also gets the events that are unplayed."""
        cursor = request.last_received_server_event_seq
        resume = partial(
            self._broker.resume,
            request.session_id,
            request.resume_token,
            cursor,
            tenant=self._caller.tenant,
            generation=request.attachment_generation,
            from_acked=plays,
        )
        return Admission(await self._attach(request.session_id, resume), cursor)

    async def resume_without_token(self, session_id: str) -> Admission:
        """Resume a session for a caller that has no token, but is known to have opened it."""
        resume = partial(self._broker.resume_without_token, session_id, self._caller.tenant)
        return Admission(await self._attach(session_id, resume), 0)

    async def _attach(
        self, session_id: str, resume: Callable[[], Awaitable[Attachment]]
    ) -> Attachment:
        try:
            await self._check_model(session_id)
            attachment = await resume()
        except StaylineError as error:
            if error.code == "unknown_session":
                error = StaylineError("session_resume_expired", error.message)
            RESUMES.labels(error.code).inc()
            raise error from None
        RESUMES.labels("ok").inc()
        return attachment

    async def _check_model(self, session_id: str) -> None:
        caller = self._caller
        if caller.grant is not None or caller.rights.models is not None:
            lease = await self._broker.store.lease(session_id)
            if lease.tenant == caller.tenant and not caller.may_use(lease.model):
                raise StaylineError("model_not_allowed", "This key may not use the session's model")


def resume_from_query(query: Mapping[str, str]) -> events.SessionResume | None:
    if "resume_token" not in query and "last_received_server_event_seq" not in query:
        return None
    try:
        return msgspec.convert(
            {**query, "type": "session.resume"}, events.SessionResume, strict=False
        )
    except (msgspec.ValidationError, UnicodeError) as error:
        raise malformed_resume(str(error)) from None


def malformed_resume(cause: str) -> StaylineError:
    RESUMES.labels("invalid_session_resume").inc()
    return StaylineError("invalid_session_resume", cause)
