"""What a session is made of, in no dialect's words."""

from typing import Literal

from msgspec import Struct

from stayline._sound import Audio, AudioFormat

Modality = Literal["audio", "text"]
Role = Literal["user", "assistant", "system"]
ItemStatus = Literal["in_progress", "completed", "incomplete"]


class Capabilities(Struct, frozen=True, kw_only=True):
    """What an adapter takes and gives."""

    input_modalities: tuple[Modality, ...] = ("audio", "text")
    output_modalities: tuple[Modality, ...] = ("audio", "text")
    input_format: AudioFormat | None = None
    """Input is converted to this. `None` takes it as the client sends it."""
    proactive: bool = False
    """It may answer while the caller still speaks, and its responses read the live input."""
    continues_responses: bool = False
    """After a takeover, `respond` can go on from the progress that it is given."""


class Settings(Struct, frozen=True, kw_only=True):
    """What the client chose with `session.update`."""

    modalities: tuple[Modality, ...] = ("audio", "text")
    instructions: str = ""
    voice: str | None = None
    temperature: float | None = None
    metadata: dict[str, str] = {}
    input_format: AudioFormat = AudioFormat("pcm16", 16_000)
    output_format: AudioFormat = AudioFormat("pcm16", 24_000)
    auto_response: bool = False
    """A commit that does not say otherwise asks for a response."""


class Item(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One message of the conversation."""

    id: str
    role: Role
    modality: Modality
    text: str = ""
    """What was typed, or the transcript of what was spoken, where there is one."""
    audio: Audio | None = None
    """A user's speech. It is kept until it has been answered and newer speech has come."""
    status: ItemStatus = "completed"
    played_ms: int | None = None
    """How much of an answer the client says that it has played."""


class Text(Struct, frozen=True):
    """Written output of a response."""

    text: str


class InputTranscript(Struct, frozen=True):
    """What the model heard in a user's spoken item."""

    item_id: str
    text: str


Chunk = Audio | Text | InputTranscript
