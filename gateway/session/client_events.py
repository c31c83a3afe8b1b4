"""Answers the client events that are for the gateway, and appends the rest to the commands log."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress

import anyio
import structlog

from broker import Attachment
from broker.concurrency.background_tasks import Spawn
from broker.schema.entries import AudioFrame
from broker.schema.lease import Activity
from gateway.metrics import EVENTS_RECEIVED
from gateway.session.backpressure import MAX_BACKLOG
from gateway.session.envelope import InputNumbers, Rejected, parse_envelope
from gateway.session.large_events import LARGE_EVENT, small_entries
from gateway.session.rate_limit import RateLimit
from gateway.session.replies import Replies, error_event
from gateway.settings import GatewaySettings
from stayline import StaylineError, events
from stayline.events import ga

_log = structlog.get_logger()

_MAX_BACKLOG_TO_ACK = MAX_BACKLOG // 2

_GATEWAY_EVENTS = frozenset({"session.event_ack", "session.heartbeat", "session.resume"})
_CLOSE_EVENTS = frozenset({"session.close", "close", "close_session"})
_ACTIVITIES: dict[str, Activity] = {
    "input_audio_buffer.append": "append",
    "playback.ack": "playback_ack",
    "audio.playback_ack": "playback_ack",
}


class ClientEvents(ABC):
    """A subclass reads the events from its transport, and passes each to `handle`."""

    def __init__(
        self,
        attachment: Attachment,
        replies: Replies,
        settings: GatewaySettings,
        max_event_size: int,
        spawn: Spawn,
    ) -> None:
        self.is_closing = False
        """Whether the client has sent `session.close`."""
        self._spawn = spawn
        self._dialect = attachment.lease.dialect
        self._withholding = self._has_warned = False
        self._heartbeats = 0
        self._max_event_size = max_event_size
        self._max_append_size = min(max_event_size, LARGE_EVENT)
        self._attachment = attachment
        self._replies = replies
        self._backpressure_timeout = settings.backpressure_timeout
        self._rate_limit = RateLimit(
            settings.max_event_rate,
            attachment.lease,
            lambda error: replies.reply(error_event(error)),
        )
        self._numbers = InputNumbers(attachment.lease.client_seq)
        self._stored = self._acknowledged = attachment.lease.client_seq
        self._old_token_valid = attachment.lease.generation > 1
        attachment.on_stored = self._on_stored

    @property
    def numbered(self) -> bool:
        return self._stored > 0

    @abstractmethod
    def _on_ack(self, number: int) -> None:
        """Note that the client has the events up to `number`."""

    def _try_append(self, data: bytes, decode: Callable[[bytes], AudioFrame]) -> bool:
        """Store a message as raw audio. Returns false unless it is a valid, small append."""
        if len(data) > self._max_append_size:
            return False
        try:
            event = decode(data)
        except (ValueError, RecursionError):
            return False
        EVENTS_RECEIVED.count += 1
        if (event.is_speech or event.video_frames) and not self._has_warned:
            self._has_warned = True
            fields = [name for name in ("is_speech", "video_frames") if getattr(event, name)]
            _log.warning("fields ignored", session=self._attachment.lease.id, fields=fields)
        try:
            if (number := event.client_event_seq) is None or self._numbers.admit(number):
                self._attachment.writer.append_audio(event)
            else:
                self._replies.acknowledge_input(self._acknowledged)
        except StaylineError as error:
            self._replies.reply(error_event(error, event.event_id))
        if self._old_token_valid:
            self._retire_old_token()
        return True

    async def handle(self, text: str) -> None:
        EVENTS_RECEIVED.count += 1
        try:
            envelope = parse_envelope(text, self._max_event_size)
            kind, number = envelope.type, envelope.client_event_seq
            if kind in _GATEWAY_EVENTS:
                self._answer(events.decode_client_event(text))
            elif number is not None and not self._numbers.admit(number):
                # The client sent a duplicate because it is waiting for an ack. Resend the last ack.
                self._replies.acknowledge_input(self._acknowledged)
            elif len(text) > LARGE_EVENT:
                await self._append_large(text, kind, number or 0)
            else:
                self._append(text, kind, number or 0)
        except Rejected as rejected:
            self._reject(rejected)
        except StaylineError as error:
            self._replies.reply(error_event(error, envelope.event_id))
        if self._old_token_valid:
            self._retire_old_token()

    def _retire_old_token(self) -> None:
        self._old_token_valid = False
        self._attachment.retire_old_token()

    def _append(self, entry: str | None, kind: str, client_seq: int) -> None:
        reason = _close_reason(entry, self._dialect) if kind in _CLOSE_EVENTS and entry else None
        self.is_closing |= reason is not None
        self._attachment.writer.append(entry, client_seq, _ACTIVITIES.get(kind, "signal"), reason)

    async def _append_large(self, text: str, kind: str, client_seq: int) -> None:
        last = None
        # Shielded, so that a closing socket does not leave half of an event in the log.
        with anyio.CancelScope(shield=True):
            try:
                layout = self._attachment.writer.layout_version
                async for entry in small_entries(text, self._dialect, layout):
                    if last is not None:
                        self._append(last, kind, 0)
                    last = entry
            finally:
                # The number is stored with the last entry, or alone if the event was rejected.
                self._append(last, kind, client_seq)

    def _on_stored(self, number: int) -> None:
        self._stored = number
        if self._attachment.backlog < _MAX_BACKLOG_TO_ACK:
            self._acknowledged = number
            self._replies.acknowledge_input(number)
        elif not self._withholding:
            self._withholding = True
            self._spawn(self._acknowledge_later)

    async def _acknowledge_later(self) -> None:
        """Send the input ack once the backlog has shrunk.

        Withholding acks slows the client while the gateway keeps reading. Not reading would also
        block the client's event acks, which the worker may be waiting for.
        """
        await self._attachment.wait_under(_MAX_BACKLOG_TO_ACK)
        self._withholding, self._acknowledged = False, self._stored
        self._replies.acknowledge_input(self._stored)

    def _reject(self, rejected: Rejected) -> None:
        number = rejected.envelope.client_event_seq
        with suppress(StaylineError):
            if number is not None and self._numbers.admit(number):
                self._attachment.append(None, client_seq=number)
        self._replies.reply(error_event(rejected.error, rejected.envelope.event_id))

    def _answer(self, event: events.ClientEvent) -> None:
        if isinstance(event, events.EventAck):
            self._on_ack(event.server_event_seq)
        elif isinstance(event, events.SessionHeartbeat):
            self._heartbeats += 1
            if self._heartbeats == 1:
                self._spawn(self._answer_heartbeats)
        else:
            raise StaylineError(
                "unsupported_session_resume", "session.resume must be a socket's first message"
            )

    async def _answer_heartbeats(self) -> None:
        """Answer heartbeats in the background, so that reading never waits for Redis."""
        while pending := self._heartbeats:
            with suppress(StaylineError):
                await self._attachment.touch("heartbeat")
            for _ in range(pending):
                await self._replies.wait_for_room()
                self._replies.reply(events.HeartbeatAck(session_id=self._attachment.session_id))
            self._heartbeats -= pending


def _close_reason(text: str, dialect: str) -> str | None:
    """Return a close event's reason, or `None` if the event is invalid and so closes nothing."""
    with suppress(StaylineError):
        event = ga.parse_command(text) if dialect == "ga" else events.decode_client_event(text)
        if isinstance(event, events.SessionClose):
            return event.final_reason
    return None
