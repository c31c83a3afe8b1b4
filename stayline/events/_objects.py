"""The objects inside events, in their wire format."""

from contextlib import suppress
from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType, json
from msgspec.structs import asdict

from stayline._conversation import Capabilities, Eagerness, ItemStatus, ToolChoice, TurnDetection
from stayline._errors import ErrorInfo, StaylineError

_MAX_TOOL_BYTES = 256 * 1024
_MAX_TOOL_DEPTH = 64
_ALL_BUT_BRACKETS = bytes(range(256)).translate(None, b"[]{}")

Name = Annotated[str, Meta(max_length=128)]
LongText = Annotated[str, Meta(max_length=65_536)]
Count = Annotated[int, Meta(ge=0, le=2**53)]
Metadata = Annotated[dict[Name, Annotated[str, Meta(max_length=512)]], Meta(max_length=16)]
TokenLimit = Annotated[int, Meta(ge=1, le=2**31)] | Literal["inf"]
Speed = Annotated[float, Meta(ge=0.25, le=4)]
Author = Literal["user", "assistant", "system"]
ItemType = Literal["message", "function_call", "function_call_output"]
ResponseStatus = Literal["in_progress", "completed", "cancelled", "failed", "incomplete"]


class WireObject(Struct, kw_only=True, omit_defaults=True):
    """The base class of objects whose JSON omits the fields that have their default value."""


class StreamConfig(WireObject, kw_only=True):
    sample_rate_hz: int | None = None


class AudioConfig(WireObject, kw_only=True):
    input: StreamConfig | None = None
    output: StreamConfig | None = None


class ExtraBody(WireObject, kw_only=True):
    """Extra session settings. With `auto_response`, `InputCommit` asks for a reply by default."""

    auto_response: bool | None = None


class TurnDetectionConfig(WireObject, kw_only=True):
    """The wire format of `TurnDetection`. Only `semantic_vad` has an `eagerness`."""

    type: Literal["server_vad", "semantic_vad"]
    threshold: Annotated[float, Meta(ge=0, le=1)] | None = None
    prefix_padding_ms: Annotated[int, Meta(ge=0, le=10_000)] | None = None
    silence_duration_ms: Annotated[int, Meta(ge=0, le=10_000)] | None = None
    create_response: bool | None = None
    interrupt_response: bool | None = None
    eagerness: Eagerness | None = None
    idle_timeout_ms: Annotated[int, Meta(ge=1000, le=600_000)] | UnsetType | None = UNSET

    @classmethod
    def of(cls, detection: TurnDetection | None) -> "TurnDetectionConfig | None":
        if detection is None:
            return None
        fields = asdict(detection)
        fields["idle_timeout_ms"] = detection.idle_timeout_ms or UNSET
        return cls(type="semantic_vad" if detection.eagerness else "server_vad", **fields)


class TranscriptionConfig(WireObject, kw_only=True):
    model: Name | None = None
    language: Name | None = None
    prompt: LongText | None = None


class ToolConfig(WireObject, kw_only=True):
    """The wire format of `Tool`."""

    type: str = "function"
    name: Name = ""
    description: LongText | None = None
    parameters: dict[str, Any] | None = None


class NamedTool(WireObject, kw_only=True):
    """A `tool_choice` that requires the model to use the tool `name`."""

    type: Literal["function"]
    name: Name


class Steering(WireObject, kw_only=True):
    """The settings that can be given both for a session and for a single response."""

    instructions: LongText | None = None
    metadata: Metadata | None = None
    tools: Annotated[list[ToolConfig], Meta(max_length=128)] | None = None
    tool_choice: ToolChoice | NamedTool | None = None
    max_output_tokens: TokenLimit | None = None

    def check_tools(self) -> None:
        """Raise `StaylineError` with the code `invalid_tool` if the tools are invalid."""
        if self.tools is not None and (problem := _problem_with(self.tools, self.tool_choice)):
            raise StaylineError("invalid_tool", problem)


def _problem_with(tools: list[ToolConfig], choice: object) -> str | None:
    for tool in tools:
        if tool.type != "function":
            return f"A tool's type must be 'function', not {tool.type!r}"
        if not tool.name:
            return "A tool needs a name"
    if isinstance(choice, NamedTool) and all(tool.name != choice.name for tool in tools):
        return f"tool_choice names {choice.name!r}, which is not in tools"
    with suppress(RecursionError):
        if len(text := json.encode(tools)) > _MAX_TOOL_BYTES:
            return "The tools may be at most 256 KiB of JSON in total"
        if not _is_too_deep(text):
            return None
    return f"The tools are nested more than {_MAX_TOOL_DEPTH} levels deep"


def _is_too_deep(text: bytes) -> bool:
    """Return whether the JSON text is nested too deeply.

    A value that is nested almost to the recursion limit may decode here, but fail to encode later.
    The check uses the text, because walking the value in Python would block the event loop.
    """
    outside_strings = b"".join(text.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')[::2])
    brackets = outside_strings.translate(bytes.maketrans(b"{}", b"[]"), _ALL_BUT_BRACKETS)
    for _ in range(_MAX_TOOL_DEPTH):
        brackets = brackets.replace(b"[]", b"")
    return bool(brackets)


class SessionConfig(Steering, kw_only=True):
    """A session's settings. In an update, a field that is left at its default is not changed."""

    model: str | None = None
    modalities: list[str] | None = None
    voice: Name | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    input_audio_format: str | None = None
    output_audio_format: str | None = None
    sample_rate_hz: int | None = None
    audio: AudioConfig | None = None
    turn_detection: TurnDetectionConfig | UnsetType | None = UNSET
    input_audio_transcription: TranscriptionConfig | UnsetType | None = UNSET
    extra_body: ExtraBody | None = None
    speed: Speed | None = None
    transcribes_only: bool | None = None


class SessionInfo(SessionConfig, kw_only=True):
    """A session's id, its current settings and the model's capabilities."""

    id: str
    object: str
    capabilities: Capabilities


class ContentPart(WireObject, kw_only=True):
    """A piece of text or audio in a message that a client creates."""

    type: str
    text: LongText | None = None
    transcript: LongText | None = None
    audio: bytes | None = None


class NewItem(WireObject, kw_only=True):
    """An item that a client adds: a message, a function call, or a function call's output."""

    id: Name | None = None
    type: ItemType = "message"
    role: Author | None = None
    content: Annotated[list[ContentPart], Meta(max_length=16)] | None = None
    call_id: Name | None = None
    name: Name | None = None
    arguments: str | None = None
    output: str | None = None


class InputItem(NewItem, kw_only=True):
    """An item of a response's own input: a new item, or a reference to the item `id`."""

    type: ItemType | Literal["item_reference"] = "message"  # type: ignore[assignment]


class ItemPart(WireObject, kw_only=True):
    """A part of a message as the server reports it: text or a transcript, without audio."""

    type: str
    text: str | None = None
    transcript: str | None = None


class ItemInfo(WireObject, kw_only=True):
    """A conversation item as the server reports it."""

    id: str
    object: str
    type: ItemType
    status: ItemStatus
    role: Author | None = None
    content: list[ItemPart] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | None = None


class ResponseConfig(Steering, kw_only=True):
    """Settings that override the session's settings for one response."""

    modalities: list[str] | None = None
    voice: Name | None = None
    conversation: Literal["auto", "none"] | None = None
    """With `none`, the answer is not added to the conversation."""
    input: Annotated[list[InputItem], Meta(max_length=512)] | None = None
    """The items that the model sees in place of the conversation."""


class StatusDetails(WireObject, kw_only=True):
    """Why a response was cancelled, is incomplete or has failed."""

    type: str
    reason: str | None = None
    error: ErrorInfo | None = None


class TokenDetails(WireObject, kw_only=True):
    """Token counts by modality. Adapters report only totals, so all tokens count as text."""

    text_tokens: int
    audio_tokens: int


class UsageInfo(WireObject, kw_only=True):
    total_tokens: int
    input_tokens: int
    output_tokens: int
    input_token_details: TokenDetails
    output_token_details: TokenDetails


class DurationUsage(WireObject, kw_only=True):
    """The duration of the speech that was transcribed."""

    type: Literal["duration"]
    seconds: float


class ResponseInfo(WireObject, kw_only=True):
    id: str | None = None
    object: str
    status: ResponseStatus | Literal["listening"]
    status_details: StatusDetails | None = None
    output: list[ItemInfo]
    metadata: dict[str, str] | None = None
    usage: UsageInfo | None = None


class DeltaMetadata(WireObject, kw_only=True):
    audio_duration_ms: int
    """The duration of the response's audio so far, including this delta."""


class Playback(WireObject, kw_only=True):
    """The playback position that the server has recorded for an item."""

    session_id: str
    epoch: int
    item_id: str
    played_ms: int
    committed_ms: int
    truncate: bool = False
