"""Limits what an untrusted caller and a backend may send.

Stock clients send their own settings as they connect, and some end the call at any error. So the
settings of an untrusted caller are ignored with a warning in the log, and not refused.
"""

from collections.abc import Mapping

from msgspec import Raw, Struct
from msgspec.structs import asdict, replace

from stayline import StaylineError, events
from workers.dialects.dialect import Dialect
from workers.dialogue.optional_settings import warn_once
from workers.state.session_state import State

_FORMAT_FIELDS = ("input_audio_format", "output_audio_format", "sample_rate_hz", "audio")
_NOT_SETTINGS = ("model", "transcribes_only")
_CALLERS_OWN = (events.InputAppend, events.KeyPress, events.PlaybackAck, events.SessionClose)


def forbidden(allowed: str) -> StaylineError:
    return StaylineError("forbidden", f"This client secret lets its holder {allowed}")


def check_from_backend(event: events.ClientEvent) -> None:
    if isinstance(event, _CALLERS_OWN):
        message = "Only the caller sends audio, key presses, playback acks and session.close. "
        raise StaylineError(
            "forbidden", f"{message}To end the call, use POST /v1/realtime/calls/ID/hangup"
        )


def allowed_part(
    event: events.ClientEvent, unknown: Mapping[str, Raw] | None, state: State, dialect: Dialect
) -> events.ClientEvent:
    """Return what an untrusted caller may do of an event. `ItemCommands` checks an item's role."""
    ignored = set(unknown or ())
    match event:
        case events.SessionUpdate(session=asked):
            allowed = events.SessionConfig(**{n: getattr(asked, n) for n in _FORMAT_FIELDS})
            if asked.input_audio_transcription and state.settings.transcription is None:
                # Clients show the user's own words. Hints for the transcriber stay ignored.
                allowed.input_audio_transcription = events.TranscriptionConfig()
            ignored |= _differences(asked, allowed).difference(_NOT_SETTINGS)
            event = replace(event, session=allowed)
        case events.ResponseCreate(response=events.ResponseConfig() as config):
            if config.input is not None or config.conversation == "none":
                raise forbidden("ask only for a response to the conversation")
            plain = events.ResponseConfig(
                metadata=config.metadata, conversation=config.conversation
            )
            ignored |= _differences(config, plain)
            event = replace(event, response=plain)
        case events.ItemCreate(previous_item_id=str()):
            ignored.add("previous_item_id")
            event = replace(event, previous_item_id=None)
        case events.ItemDelete():
            raise forbidden("add items, but not delete them")
    warn_once(ignored, dialect, state.turn)
    return event


def _differences(asked: Struct, allowed: Struct) -> set[str]:
    return {name for name, value in asdict(asked).items() if value != getattr(allowed, name)}
