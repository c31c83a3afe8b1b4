"""Adds a session's responses and tool calls to its trace."""

import time

from broker.admin.timeline import Timing
from broker.monitoring import tracing
from stayline import events

_MAX_OPEN_CALLS = 64


class Spans:
    def __init__(self, traceparent: str) -> None:
        self._parent = traceparent
        self._calls: dict[str | None, tuple[str | None, float]] = {}
        """The name and the start of each tool call that has no output yet."""
        self._heard = ""

    def note(self, event: events.ServerEvent) -> None:
        if isinstance(event, events.InputTranscribed):
            self._heard = event.transcript
        elif isinstance(event, events.ItemDone):
            item = event.item
            if item.role == "user":
                self._heard = _words(item)
            elif item.type == "function_call" and len(self._calls) < _MAX_OPEN_CALLS:
                self._calls[item.call_id] = (item.name, time.time())
            elif item.type == "function_call_output" and item.call_id in self._calls:
                name, began = self._calls.pop(item.call_id)
                fields = {"gen_ai.tool.name": name, "gen_ai.tool.call.id": item.call_id}
                tracing.add_span(self._parent, "tool", began, time.time(), fields)

    def add_response(self, timing: Timing, info: events.ResponseInfo, offset_ms: float) -> None:
        def moment(ms: int | None) -> float:
            return (timing.at + offset_ms + (ms or 0)) / 1000

        error = info.status_details and info.status_details.error
        fields: dict[str, str | int | None] = {
            "gen_ai.response.id": info.id,
            "gen_ai.usage.input_tokens": info.usage.input_tokens if info.usage else None,
            "gen_ai.usage.output_tokens": info.usage.output_tokens if info.usage else None,
            "stayline.status": info.status,
            "error.type": error.code if error else None,
        }
        if tracing.includes_words:
            fields["stayline.input"] = self._heard or None
            fields["stayline.output"] = "".join(map(_words, info.output)) or None
        self._heard, start = "", timing.speech_end_ms
        parent = tracing.add_span(
            self._parent, "response", moment(start), moment(timing.done_ms), fields
        )
        stages = {
            "end of turn": None if start is None else 0,
            "transcript": timing.transcript_ms,
            "first token": timing.first_token_ms,
            "first audio": timing.first_audio_ms,
        }
        for name, end in stages.items():
            if end is not None:
                tracing.add_span(parent, name, moment(min(start or 0, end)), moment(end), {})
                start = end


def _words(item: events.ItemInfo) -> str:
    return "".join(part.text or part.transcript or "" for part in item.content or ())
