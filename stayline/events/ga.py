"""Internal: parses the client events of OpenAI's GA Realtime API, and converts them to duplex."""

from typing import Annotated, Literal

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from stayline._audio import AudioFormat, Encoding
from stayline._errors import StaylineError
from stayline.events import _from_client as duplex
from stayline.events._from_client import parse as parse
from stayline.events._objects import (
    AudioConfig,
    InputItem,
    Name,
    ResponseConfig,
    SessionConfig,
    Speed,
    Steering,
    StreamConfig,
    TranscriptionConfig,
    TurnDetectionConfig,
    WireObject,
)

FORMATS = {
    "audio/pcm": AudioFormat("pcm16", 24_000),
    "audio/pcmu": AudioFormat("g711_ulaw", 8_000),
    "audio/pcma": AudioFormat("g711_alaw", 8_000),
}

SESSION_OBJECTS = {
    "realtime": "realtime.session",
    "transcription": "realtime.transcription_session",
}

Lockable = Literal["instructions", "tools", "metadata"]


class Format(WireObject, kw_only=True):
    type: str = "audio/pcm"
    rate: int | None = None


class CustomVoice(WireObject, kw_only=True):
    id: Name


class Input(WireObject, kw_only=True):
    format: Format | None = None
    transcription: TranscriptionConfig | UnsetType | None = UNSET
    turn_detection: TurnDetectionConfig | UnsetType | None = UNSET


class ResponseOutput(WireObject, kw_only=True):
    voice: Name | CustomVoice | None = None

    @property
    def voice_name(self) -> str | None:
        return self.voice.id if isinstance(self.voice, CustomVoice) else self.voice


class Output(ResponseOutput, kw_only=True):
    format: Format | None = None
    speed: Speed | None = None


class Audio(WireObject, kw_only=True):
    input: Input | None = None
    output: Output | None = None


class Session(Steering, kw_only=True):
    type: Literal["realtime", "transcription"] | None = None
    model: Name | None = None
    output_modalities: list[Literal["audio", "text"]] | None = None
    audio: Audio | None = None

    def to_duplex(self) -> SessionConfig:
        audio = self.audio or Audio()
        input, output = audio.input or Input(), audio.output or Output()
        input_encoding, input_stream = _format(input.format)
        output_encoding, output_stream = _format(output.format)
        return SessionConfig(
            **{name: getattr(self, name) for name in Steering.__struct_fields__},
            modalities=_modalities(self.output_modalities),
            voice=output.voice_name,
            speed=output.speed,
            transcribes_only=None if self.type is None else self.type == "transcription",
            input_audio_format=input_encoding,
            output_audio_format=output_encoding,
            audio=AudioConfig(input=input_stream, output=output_stream),
            turn_detection=input.turn_detection,
            input_audio_transcription=input.transcription,
        )


class ResponseAudio(WireObject, kw_only=True):
    output: ResponseOutput | None = None


class Response(Steering, kw_only=True):
    output_modalities: list[Literal["audio", "text"]] | None = None
    conversation: Literal["auto", "none"] | None = None
    input: Annotated[list[InputItem], Meta(max_length=512)] | None = None
    audio: ResponseAudio | None = None

    def to_duplex(self) -> ResponseConfig:
        return ResponseConfig(
            **{name: getattr(self, name) for name in Steering.__struct_fields__},
            modalities=_modalities(self.output_modalities),
            voice=self.audio.output.voice_name if self.audio and self.audio.output else None,
            conversation=self.conversation,
            input=self.input,
        )


def _modalities(asked: list[Literal["audio", "text"]] | None) -> list[str] | None:
    # In GA, `audio` includes the transcript. Add `text`, so that a text-only model can respond too.
    return None if asked is None else [*asked, "text"] if "audio" in asked else [*asked]


def _format(asked: Format | None) -> tuple[Encoding | None, StreamConfig | None]:
    if asked is None:
        return None, None
    if (format := FORMATS.get(asked.type)) is None:
        problem = f"Unknown audio format {asked.type!r}: use {', '.join(FORMATS)}"
    elif asked.rate not in (None, format.sample_rate):
        problem = f"The rate of {asked.type} is {format.sample_rate}, not {asked.rate}"
    else:
        return format.encoding, StreamConfig(sample_rate_hz=format.sample_rate)
    raise StaylineError("unsupported_audio_format", problem)


class SessionOpen(Struct, tag_field="type", tag="session.open", kw_only=True):
    """The first command of a session that is opened with a client secret. The gateway writes it.

    `session` holds the secret's settings, and `locked` names the ones the client cannot change.
    """

    session: SessionConfig
    locked: list[Lockable] = []
    restricted: bool = False
    """Whether the client may only speak and type as the user."""
    unknown: dict[str, msgspec.Raw] = {}
    """The secret's settings that `SessionConfig` has no field for."""


class _Command(Struct, tag_field="type", kw_only=True):
    event_id: Name | None = None


class _SessionUpdate(_Command, tag="session.update", kw_only=True):
    session: Session


class _ResponseCreate(_Command, tag="response.create", kw_only=True):
    response: Response | None = None


_decoder: msgspec.json.Decoder[_SessionUpdate | _ResponseCreate | duplex.ClientEvent]
_decoder = msgspec.json.Decoder(
    _SessionUpdate
    | _ResponseCreate
    | duplex.InputAppend
    | duplex.InputCommit
    | duplex.InputClear
    | duplex.KeyPress
    | duplex.ItemCreate
    | duplex.ItemRetrieve
    | duplex.ItemDelete
    | duplex.ItemTruncate
    | duplex.ResponseCancel
    | duplex.OutputClear
    | duplex.PlaybackAck
    | duplex.SessionClose
)


def parse_command(text: str) -> _SessionUpdate | _ResponseCreate | duplex.ClientEvent:
    """Parse a command, and leave it in its GA form."""
    return parse(_decoder, text)


def decode_command(text: str) -> duplex.ClientEvent:
    """Parse a command, and convert it to the duplex dialect."""
    return to_duplex(parse_command(text))


def to_duplex(event: _SessionUpdate | _ResponseCreate | duplex.ClientEvent) -> duplex.ClientEvent:
    match event:
        case _SessionUpdate():
            return duplex.SessionUpdate(event_id=event.event_id, session=event.session.to_duplex())
        case _ResponseCreate():
            response = event.response.to_duplex() if event.response else None
            return duplex.ResponseCreate(event_id=event.event_id, response=response)
    return event
