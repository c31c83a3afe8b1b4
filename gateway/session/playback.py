"""Tracks which of a session's audio a caller has heard, if the gateway does the playing.

The position is stored in the lease, and an event is acknowledged only after its audio has been
played. The next gateway therefore finds the unplayed audio in the events log.
"""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import msgspec
import structlog
from msgspec import Struct

from broker import Attachment, Loss
from broker.schema.entries import Decoded
from broker.schema.lease import Played
from stayline import AudioFormat, events

_log = structlog.get_logger()

_TRUNCATION_ID = "gateway_truncation"
_CLEARED = "output_audio_buffer.cleared"
_MAX_SECONDS_AFTER_END = 10


class _Fields(Struct):
    """The fields of any event, or of an object inside it, that playback depends on."""

    type: str | None = None
    id: str | None = None
    status: str | None = None
    event_id: str | None = None
    interrupt_response: bool | None = None
    response: "_Fields | None" = None
    error: "_Fields | None" = None
    session: "_Fields | None" = None
    audio: "_Fields | None" = None
    input: "_Fields | None" = None
    turn_detection: "_Fields | None" = None


_read_fields = msgspec.json.Decoder(_Fields).decode


class _Segment(NamedTuple):
    """An audio delta. `start` and `end` are positions, as `Playback` counts them."""

    number: int
    response_id: str
    item_id: str
    end_ms: int
    start: int
    end: int


class Playback:
    """A position is a count of the bytes of audio since this connection began."""

    def __init__(
        self, attachment: Attachment, format: AudioFormat, on_clear: Callable[[str], None]
    ) -> None:
        self.sent = self.played = 0
        self.running: str | None = None
        """The id of the response that may still add audio."""
        self.closing_event: str | None = None
        """The session's last event, which must not reach the caller before the last audio."""
        self._attachment = attachment
        self._format = format
        self._on_clear = on_clear
        """Gets the id of the response whose audio was dropped."""
        lease = attachment.lease
        self._resumed_at = Played(lease.played_event, lease.played_bytes)
        self._replay_through = lease.events_head
        self._last = lease.events_acked
        self._unsent = bytearray()
        self._segments: deque[_Segment] = deque()
        self._speech_interrupts: bool | None = None
        self._has_warned = False

    @property
    def unsent(self) -> int:
        """The bytes that are ready. A replay counts only at its end, as it may hold a clear."""
        return len(self._unsent) if self._last >= self._replay_through else 0

    @property
    def is_idle(self) -> bool:
        return not self._segments

    @property
    def next_response(self) -> str | None:
        """The id of the response that the first unplayed audio belongs to."""
        return self._segments[0].response_id if self._segments else None

    def add(self, number: int, event: Decoded) -> str | None:
        """Take the log's next event. Returns it, if the caller should get it now."""
        self._last = number
        if isinstance(event, str):
            fields = _read_fields(event)
            if fields.type != "response.output_audio.delta":
                self._follow(number, fields)
                if fields.type in ("session.closed", "session.expired"):
                    self.closing_event = event
                    return None
                is_own = fields.error is not None and fields.error.event_id == _TRUNCATION_ID
                return None if is_own or fields.type == _CLEARED else event
            event = msgspec.json.decode(event, type=events.AudioDelta)
        assert isinstance(event, events.AudioDelta)
        self._add_audio(number, event)
        return None

    def _add_audio(self, number: int, delta: events.AudioDelta) -> None:
        if number < self._resumed_at.event:
            return
        if (delta.format, delta.sample_rate_hz) != msgspec.structs.astuple(self._format):
            # Only a session that began over WebSocket can have another format.
            if not self._has_warned:
                self._has_warned = True
                _log.warning("audio dropped", session=self._attachment.session_id, cause="format")
            return
        skipped = self._resumed_at.offset if number == self._resumed_at.event else 0
        start = self.sent + len(self._unsent) - skipped
        self._unsent += delta.delta[skipped:]
        self.running, end = delta.response_id, start + len(delta.delta)
        end_ms = delta.metadata.audio_duration_ms
        self._segments.append(
            _Segment(number, delta.response_id, delta.item_id, end_ms, start, end)
        )

    def _follow(self, number: int, event: _Fields) -> None:
        stops = event.type == _CLEARED
        if event.type == "session.updated":
            self._speech_interrupts = _speech_interrupts(event.session)
        elif event.type == "input_audio_buffer.speech_started":
            if self._speech_interrupts is None:
                stored = _read_fields(self._attachment.lease.session or "{}")
                self._speech_interrupts = _speech_interrupts(stored)
            stops = self._speech_interrupts
        elif event.type == "response.done" and (response := event.response):
            if response.id == self.running:
                self.running = None
            is_queued = any(segment.response_id == response.id for segment in self._segments)
            stops = response.status == "cancelled" and is_queued
        if stops and self._segments:
            self._clear()

    def _clear(self) -> None:
        """Drop the unplayed audio, and cut its items in the history to what was heard."""
        first_of_item = {segment.item_id: segment for segment in reversed(self._segments)}
        for item_id, segment in first_of_item.items():
            unplayed_ms = self._format.seconds(segment.end - max(self.played, segment.start)) * 1000
            truncation = events.ItemTruncate(
                event_id=_TRUNCATION_ID,
                item_id=item_id,
                audio_end_ms=max(round(segment.end_ms - unplayed_ms), 0),
            )
            self._attachment.append(msgspec.json.encode(truncation).decode())
        response_id = self._segments[0].response_id
        self.sent = self.played = self._segments[-1].end
        self._unsent.clear()
        self._segments.clear()
        self._on_clear(response_id)

    def take(self, size: int) -> bytes:
        """Return the next audio to send, which is at most `size` bytes."""
        audio = bytes(self._unsent[:size])
        del self._unsent[:size]
        self.sent += len(audio)
        return audio

    def mark_played(self, position: int) -> None:
        self.played = max(self.played, min(position, self.sent))
        while self._segments and self._segments[0].end <= self.played:
            self._segments.popleft()

    def store(self, needed_from: int | None = None) -> None:
        """Save the position. The events from the number `needed_from` on stay in the log."""
        played = Played(self._last + 1, 0)
        if self._segments:
            played = Played(self._segments[0].number, self.played - self._segments[0].start)
        self._attachment.acknowledge_playback(max(played, self._resumed_at))
        self._attachment.acknowledge(min(played.event, needed_from or played.event) - 1)


def seconds_to_play_out(loss: Loss) -> float:
    """Return how long unplayed audio, such as a goodbye, may go on after the lease is lost."""
    is_cut = loss.kind != "ended" or loss.reason in ("backend_hangup", "operator_close")
    return 0 if is_cut else _MAX_SECONDS_AFTER_END


def _speech_interrupts(session: _Fields | None) -> bool:
    input = session and session.audio and session.audio.input
    detection = input and input.turn_detection
    return not (detection and detection.interrupt_response is False)
