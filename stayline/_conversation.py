"""A session's settings, conversation items and response chunks, independent of the dialect."""

from typing import Any, Literal

from msgspec import Struct

from stayline._audio import Audio, AudioFormat

Modality = Literal["audio", "text"]
Role = Literal["user", "assistant", "system", "tool"]
ToolChoice = Literal["auto", "none", "required"]
ItemStatus = Literal["in_progress", "completed", "incomplete"]
Eagerness = Literal["low", "medium", "high", "auto"]


class Capabilities(Struct, frozen=True, kw_only=True):
    """What an adapter accepts, produces and supports."""

    input_modalities: tuple[Modality, ...] = ("audio", "text")
    output_modalities: tuple[Modality, ...] = ("audio", "text")
    input_format: AudioFormat | None = None
    """The worker converts input to this format. With `None`, input keeps the client's format."""
    proactive: bool = False
    """Whether the model may respond while the caller speaks. `respond` then reads live input."""
    handles_overlap: bool = False
    """Whether the model handles turn-taking itself. If so, the runtime does not detect turns."""
    detects_turns: bool = False
    """Whether the adapter reports every turn of the caller. It needs `handles_overlap`.

    The worker then keeps only the current turn's audio, and replays that audio after a takeover.
    """
    continues_responses: bool = False
    """Whether `respond` can continue from `context.progress` after a takeover."""
    transcribes: bool = False
    """Whether the worker calls `Adapter.transcribe` for each turn of speech."""
    out_of_band: bool = False
    """Whether `respond` answers any `context.history`, even while another response is running."""
    settings: tuple[str, ...] = ("voice", "temperature", "transcription")
    """The optional settings that the adapter applies. The worker warns if a client sets another.

    A name is `voice`, `temperature`, `speed`, `transcription`, or a path for `Settings.extra`.
    """


class Tool(Struct, frozen=True, kw_only=True):
    """A function that the client offers to run. `parameters` is a JSON Schema."""

    name: str
    description: str = ""
    parameters: dict[str, Any] = {}


class TurnDetection(Struct, frozen=True, kw_only=True):
    """Settings for detecting the start and the end of the caller's speech."""

    threshold: float = 0.5
    """The detector's threshold, from 0 to 1. A higher value needs clearer or louder speech."""
    prefix_padding_ms: int = 300
    """How much audio from before the start of speech is included in the turn."""
    silence_duration_ms: int = 500
    create_response: bool = True
    """Whether the end of a turn requests a response."""
    interrupt_response: bool = True
    """Whether the start of speech cancels a running response."""
    eagerness: Eagerness | None = None
    """If set, an end-of-turn model decides how long a pause may be. This is `semantic_vad`."""
    idle_timeout_ms: int | None = None
    """After this much silence from both sides, the silence is committed as a turn."""


class Transcription(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A client's request for transcripts of the user's speech."""

    model: str | None = None
    language: str | None = None
    prompt: str | None = None


class Settings(Struct, frozen=True, kw_only=True):
    """A session's settings, which the client changes with `session.update`."""

    modalities: tuple[Modality, ...] = ("audio", "text")
    instructions: str = ""
    voice: str | None = None
    temperature: float | None = None
    metadata: dict[str, str] = {}
    input_format: AudioFormat = AudioFormat("pcm16", 16_000)
    output_format: AudioFormat = AudioFormat("pcm16", 24_000)
    auto_response: bool = False
    """Whether `input_audio_buffer.commit` requests a response by default."""
    turn_detection: TurnDetection | None = None
    transcription: Transcription | None = None
    tools: tuple[Tool, ...] = ()
    tool_choice: ToolChoice = "auto"
    required_tool: str | None = None
    """The tool that must be called, if the client named one. `tool_choice` is then `required`."""
    max_output_tokens: int | None = None
    speed: float = 1
    """How fast the model speaks, as a multiple of its normal speed."""
    transcribes_only: bool = False
    """Whether this is a transcription session, which has no responses."""
    extra: dict[str, Any] = {}
    """The client's other fields that `Capabilities.settings` names, as JSON values.

    A key is the field's path in the session object, such as `audio.input.noise_reduction`.
    """


class FunctionCall(Struct, frozen=True):
    """Asks the client to run a tool. `arguments` is JSON. The worker fills an empty `call_id`."""

    name: str
    arguments: str = "{}"
    call_id: str = ""


class Item(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A conversation entry: a message, a function call, or a tool's output (role `tool`)."""

    id: str
    role: Role
    modality: Modality
    text: str = ""
    """The typed text, or the transcript of the speech if there is one.

    After the client reports how much of a response it played, the text holds only the played words.
    """
    audio: Audio | None = None
    """The user's speech. Dropped when newer speech exists and this is answered or transcribed."""
    status: ItemStatus = "completed"
    """The user's speech is `incomplete` if its transcription failed."""
    played_ms: int | None = None
    """How much of a response's audio the client has reported as played."""
    call: FunctionCall | None = None
    call_id: str | None = None
    """For a tool's output: the id of the function call. The output itself is in `text`."""
    is_idle: bool = False
    """Whether this turn is silence that `idle_timeout_ms` committed. It has no transcript."""
    from_adapter: bool = False
    """Whether `Session.add_item` added this item. No client can set this."""


class Text(Struct, frozen=True):
    text: str


class InputTranscript(Struct, frozen=True):
    """The model's transcript of the user's speech in the item `item_id`."""

    item_id: str
    text: str


class Usage(Struct, frozen=True, kw_only=True):
    """The tokens that a response used. If `respond` yields several `Usage`s, they are summed."""

    input_tokens: int = 0
    output_tokens: int = 0


class Incomplete(Struct, frozen=True):
    """Says that the model cut its answer short. The response then ends as `incomplete`."""

    reason: Literal["max_output_tokens", "content_filter"] = "max_output_tokens"


Chunk = Audio | Text | InputTranscript | FunctionCall | Usage | Incomplete
"""Anything that `Adapter.respond` may yield."""
