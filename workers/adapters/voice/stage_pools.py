"""The `stt`, `chat` and `tts` adapters. Each is `voice` with one stage, offered as a pool."""

import re
from abc import abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, contextmanager
from typing import Any, ClassVar, TypeVar

import msgspec
from msgspec.structs import replace

from stayline import (
    Chunk,
    LoadContext,
    Modality,
    PoolAdapter,
    RequestContext,
    ResponseContext,
    StaylineError,
)
from workers.adapters.prefetch import prefetch
from workers.adapters.voice.adapter import Voice
from workers.adapters.voice.options import Options, StageName, stages_of
from workers.adapters.voice.pipeline import Pipeline
from workers.adapters.voice.pooled import Spoken
from workers.adapters.voice.stages import Phrase, Question, Speech

_Request = TypeVar("_Request", Speech, Question, Phrase)


class _StagePool(Voice, PoolAdapter):
    stage: ClassVar[StageName]
    takes: ClassVar[Modality] = "text"
    gives: ClassVar[tuple[Modality, ...]] = ("text",)

    def __init__(self, **options: Any) -> None:
        names = _option_names(self.stage)
        for key in options.keys() - names.keys():
            message = f"{self.stage} has no option {key!r}. It has: {', '.join(names)}"
            raise StaylineError("invalid_adapter", message)
        with _with_short_names(self.stage):
            super().__init__(**{names[key]: value for key, value in options.items()})
        self._own_stages = (self.stage,)
        self.capabilities = replace(
            self.capabilities,
            input_modalities=(self.takes,),
            output_modalities=self.gives,
            transcribes=self.takes == "audio",
        )

    async def load(self, context: LoadContext) -> None:
        with _with_short_names(self.stage):
            await super().load(context)

    @abstractmethod
    def _outputs(self, pipeline: Pipeline, context: RequestContext) -> AsyncGenerator[bytes]: ...

    def handle(self, context: RequestContext) -> AsyncGenerator[bytes]:
        outputs = self._outputs(context.session.state, context)
        return prefetch(outputs, limit=1, heartbeat=(self._heartbeat_seconds, b""))

    def respond(self, context: ResponseContext) -> AsyncGenerator[Chunk]:
        """Without a chat stage, a caller gets its own last words back, as text or as speech."""
        if self.stage != "chat":
            said = [item.text for item in context.history if item.role == "user"]
            context = replace(context, text="".join(said[-1:]), resumes=None)
        return super().respond(context)

    def _read(
        self, context: RequestContext, decode: Callable[..., Any], kind: type[_Request]
    ) -> _Request:
        try:
            request: _Request = decode(context.payload, type=kind)
        except msgspec.DecodeError:
            message = f"The pool {context.session.model!r} serves {self.stage}, not this stage"
            raise StaylineError("wrong_pool", message) from None
        # The stage keeps its state, such as the KV cache, under the id of the pool's session.
        return replace(request, session_id=context.session.id)


class SttPool(_StagePool):
    stage = "stt"
    takes = "audio"

    async def _outputs(self, pipeline: Pipeline, context: RequestContext) -> AsyncGenerator[bytes]:
        speech = self._read(context, msgspec.msgpack.decode, Speech)
        async with aclosing(pipeline.transcriber.transcribe(speech)) as pieces:
            async for piece in pieces:
                yield piece.encode()


class ChatPool(_StagePool):
    stage = "chat"

    async def _outputs(self, pipeline: Pipeline, context: RequestContext) -> AsyncGenerator[bytes]:
        question = self._read(context, msgspec.json.decode, Question)
        async with aclosing(pipeline.chat.generate(question)) as pieces:
            async for piece in pieces:
                yield msgspec.msgpack.encode(piece)


class TtsPool(_StagePool):
    stage = "tts"
    gives = ("audio", "text")

    async def _outputs(self, pipeline: Pipeline, context: RequestContext) -> AsyncGenerator[bytes]:
        phrase, speaker = self._read(context, msgspec.msgpack.decode, Phrase), pipeline.speaker
        if phrase.has_begun and not speaker.streams:
            return
        async with aclosing(speaker.speak(phrase)) as chunks:
            async for audio in chunks:
                yield msgspec.msgpack.encode(Spoken(audio, speaker.streams))


def _option_names(stage: StageName) -> dict[str, str]:
    """Map a pool's options to those of `voice`. For example, `url` is `chat_url` for chat."""
    own = [name for name in Options.__struct_fields__ if stage in stages_of(name)]
    own += ["retries", "language"] if stage == "stt" else ["retries"]
    return {"model" if name == stage else name.removeprefix(f"{stage}_"): name for name in own}


@contextmanager
def _with_short_names(stage: StageName) -> Iterator[None]:
    """Make an error name the options as a pool has them."""
    try:
        yield
    except StaylineError as error:
        message = error.message
        for short, name in _option_names(stage).items():
            message = re.sub(rf"\b{name}(?==)" if name == stage else rf"\b{name}\b", short, message)
        raise StaylineError(error.code, message) from None
