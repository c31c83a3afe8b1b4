"""The interfaces of the three stages, shared by the local and remote implementations."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from typing import NoReturn

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from stayline import (
    Audio,
    AudioFormat,
    FunctionCall,
    Incomplete,
    Item,
    StaylineError,
    Tool,
    ToolChoice,
    Usage,
)
from workers.adapters.voice.settings import ChatSettings

INPUT_FORMAT = AudioFormat("pcm_f32le", 16_000)
_MIN_SPEECH_PEAK = 0.003


class Speech(Struct, frozen=True, kw_only=True):
    """One turn to transcribe, with the client's hints."""

    session_id: str
    audio: Audio
    language: str | None = None
    prompt: str | None = None


class Question(Struct, frozen=True, kw_only=True):
    session_id: str
    response_id: str
    instructions: str
    history: Sequence[Item]
    max_tokens: int
    temperature: float | None = None
    tools: tuple[Tool, ...] = ()
    tool_choice: ToolChoice = "auto"
    settings: ChatSettings = ChatSettings()
    out_of_band: bool = False
    """If true, the stage must not change what it keeps for the session's conversation."""
    prefix: str = ""
    """The start of the answer, which the caller has already received."""
    prefix_tokens: int = 0
    """The tokens that `prefix` has used of `max_tokens`, or 0 if they were not counted."""


class Piece(Struct, frozen=True, tag=True):
    """A piece of an answer's text, and the number of tokens that it used."""

    text: str = ""
    tokens: int = 0


class CallStart(Piece, frozen=True):
    """Says that the model is writing a tool call, so the text before the call is complete."""


class LastPiece(Piece, frozen=True, kw_only=True):
    """The last piece of an answer."""

    calls: tuple[FunctionCall, ...] = ()
    usage: Usage
    """The usage of the whole answer, including `Question.prefix`."""
    cut: Incomplete | None = None


class Phrase(Struct, frozen=True, kw_only=True):
    """A sentence or a clause to speak."""

    session_id: str
    response_id: str
    text: str
    voice: str | None = None
    speed: float = 1
    has_begun: bool = False
    """Whether the caller already has some of this phrase's audio."""


class BrokenStream(StaylineError):
    """A stage failed after its first output. A new request may be able to give the rest."""


# The requests that warm a stage up, and that check whether a server works.
TEST_SPEECH = Speech(session_id="", audio=Audio(bytes(INPUT_FORMAT.byte_count(1)), INPUT_FORMAT))
TEST_QUESTION = Question(
    session_id="",
    response_id="",
    instructions="Be brief.",
    history=[Item(id="hello", role="user", modality="text", text="Hello")],
    max_tokens=2,
)
TEST_PHRASE = Phrase(session_id="", response_id="", text="Hello.")


class Stage(ABC):
    """One replica of a stage. Closing a generator also cancels the work that it started."""

    @abstractmethod
    async def warm_up(self) -> None: ...

    @abstractmethod
    async def stop(self) -> int:
        """Stop the stage, and return the size of its weights in bytes."""

    def check_health(self, step_timeout: float) -> None:  # noqa: B027
        pass

    def forget(self, session_id: str) -> None:  # noqa: B027
        pass


class Transcriber(Stage):
    @abstractmethod
    def transcribe(self, speech: Speech) -> AsyncGenerator[str]: ...

    async def warm_up(self) -> None:
        async for _ in self.transcribe(TEST_SPEECH):
            pass


class Chat(Stage):
    @abstractmethod
    def generate(self, question: Question) -> AsyncGenerator[Piece]:
        """Yield the text that follows `question.prefix`, and then a `LastPiece`."""

    async def warm_up(self) -> None:
        async for _ in self.generate(TEST_QUESTION):
            pass
        self.forget("")

    async def export_cache(self, session_id: str, max_bytes: int) -> AsyncIterator[bytes]:
        return
        yield

    async def import_cache(self, session_id: str, parts: AsyncIterator[bytes]) -> None:
        pass


class Speaker(Stage):
    streams = False
    """Whether `speak` may yield a phrase in several chunks. If not, it yields exactly one."""

    @abstractmethod
    def speak(self, phrase: Phrase) -> AsyncGenerator[Audio]: ...

    async def warm_up(self) -> None:
        async for _ in self.speak(TEST_PHRASE):
            pass


class NoStage(Transcriber, Chat, Speaker):
    """Takes the place of a stage that a pool's adapter does not have."""

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise StaylineError("wrong_pool", "This pool does not have that stage")

    transcribe = generate = speak = _refuse

    async def stop(self) -> int:
        return 0


def is_audible(samples: NDArray[np.float32]) -> bool:
    """Whether the audio is loud enough to transcribe. Whisper invents words for silence."""
    return bool(np.abs(samples).max(initial=0) >= _MIN_SPEECH_PEAK)
