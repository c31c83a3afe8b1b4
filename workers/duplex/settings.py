"""Checks what a client asks for, and puts it in the runtime's terms."""

from collections.abc import Sequence

from msgspec.structs import replace

from stayline import (
    Audio,
    AudioFormat,
    Capabilities,
    Encoding,
    Modality,
    Settings,
    StaylineError,
    events,
)

_ENCODINGS: dict[str, Encoding] = {
    "pcm16": "pcm16",
    "pcm_s16le": "pcm16",
    "s16le": "pcm16",
    "pcm_f32le": "pcm_f32le",
}
_INPUT_RATES = range(8_000, 192_001)
_OUTPUT_RATES = range(8_000, 48_001)
_TEXT_PARTS = ("input_text", "output_text", "text")


def initial(capabilities: Capabilities) -> Settings:
    return Settings(modalities=capabilities.output_modalities)


def updated(current: Settings, asked: events.SessionConfig, capabilities: Capabilities) -> Settings:
    if asked.turn_detection is not None:
        raise StaylineError(
            "unsupported_turn_detection", "turn_detection must be null: end each turn with a commit"
        )
    audio = asked.audio or events.AudioConfig()
    input_rate = _rate(audio.input, asked.sample_rate_hz)
    changes: dict[str, object] = {
        "instructions": asked.instructions,
        "voice": asked.voice,
        "temperature": asked.temperature,
        "metadata": asked.metadata,
        "auto_response": asked.extra_body.auto_response if asked.extra_body else None,
        "input_format": _format(
            current.input_format, asked.input_audio_format, input_rate, _INPUT_RATES
        ),
        "output_format": _format(
            current.output_format, asked.output_audio_format, _rate(audio.output), _OUTPUT_RATES
        ),
    }
    if asked.modalities is not None:
        changes["modalities"] = choose_modalities(asked.modalities, capabilities)
    return replace(current, **{name: new for name, new in changes.items() if new is not None})


def choose_modalities(asked: Sequence[str], capabilities: Capabilities) -> tuple[Modality, ...]:
    """Those asked for that the model can give."""
    for name in asked:
        if name not in ("audio", "text"):
            raise StaylineError(
                "unsupported_modality", f"Unknown modality {name!r}: use 'audio' or 'text'"
            )
    if chosen := tuple(name for name in capabilities.output_modalities if name in asked):
        return chosen
    offered = " or ".join(map(repr, capabilities.output_modalities))
    raise StaylineError("unsupported_modality", f"For this model, modalities must hold {offered}")


def appended_audio(event: events.InputAppend, settings: Settings) -> Audio:
    """An append may name its own format, in place of the session's."""
    format = settings.input_format
    if event.format is not None or event.sample_rate_hz is not None:
        format = _format(format, event.format, event.sample_rate_hz, _INPUT_RATES)
    if len(event.audio) % format.sample_width:
        raise StaylineError(
            "bad_audio",
            f"The audio is {len(event.audio)} bytes, which is not a whole number of "
            f"{format.sample_width}-byte {format.encoding} samples",
        )
    return Audio(event.audio, format)


def item_text(item: events.NewItem) -> str:
    for part in item.content:
        if part.type not in _TEXT_PARTS:
            raise StaylineError(
                "invalid_input_modality",
                f"An item's content must be input_text or output_text, not {part.type!r}",
            )
        if part.text is None:
            raise StaylineError("bad_event", f"A part of type {part.type} needs a `text` field")
    return "\n".join(part.text or "" for part in item.content)


def _rate(stream: events.StreamConfig | None, fallback: int | None = None) -> int | None:
    return fallback if stream is None or stream.sample_rate_hz is None else stream.sample_rate_hz


def _format(current: AudioFormat, name: str | None, rate: int | None, rates: range) -> AudioFormat:
    if name is not None and name not in _ENCODINGS:
        raise StaylineError(
            "unsupported_audio_format", f"Unknown audio format {name!r}: use pcm16 or pcm_f32le"
        )
    if rate is not None and rate not in rates:
        raise StaylineError(
            "unsupported_audio_format",
            f"The sample rate must be from {rates[0]} to {rates[-1]} Hz, not {rate}",
        )
    return AudioFormat(_ENCODINGS[name] if name else current.encoding, rate or current.sample_rate)
