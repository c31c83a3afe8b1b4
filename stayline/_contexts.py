"""The context objects that adapter methods receive. Releases may add fields but not remove them."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from typing import Any, Literal, Protocol

from msgspec import Struct

from stayline._audio import Audio
from stayline._conversation import FunctionCall, Item, Modality, Settings, Tool, ToolChoice, Usage


class Pool(Protocol):
    """One call's access to a pool, whose workers run a `PoolAdapter`."""

    def request(self, payload: bytes) -> AsyncGenerator[bytes]:
        """Send a request, and yield its outputs. Closing the generator cancels the request.

        Use `stayline.engine.pack` for a payload with tensors. If the pool's worker is lost before
        the first output, the request is sent again, so it may run twice.

        Raises:
            StaylineError: `pool_unavailable`, `pool_interrupted` if the worker was lost after the
                first output, `payload_too_large`, or the error that the pool's adapter raised.
        """


class Session(Protocol):
    """A session as an adapter sees it. The runtime keeps the read-only properties up to date."""

    state: Any
    """The adapter's own state for this session. It starts as `None` on each worker."""

    @property
    def id(self) -> str: ...

    @property
    def model(self) -> str: ...

    @property
    def settings(self) -> Settings: ...

    @property
    def conversation(self) -> Sequence[Item]:
        """All items in order, except the item of the running response."""

    def pool(self, name: str, *, sticky: bool = False, timeout: float = 5) -> Pool:
        """Return this call's access to the pool whose workers have `--model=NAME`.

        A request takes a slot in the pool, and waits up to `timeout` seconds for one. The slot is
        freed a second after the last request. With `sticky`, the call keeps the slot, and so the
        pool's state for the call, until the call ends.
        """

    # The methods below let an adapter act first. Call them on the worker's event loop, from any
    # task. What they do before the next `await` is stored together, or not at all.

    def create_response(
        self, *, text: str | None = None, instructions: str | None = None, once: str | None = None
    ) -> None:
        """Ask for a response. It starts when none is running and the caller is not speaking.

        `respond` gets `text` as the words to say, and `instructions` in place of the session's.
        A request with the same `once` as an earlier one, on any worker, is ignored. A request
        without arguments is dropped if another response starts first.
        """

    def cancel_response(self) -> None:
        """Cancel the running response, if there is one."""

    def speech_started(self) -> None:
        """Report that the caller has begun to speak. For an adapter that `handles_overlap`."""

    def speech_stopped(self, transcript: str = "") -> None:
        """Report the end of the caller's turn, which becomes an item. No response is requested.

        If the client has already committed the speech, that item gets the transcript.
        """

    def add_item(self, item: Item) -> None:
        """Add a text item to the conversation, unless an item with its id is already there.

        Tool calls, their outputs and system messages are shown to backends, but not to the caller.
        """

    async def checkpoint(self) -> None:
        """Take a snapshot, and wait until Redis has stored the session as it is now.

        Raises `StaylineError` if the session has ended or has left this worker.
        """

    def hang_up(self, reason: str = "agent_hangup") -> None:
        """End the call, after the caller has heard the running and the requested responses."""


class Progress(Struct, frozen=True, kw_only=True):
    """The output that a response had delivered before its session moved to this worker."""

    audio_bytes: int = 0
    """The bytes of audio that the adapter yielded, counted before any format conversion."""
    transcript: str = ""
    text: str = ""
    calls: tuple[FunctionCall, ...] = ()
    usage: Usage = Usage()
    """The sum of the `Usage` chunks that the adapter yielded."""
    last_words: str = ""
    """The end of `transcript` that came with the latest `Audio` chunk that had a transcript."""
    last_words_seconds: float = 0
    """The duration of that chunk and of all audio after it."""


class LoadContext(Struct, frozen=True, kw_only=True):
    model: str
    """The model name that clients request."""
    slots: int
    step_timeout: float = 60
    """The worker treats an adapter method as hung if it takes more seconds than this."""


class SessionContext(Struct, frozen=True, kw_only=True):
    """The base class of all per-session contexts. `on_open` and `on_settings` receive it."""

    session: Session


class InputContext(SessionContext, frozen=True, kw_only=True):
    """The argument of `on_input` and `should_respond`."""

    input: Audio | Item
    """A frame of audio, or an item: a finished turn of speech, a message or a tool's output."""
    is_responding: bool = False
    """For `should_respond`: whether a response is running. A new response would replace it."""
    is_replay: bool = False
    """For `on_input` after a takeover: whether the previous worker also received this input."""


class TranscriptionContext(SessionContext, frozen=True, kw_only=True):
    """The argument of `transcribe`. `session.settings.transcription` has the client's hints."""

    item_id: str
    audio: Audio


def _ignore() -> None:
    pass


class ResponseContext(SessionContext, frozen=True, kw_only=True):
    """The argument of `respond`. Its fields include the client's overrides for this response."""

    response_id: str
    """The id that the client sees. It stays the same after a takeover."""
    request_id: str
    """The id to give the model. Each run of `respond`, on any worker, gets a new id."""
    item_id: str = ""
    """The id that the response's message gets in the conversation."""
    history: Sequence[Item]
    """The conversation as it was when this response started."""
    instructions: str
    modalities: tuple[Modality, ...]
    tools: tuple[Tool, ...] = ()
    tool_choice: ToolChoice = "auto"
    """If the client named a tool, the choice is `required` and `tools` holds only that tool."""
    max_output_tokens: int | None = None
    progress: Progress
    """The output already delivered. Empty unless the response began on another worker."""
    input: AsyncIterator[Audio | Item]
    """For a proactive adapter: frames as they arrive, and an item at the end of each turn."""
    settings: Settings = Settings()
    """The settings as they were when this response started, such as its voice and speed."""
    out_of_band: bool = False
    """Whether the client chose the history, or keeps the answer out of the conversation."""
    resumes: Item | None = None
    """An answer to continue, because the sound that interrupted it had no real words.

    This item has all the text that was generated. The last item of `history` is the same answer,
    with only the text that the caller heard. Only an adapter that `transcribes` gets this.
    """
    text: str | None = None
    """The words to say, if the adapter passed them to `Session.create_response`."""
    note_first_token: Callable[[], None] = _ignore
    """Call this at the model's first token, if output comes later, to time the turn's stages."""


class RequestContext(SessionContext, frozen=True, kw_only=True):
    """The argument of `PoolAdapter.handle`. `session` is the pool's own session for one call."""

    request_id: str
    """Unique within the session. A request that is sent again gets a new id."""
    payload: bytes


class InterruptContext(SessionContext, frozen=True, kw_only=True):
    """The argument of `on_interrupt`. The ids are the same as in the `ResponseContext`."""

    response_id: str
    request_id: str
    reason: str
    """Why the response was cancelled, such as `barge_in`, `turn_detected` or `superseded`."""


class PlaybackContext(SessionContext, frozen=True, kw_only=True):
    """The argument of `on_playback`: the client has played `played_ms` of the item's audio."""

    item_id: str
    played_ms: int


class SnapshotContext(SessionContext, frozen=True, kw_only=True):
    """The argument of `snapshot` and `export_cache`. `max_bytes` limits the size of the result."""

    purpose: Literal["checkpoint", "drain"]
    max_bytes: int


class RestoreContext(SessionContext, frozen=True, kw_only=True):
    """The argument of `restore`. `snapshot` holds the bytes that `Adapter.snapshot` returned."""

    snapshot: bytes
    progress: Progress | None
    """The progress of the running response, if any. The progress may be newer than the snapshot."""


class CacheContext(SessionContext, frozen=True, kw_only=True):
    parts: AsyncIterator[bytes]
    """What `export_cache` yielded on the previous worker, whose model or release may differ."""


class CloseContext(SessionContext, frozen=True, kw_only=True):
    reason: str
    """Why the session ended, or `moved` if another worker continues it."""
    generation: int
    """The socket's fence number, which increases at each resume."""
    term: int
    """The worker's fence number, which increases each time a worker claims the session."""
    epoch: int
    """The number of responses that have been cancelled in this session."""
    submitted: tuple[str, ...]
    """The `request_id` of each run of `respond` that had not finished."""
    reserved: tuple[str, ...]
    """Request ids that had been assigned but not yet passed to `respond`."""
