"""The base class of a caller's connection. It waits for a worker, and releases the session."""

from collections.abc import Callable
from contextlib import suppress

import anyio
import structlog
from aiohttp import web

from broker import Loss
from broker.concurrency.background_tasks import BackgroundTasks
from broker.concurrency.wakeup import Wakeup
from gateway.metrics import OPENS
from gateway.session.handshake import Admission
from gateway.session.replies import first_event
from gateway.settings import GatewaySettings
from stayline import StaylineError

_log = structlog.get_logger()

_RELEASE_TIMEOUT = 3.0
_HANG_UP_POLL = 0.25


class CallerConnection:
    def __init__(
        self,
        admission: Admission,
        settings: GatewaySettings,
        on_start_or_end: Callable[[str], None],
    ) -> None:
        self.asked_to_resume = self._hung_up = False
        self._attachment = attachment = admission.attachment
        self._is_resumed = admission.resumed_from is not None
        self._settings = settings
        self._on_start_or_end = on_start_or_end
        self._scope = anyio.CancelScope()
        self._background = BackgroundTasks(self._on_failure)
        self._why_detached = "socket_closed"
        self._wakeup = Wakeup()
        """Subclasses wake this when the first events arrive, and when the lease is lost."""
        self._log = _log.bind(session=attachment.session_id, generation=attachment.fence.number)

    def ask_to_resume(self) -> None:
        self.asked_to_resume = True
        self._scope.cancel()

    def _on_failure(self, error: BaseException) -> None:
        self._log.error("socket failed", exc_info=error)
        self._scope.cancel()

    async def _wait_for_worker(self, request: web.Request) -> None:
        """Wait until a worker has accepted the session. Raises if the session ends first."""
        attachment = self._attachment
        while attachment.lease.session is None:
            if attachment.loss is not None:
                raise open_failed(attachment.loss, attachment.lease.model)
            if request.transport is None:
                raise ConnectionResetError
            with anyio.move_on_after(_HANG_UP_POLL):
                await self._wakeup.wait()

    def _note_start(self) -> None:
        lease = self._attachment.lease
        if not self._is_resumed:
            OPENS.labels("ok").inc()
            self._on_start_or_end(lease.id)
        event = "session resumed" if self._is_resumed else "session opened"
        self._log.info(event, model=lease.model)

    def _greeting(self, max_event_size: int) -> dict[str, object]:
        """Return the connection's first event. A worker must have accepted the session."""
        attachment, lease = self._attachment, self._attachment.lease
        event = first_event(
            lease.id,
            lease.caller_session or lease.session,
            attachment.resume_token,
            max_event_size,
            resumed_after=lease.client_seq if self._is_resumed else None,
        )
        return event | {"attachment_generation": attachment.fence.number}

    async def _release_session(self, *, has_started: bool) -> None:
        """End the session after a hang-up, and otherwise detach it so that it can be resumed."""
        attachment = self._attachment
        self._background.cancel()
        try:
            with anyio.move_on_after(_RELEASE_TIMEOUT, shield=True), suppress(StaylineError):
                if attachment.loss is not None:
                    return
                if self._hung_up:
                    await attachment.end("client_close")
                elif has_started or self._is_resumed:
                    await attachment.flush()
                    await attachment.store_playback()
                    why = "gateway_draining" if self.asked_to_resume else self._why_detached
                    await attachment.let_go(why)
                    self._log.info("socket detached", why=why)
                else:
                    # The caller has never learned of the session, so it cannot resume.
                    await attachment.end("abandoned")
        finally:
            attachment.abandon()
            self._on_start_or_end(attachment.session_id)


def open_failed(loss: Loss, model: str) -> StaylineError:
    if loss.reason == "resource_exhausted":
        message = f"Every worker of the model {model!r} was full, overloaded or unavailable"
        error = StaylineError(loss.reason, message, retryable=True)
    elif loss.reason == "unsupported_dialect":
        error = StaylineError(loss.reason, f"The model {model!r} has no transcription sessions")
    else:
        message = f"The session ended before it was ready: {loss.reason}"
        error = StaylineError("session_closed", message, retryable=loss.kind != "ended")
    OPENS.labels(error.code).inc()
    return error
