"""The objects that events carry, as the wire has them."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from stayline._conversation import Capabilities, ItemStatus, Role
from stayline._errors import ErrorInfo

Name = Annotated[str, Meta(max_length=128)]
Prose = Annotated[str, Meta(max_length=65_536)]
Count = Annotated[int, Meta(ge=0, le=2**53)]
Metadata = Annotated[dict[Name, Annotated[str, Meta(max_length=512)]], Meta(max_length=16)]
ResponseStatus = Literal["in_progress", "completed", "cancelled", "failed", "incomplete"]


class WireObject(Struct, kw_only=True, omit_defaults=True):
    pass


class StreamConfig(WireObject, kw_only=True):
    sample_rate_hz: int | None = None


class AudioConfig(WireObject, kw_only=True):
    input: StreamConfig | None = None
    output: StreamConfig | None = None


class ExtraBody(WireObject, kw_only=True):
    auto_response: bool | None = None


class SessionConfig(WireObject, kw_only=True):
    """A session's settings. In an update, a field that is `None` stays as it is."""

    model: str | None = None
    modalities: list[str] | None = None
    instructions: Prose | None = None
    voice: Name | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    metadata: Metadata | None = None
    input_audio_format: str | None = None
    output_audio_format: str | None = None
    sample_rate_hz: int | None = None
    audio: AudioConfig | None = None
    turn_detection: dict[str, Any] | None = None
    extra_body: ExtraBody | None = None


class SessionInfo(SessionConfig, kw_only=True):
    id: str
    object: str
    capabilities: Capabilities


class ContentPart(WireObject, kw_only=True):
    type: str
    text: Prose | None = None


class NewItem(WireObject, kw_only=True):
    """A message that a client adds to the conversation."""

    id: Name | None = None
    type: Literal["message"] = "message"
    role: Role
    content: Annotated[list[ContentPart], Meta(min_length=1, max_length=16)]


class ItemPart(WireObject, kw_only=True):
    type: str
    text: str | None = None
    transcript: str | None = None


class ItemInfo(WireObject, kw_only=True):
    id: str
    object: str
    type: str
    role: Role
    status: ItemStatus
    content: list[ItemPart]


class ResponseConfig(WireObject, kw_only=True):
    """Settings for one response, in place of the session's."""

    instructions: Prose | None = None
    modalities: list[str] | None = None
    metadata: Metadata | None = None


class StatusDetails(WireObject, kw_only=True):
    type: str
    reason: str | None = None
    error: ErrorInfo | None = None


class ResponseInfo(WireObject, kw_only=True):
    id: str | None = None
    object: str
    status: ResponseStatus | Literal["listening"]
    status_details: StatusDetails | None = None
    output: list[ItemInfo]
    metadata: dict[str, str] | None = None


class DeltaMetadata(WireObject, kw_only=True):
    audio_duration_ms: int
    """The response's audio so far, this delta included."""


class Playback(WireObject, kw_only=True):
    session_id: str
    epoch: int
    item_id: str
    played_ms: int
    committed_ms: int
