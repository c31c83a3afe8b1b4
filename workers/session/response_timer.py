"""Times each turn for the session's timeline, its trace and the metrics, on Redis's clock."""

import time
from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from broker import Lease
from broker.admin.timeline import Timing
from broker.monitoring import tracing
from stayline import events
from workers.metrics import RESPONSES
from workers.session.spans import Spans
from workers.state.session_state import State

_TURNS_KEPT = 50
# A response is timed from the end of the user's turn. If that was longer ago than this, the
# response is timed from its own start.
_MAX_ANSWER_DELAY_MS = 5000


class ResponseTimer:
    def __init__(self, state: State, lease: Lease) -> None:
        self._state = state
        self._offset = (lease.claimed_at or 0) - time.monotonic() * 1000
        self._spans = Spans(lease.traceparent) if lease.traceparent and tracing.is_on() else None
        self._turn: Timing | None = None
        """The times of the caller's last turn. `response` is empty until one answers the turn."""
        self._item_id = ""
        self._silence_ms: int | None = None

    def emit(self, duplex_events: Iterable[events.ServerEvent]) -> None:
        for event in duplex_events:
            if type(event) is not events.TextDelta:
                self._note(event, self._now())

    def note_first_token(self, response: str) -> None:
        self._mark(response, "first_token_ms", self._now())

    def _now(self) -> int:
        return round(self._offset + time.monotonic() * 1000)

    def _note(self, event: events.ServerEvent, now: int) -> None:
        match event:
            case events.SpeechStopped():
                self._silence_ms = self._state.turn.run_ms
            case events.InputCommitted():
                speech_end = -self._silence_ms if self._silence_ms else None
                self._turn = Timing(response="", at=now, speech_end_ms=speech_end)
                self._item_id, self._silence_ms = event.item_id, None
            case events.InputTranscribed() if self._turn and event.item_id == self._item_id:
                self._turn = replace(self._turn, transcript_ms=now - self._turn.at)
                self._mark(self._turn.response, "transcript_ms", now)
            case events.ResponseCreated():
                self._begin(event.response_id, now)
            case events.OutputItemAdded():
                self._mark(event.response_id, "first_token_ms", now)
                self._mark(event.response_id, "first_output_ms", now)
            case events.PartAdded() if event.part.type == "audio":
                self._mark(event.response_id, "first_audio_ms", now)
            case events.ResponseDone():
                RESPONSES.labels(event.response.status).inc()
                timing = self._mark(event.response_id, "done_ms", now, status=event.response.status)
                if self._spans and timing:
                    self._spans.add_response(timing, event.response, self._offset_to_wall())
        if self._spans:
            self._spans.note(event)

    def _offset_to_wall(self) -> float:
        """Return the ms by which this host's clock, which other spans use, is ahead of Redis's."""
        return time.time() * 1000 - self._now()

    def _begin(self, response: str, now: int) -> None:
        turn = self._turn
        if turn and not turn.response and now - turn.at < _MAX_ANSWER_DELAY_MS:
            timing = self._turn = replace(turn, response=response)
        else:
            timing = Timing(response=response, at=now)
        self._state.timings = (*self._state.timings, timing)[-_TURNS_KEPT:]

    def _mark(self, response: str, name: str, now: int, **more: Any) -> Timing | None:
        timings = self._state.timings
        # Responses outside the conversation run in parallel, so this one may not be the last.
        for index in reversed(range(len(timings))):
            if (timing := timings[index]).response == response:
                if getattr(timing, name) is None:
                    timing = replace(timing, **{name: now - timing.at}, **more)
                    self._state.timings = (*timings[:index], timing, *timings[index + 1 :])
                return timing
        return None
