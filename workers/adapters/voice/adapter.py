"""The `voice` adapter. It keeps no state: the conversation is all that another worker needs."""

import gc
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple, TypeVar

import anyio
import torch
import transformers

from stayline import (
    Adapter,
    Capabilities,
    Chunk,
    InputTranscript,
    LoadContext,
    ResponseContext,
    StaylineError,
    Text,
)
from workers.adapters.voice import transcriber
from workers.adapters.voice.chat import Chat, Message
from workers.adapters.voice.sentences import Sentences
from workers.adapters.voice.speaker import Speaker
from workers.adapters.voice.transcriber import Transcriber

_T = TypeVar("_T")

_INSTRUCTIONS = "You are a helpful voice assistant. Answer in a few short, plain sentences."
# An empty chunk sends nothing, and shows the runtime that the model has not hung.
_STILL_WORKING = Text("")


class _Models(NamedTuple):
    transcriber: Transcriber
    chat: Chat
    speaker: Speaker


class Voice(Adapter):
    capabilities = Capabilities(input_format=transcriber.FORMAT, continues_responses=True)

    def __init__(
        self,
        stt: str = "openai/whisper-base",
        chat: str = "HuggingFaceTB/SmolLM2-360M-Instruct",
        tts: str = "en_US-ljspeech-medium",
        language: str | None = None,
        device: str | None = None,
        max_tokens: int = 200,
    ) -> None:
        if max_tokens < 1:
            raise StaylineError("invalid_adapter", "Option max_tokens must be at least 1")
        self._stt, self._chat, self._tts = stt, chat, tts
        self._language = language
        self._device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        self._max_tokens = max_tokens
        self._models: _Models | None = None

    async def load(self, context: LoadContext) -> None:
        self._models = await anyio.to_thread.run_sync(self._load)

    def _load(self) -> _Models:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        return _Models(
            _loaded("stt", self._stt, lambda n: Transcriber(n, self._language, self._device)),
            _loaded("chat", self._chat, lambda name: Chat(name, self._device, self._max_tokens)),
            _loaded("tts", self._tts, Speaker),
        )

    async def sleep(self, context: LoadContext) -> int:
        return await anyio.to_thread.run_sync(self._unload)

    def _unload(self) -> int:
        if self._models is None:
            return 0
        freed = self._models.transcriber.weight_bytes + self._models.chat.weight_bytes
        self._models = None
        gc.collect()
        torch.cuda.empty_cache()
        return freed

    async def wake(self, context: LoadContext) -> None:
        await self.load(context)

    async def respond(self, context: ResponseContext) -> AsyncIterator[Chunk]:
        models = self._models
        assert models is not None, "a sleeping worker holds no session"
        messages = [Message(role="system", content=context.instructions or _INSTRUCTIONS)]
        for item in context.history:
            text = item.text
            if item.audio is not None and not text:
                async for words in models.transcriber.transcribe(item.audio):
                    text = f"{text} {words}".strip()
                    yield _STILL_WORKING
                yield InputTranscript(item.id, text)
            if text and item.role != "tool":
                messages.append(Message(role=item.role, content=text))
        said = context.progress.transcript or context.progress.text
        temperature, sentences = context.session.settings.temperature, Sentences()
        async for piece in models.chat.write(
            messages, said, temperature, context.max_output_tokens
        ):
            if not isinstance(piece, str):
                yield piece
            elif "audio" not in context.modalities:
                yield Text(piece)
            else:
                yield _STILL_WORKING
                for sentence in sentences.add(piece):
                    yield await models.speaker.speak(sentence)
        if sentences.rest.strip():
            yield await models.speaker.speak(sentences.rest)


def _loaded(option: str, name: str, load: Callable[[str], _T]) -> _T:
    try:
        return load(name)
    except Exception as error:
        cause = " ".join(str(error).split())
        raise StaylineError("invalid_adapter", f"Cannot load {option}={name}: {cause}") from None
