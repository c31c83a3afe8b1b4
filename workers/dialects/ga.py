"""OpenAI's GA dialect. Its clients validate events, and some fail on an unknown value."""

from collections.abc import Iterable, Iterator

from msgspec.structs import asdict

from stayline import AudioFormat, Settings, StaylineError, TurnDetection, events
from stayline.events.ga import FORMATS, SESSION_OBJECTS
from workers.dialects.commands import Command
from workers.dialects.dialect import Dialect

_DUPLEX_ONLY = (
    events.ResponseSpeak,
    events.ResponseListen,
    events.PlaybackAcknowledged,
    events.TurnEvent,
)
_REASONS = {
    "turn_detected": "turn_detected",
    "client_cancelled": "client_cancelled",
    "output_audio_buffer_clear": "client_cancelled",
    "max_output_tokens": "max_output_tokens",
    "content_filter": "content_filter",
}
_CODES = {
    "response_not_active": "response_cancel_not_active",
    "response_already_active": "conversation_already_has_active_response",
    "input_audio_buffer_empty": "input_audio_buffer_commit_empty",
    "item_exists": "item_create_duplicate_item_id",
}
_NOT_FOUND_CODES: dict[type, str] = {
    events.ItemCreate: "item_create_invalid_previous_item_id",
    events.ItemRetrieve: "item_retrieve_invalid_item_id",
    events.ItemDelete: "item_delete_invalid_item_id",
    events.ItemTruncate: "item_truncate_invalid_item_id",
}


class _SessionUpdated(events.ServerEvent, tag="session.updated", kw_only=True):
    session: object


class _ConversationCreated(events.ServerEvent, tag="conversation.created", kw_only=True):
    conversation: dict[str, str]


class Ga(Dialect):
    supersedes = False
    # In base64, a delta stays under the 1 MiB that the `websockets` library accepts by default.
    max_delta_bytes = 2**19

    def initial_settings(self) -> Settings:
        return Settings(
            modalities=self.capabilities.output_modalities,
            input_format=FORMATS["audio/pcm"],
            output_format=FORMATS["audio/pcm"],
            turn_detection=TurnDetection(),
        )

    def session(self, settings: Settings) -> object:
        kind = "transcription" if settings.transcribes_only else "realtime"
        session = {"type": kind, "object": SESSION_OBJECTS[kind], "id": self.session_id}
        input = {
            **_format(settings.input_format),
            "transcription": settings.transcription,
            "turn_detection": events.TurnDetectionConfig.of(settings.turn_detection),
        }
        if settings.transcribes_only:
            return session | {"audio": {"input": input}}
        output = {**_format(settings.output_format), "speed": settings.speed}
        return session | {
            "model": self.model,
            "output_modalities": ["audio" if "audio" in settings.modalities else "text"],
            "instructions": settings.instructions,
            "tools": [{"type": "function", **asdict(tool)} for tool in settings.tools],
            "tool_choice": settings.tool_choice,
            "max_output_tokens": settings.max_output_tokens or "inf",
            "metadata": settings.metadata,
            "audio": {
                "input": input,
                "output": output | ({"voice": settings.voice} if settings.voice else {}),
            },
        }

    def updated(self, settings: Settings) -> events.ServerEvent:
        return _SessionUpdated(session=self.session(settings))

    def opened(self, settings: Settings) -> events.ServerEvent:
        # Clients would mistake a `session.updated` for the reply to their own first update.
        conversation = {"id": f"conv_{self.session_id}", "object": "realtime.conversation"}
        return _ConversationCreated(conversation=conversation)

    def wants_transcripts(self, settings: Settings) -> bool:
        return settings.transcription is not None or settings.transcribes_only

    def response_failed(self, error: StaylineError) -> None:
        """Send no `error` event, because Pipecat would end the whole call."""

    def error_event(self, error: StaylineError, command: Command | None) -> events.Error:
        code, message = _CODES.get(error.code, error.code), error.message
        if code == "item_not_found" and command is not None:
            code = _NOT_FOUND_CODES.get(type(command.event), code)
        elif code == "response_cancel_not_active":
            # LiveKit recognises this error by its text.
            message = f"Cancellation failed: {message}"
        return super().error_event(StaylineError(code, message, retryable=error.retryable), command)

    def rendered(self, duplex_events: Iterable[events.ServerEvent]) -> Iterator[events.ServerEvent]:
        for event in duplex_events:
            if isinstance(event, events.ResponseDone) and (why := event.response.status_details):
                why.reason = _REASONS.get(why.reason or "")
            elif isinstance(event, events.OutputCleared):
                event.response_id = event.response_id or ""
            if not isinstance(event, _DUPLEX_ONLY):
                yield event


def _format(format: AudioFormat) -> dict[str, object]:
    """Return the `format` field. A backend gets none for a duplex format that GA cannot name."""
    for name, known in FORMATS.items():
        if known == format:
            rate = {"rate": format.sample_rate} if name == "audio/pcm" else {}
            return {"format": {"type": name, **rate}}
    return {}
