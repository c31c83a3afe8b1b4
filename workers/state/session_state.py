"""The state that another worker needs to continue a session. Never rename or remove a field."""

import secrets
from dataclasses import dataclass, field

import msgspec
from msgspec import Struct

from broker.admin.timeline import Timing
from broker.schema.backends import BackendProgress
from stayline import Item, Modality, Settings, Usage
from workers.audio.background import Background
from workers.state.input_history import InputHistory, Span
from workers.state.playback import Mark

_NO_USAGE = Usage()


def new_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(12)}"


class OpenResponse(Struct, kw_only=True, omit_defaults=True, eq=False):
    """A response between its `response.created` and its `response.done`."""

    id: str
    modalities: tuple[Modality, ...]
    metadata: dict[str, str] | None = None
    trigger: int = 0
    """The number of the input part that started this response. It always counts as consumed."""
    contents: list[Modality] = []
    """The content parts that were announced to the client, in order."""
    transcript: str = ""
    text: str = ""
    marks: list[Mark] = []
    calls: list[Item] = []
    message_index: int = 0
    """How many function calls came before the response's message."""
    usage: Usage = Usage()
    end_reason: str | None = None
    cut_reason: str | None = None
    """Why the model cut its answer short, if it has said so."""
    in_conversation: bool = True
    has_own_input: bool = False
    resumes: str | None = None
    """The id of the interrupted answer that this response continues."""
    words: str | None = None
    """The text that the adapter asked to say."""

    @property
    def item_id(self) -> str:
        return f"item_{self.id}"

    @property
    def is_out_of_band(self) -> bool:
        return self.has_own_input or not self.in_conversation


class ParallelResponse(Struct, frozen=True):
    """A text response outside the conversation, which runs beside the session's other responses."""

    response: OpenResponse
    settings: Settings
    history: tuple[str | Item, ...]
    """The ids of items in the conversation, and items that the request itself holds."""


class Interrupted(Struct, frozen=True):
    """An answer that the caller's speech cut, and about how much of it had been played."""

    item_id: str | None = None
    """`None` if the caller had not heard any of the answer."""
    played_ms: int = 0
    words: str | None = None
    """If none of it was heard: the text that the adapter had asked to say."""


class ResponseRequest(Struct, frozen=True, omit_defaults=True):
    """A response that the adapter has asked for, and that has not started yet."""

    text: str | None = None
    instructions: str | None = None


class HangUp(Struct, frozen=True):
    reason: str
    deadline: float
    """The Unix time at which the call ends, even if the goodbye has not."""


class PoolUse(Struct, frozen=True, array_like=True):
    """A session that a call has opened on a pool."""

    session: str
    sticky: bool


class Turn(Struct, kw_only=True, omit_defaults=True):
    """The state of turn-taking and of the input buffer."""

    epoch: int = 0
    response: OpenResponse | None = None
    wants_answer: str | None = None
    """The id of a finished user turn that has not been passed to `should_respond` yet."""
    answer_waits: bool = False
    """Whether `wants_answer` waits for the running response to end."""
    locked: list[str] = []
    """The settings that the client may not change."""
    restricted: bool = False
    """Whether the client may only speak and type as the user."""
    requests: list[ResponseRequest] = []
    requested_once: list[str] = []
    hang_up: HangUp | None = None
    usage: Usage = _NO_USAGE
    """The total of all responses that have ended, for billing."""
    transcript_bytes: int = 0
    passed: int = 0
    """The command number of the last interruption that was applied before earlier commands."""
    closing: str | None = None
    rejected_through: int = 0
    """The number of the last command of a large, rejected append. Its commands are skipped."""
    item_audio_after: int | None = None
    """While a large item arrives in pieces: the number of the last part before the item's audio."""
    parts: int = 0
    """The number of the latest part in the `InputHistory`."""
    buffer_after: int = 0
    """The input buffer holds the audio that follows the part with this number."""
    buffer_bytes: int = 0
    buffer_seconds: float = 0
    heard_seconds: float = 0
    """The total duration of audio that was appended to the input buffer."""
    item_seconds: float = 0
    speech: str | None = None
    """While the caller is speaking: the id of the item that this speech will become."""
    run_ms: int = 0
    """During speech: how long the current silence is. During silence: how long the speech is."""
    overlap_ms: int = 0
    """How long the caller has spoken over an answer, while the client has not been told of it."""
    speech_start_ms: int = 0
    interrupted: Interrupted | None = None
    """Set until the next response, in case the speech that interrupted has no real words."""
    was_detected: bool = False
    """Whether turn detection, and not the client, asked for `wants_answer`."""
    idle_since: float = 0
    """The `heard_seconds` at the end of the last turn or response."""
    speech_ended: float = 0
    """The `heard_seconds` at the caller's last word."""
    answer_after: float = 0
    """The `heard_seconds` until which `wants_answer` waits for the rest of a number."""
    background: Background = msgspec.field(default_factory=Background)
    warned: list[str] = []
    """The ignored settings that the log has named."""
    pools: dict[str, PoolUse] = {}

    def forget_speech(self) -> None:
        self.speech, self.run_ms, self.overlap_ms = None, 0, 0


class Position(Struct, kw_only=True, omit_defaults=True):
    """The state that changes with every audio delta. Every commit to Redis stores this state."""

    consumed: int = 0
    """The number of the last part of live input that the adapter has consumed."""
    audio_bytes: int = 0
    audio_seconds: float = 0
    heard_seconds: float = 0
    """The total input audio, for billing. `Turn` has a copy, which only checkpoints store."""
    spoken_seconds: float = 0
    """The total audio of all responses that have ended, for billing."""
    input_tokens: int = 0
    output_tokens: int = 0
    """The running response's usage. It is here because it can change with every delta."""
    playback_ends_heard: float = 0
    """The `Turn.heard_seconds` at which the client will have played all the audio that it has."""
    playback_ends_at: float = 0
    """The same moment as a Unix time, because a client may mute its input while it plays."""


class Entry(Struct, frozen=True, omit_defaults=True):
    """An item of the conversation. `speech` points into the input history, to avoid a copy."""

    item: Item
    speech: Span | None = None
    in_pieces: bool = False
    """Whether the speech arrived inside the item, in pieces, and not through the input buffer."""
    answered: bool = False
    is_answer: bool = False
    """Whether the item is a response's message."""
    hidden: bool = False
    marks: tuple[Mark, ...] = ()
    truncated: bool = False
    transcribed: bool = False
    transcript_sent: int = 0
    """How many characters of an unfinished transcript the client has received."""
    overlap: tuple[int, int] | None = None
    """The start and end, in ms, of speech that stays hidden unless its transcript interrupts."""


class Snapshot(Struct, frozen=True):
    """An adapter's own state, after it had received the first `parts` parts of input."""

    version: int
    parts: int
    data: bytes


@dataclass(kw_only=True, slots=True)
class State:
    settings: Settings
    own_settings: Settings | None = None
    """The running response's settings, if they differ from the session's."""
    history_ids: tuple[str, ...] | None = None
    """The ids of the running response's history and own item, once that history is edited."""
    history_items: dict[str, Item] = field(default_factory=dict)
    """The edited and deleted items of that history as they were before, without audio."""
    parallel: dict[str, ParallelResponse] = field(default_factory=dict)
    backends: dict[str, BackendProgress] = field(default_factory=dict)
    """Replace this dict to change it, so that the next checkpoint notices."""
    turn: Turn = field(default_factory=Turn)
    position: Position = field(default_factory=Position)
    entries: dict[int, Entry] = field(default_factory=dict)
    changed_keys: set[int] = field(default_factory=set)
    """The keys of entries that were added, changed or deleted since the last checkpoint."""
    inputs: InputHistory = field(default_factory=InputHistory)
    snapshot: Snapshot | None = None
    timings: tuple[Timing, ...] = ()
