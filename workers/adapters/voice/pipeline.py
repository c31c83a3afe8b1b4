"""Runs one session's turns through the stages. Speech starts while the chat model still writes."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

import numpy as np
from msgspec.structs import replace

from stayline import (
    Audio,
    AudioFormat,
    Chunk,
    Item,
    ResponseContext,
    StaylineError,
    Text,
    Transcription,
    TranscriptionContext,
    Usage,
)
from workers.adapters.voice.answer import Answer
from workers.adapters.voice.options import Options
from workers.adapters.voice.settings import chat_settings, warn_ignored
from workers.adapters.voice.spoken_text import spoken_text
from workers.adapters.voice.stages import (
    BrokenStream,
    Chat,
    LastPiece,
    Phrase,
    Question,
    Speaker,
    Speech,
    Transcriber,
    is_audible,
)

_INSTRUCTIONS = "You are a helpful voice assistant. Answer in a few short, plain sentences."


class Pipeline:
    """Uses one replica of each stage. `failure_speech` is the option `failure_sentence`, spoken."""

    def __init__(
        self,
        stages: tuple[Transcriber, Chat, Speaker],
        options: Options,
        failure_speech: Audio | None,
    ) -> None:
        self.stages = stages
        self.transcriber, self.chat, self.speaker = stages
        self._options = options
        self.failure_speech = failure_speech
        self.failure_sentence = (options.failure_sentence or "").strip()
        self._outage: tuple[str, StaylineError] | None = None
        """The latest turn that has no transcript because no server worked, and the error."""

    async def transcribe(self, context: TranscriptionContext) -> AsyncGenerator[str]:
        session = context.session
        hints = session.settings.transcription or Transcription()
        if hints.model not in (None, self._options.stt):
            warn_ignored(
                session.id, "transcription.model", "the worker's option stt sets the model"
            )
        if not is_audible(np.frombuffer(context.audio.data, np.float32)):
            return
        language = hints.language or (self._options.language if self._options.stt_pool else None)
        speech = Speech(
            session_id=session.id, audio=context.audio, language=language, prompt=hints.prompt
        )
        sent = 0
        for retries_left in range(self._options.retries, -1, -1):
            try:
                async with aclosing(self.transcriber.transcribe(speech)) as pieces:
                    text = ""
                    async for piece in pieces:
                        text = (text + piece).lstrip()
                        if new := text.rstrip()[sent:]:
                            sent += len(new)
                            yield new
                return
            except StaylineError as error:
                if not (isinstance(error, BrokenStream) and retries_left):
                    self._outage = (context.item_id, error) if error.retryable else None
                    raise

    async def respond(self, context: ResponseContext) -> AsyncGenerator[list[Chunk]]:
        """Yield the response in groups of chunks that should be stored together."""
        speech, progress = self.failure_speech, context.progress
        said = "" if context.out_of_band else progress.transcript or progress.text
        if self.failure_sentence and said.endswith(self.failure_sentence):
            raise StaylineError("upstream_error", "A stage failed", retryable=True)
        if speech is None or context.out_of_band:
            groups = self._answer(context)
        else:
            groups = self._answer_or_apologize(context, speech)
        async with aclosing(groups):
            async for group in groups:
                yield group

    async def _answer_or_apologize(
        self, context: ResponseContext, speech: Audio
    ) -> AsyncGenerator[list[Chunk]]:
        has_begun = bool(context.progress.transcript or context.progress.text)
        try:
            last = [item.id for item in context.history[-1:] if context.text is None]
            if self._outage and last == [self._outage[0]]:
                raise self._outage[1]
            async with aclosing(self._answer(context)) as groups:
                async for group in groups:
                    has_begun = True
                    yield group
        except StaylineError:
            text = f" {speech.transcript}" if has_begun else speech.transcript
            yield [
                replace(speech, transcript=text) if "audio" in context.modalities else Text(text)
            ]
            raise

    async def _answer(self, context: ResponseContext) -> AsyncGenerator[list[Chunk]]:
        """Yield each piece with its token count, so the next worker knows how many are left.

        The input tokens come with the last piece, so they show that the text is complete.
        """
        progress, speaks = context.progress, "audio" in context.modalities
        said = progress.transcript
        if progress.last_words and self.speaker.streams:
            before = said.removesuffix(progress.last_words)
            rest = self._speak(context, before, progress.last_words, progress.last_words_seconds)
            async with aclosing(rest):
                async for audio in rest:
                    yield [audio]
        if progress.usage.input_tokens:
            return
        hints = context.settings.transcription or Transcription()
        answer = Answer(self.chat, self._question(context), context, self._resumed(context))
        pieces = answer.pieces(
            self._options.retries,
            in_sentences=speaks,
            language=hints.language or self._options.language,
        )
        async with aclosing(pieces):
            async for piece in pieces:
                ending: list[Chunk] = []
                if isinstance(piece, LastPiece):
                    ending = [*piece.calls, *([piece.cut] if piece.cut else []), piece.usage]
                usage = Usage(output_tokens=piece.tokens)
                if piece.text and not speaks:
                    ending = [usage, Text(piece.text), *ending]
                elif piece.text:
                    # A client may take a tool call as the end of the answer, so calls come last.
                    has_calls = isinstance(piece, LastPiece) and piece.calls
                    early, ending = ([], ending) if has_calls else (ending, [])
                    async with aclosing(self._sentence(context, said, piece.text)) as groups:
                        yield [usage, *await anext(groups), *early]
                        async for group in groups:
                            yield group
                    said += piece.text
                if ending:
                    yield ending

    def _question(self, context: ResponseContext) -> Question:
        limit, history = self._options.max_tokens, context.history
        return Question(
            session_id=context.session.id,
            response_id=context.response_id,
            instructions=context.instructions or _INSTRUCTIONS,
            history=history if context.resumes else self._without_apologies(history),
            max_tokens=min(context.max_output_tokens or limit, limit),
            temperature=context.settings.temperature,
            tools=context.tools,
            tool_choice=context.tool_choice,
            settings=chat_settings(context.session.id, context.settings.extra),
            out_of_band=context.out_of_band,
        )

    def _resumed(self, context: ResponseContext) -> Item | None:
        item, sentence = context.resumes, self.failure_sentence
        if item and sentence and item.text.endswith(sentence):
            return replace(item, status="completed")
        return item

    def _without_apologies(self, history: Sequence[Item]) -> Sequence[Item]:
        """Hide the failure sentence from the model, which would otherwise learn to say it."""
        if not self.failure_sentence:
            return history
        sentence, items = self.failure_sentence, []
        for item in history:
            if item.role == "assistant" and item.status == "incomplete" and item.text:
                if sentence.startswith(item.text):
                    continue
                item = replace(item, text=item.text.removesuffix(f" {sentence}"))
            items.append(item)
        return items

    async def _sentence(
        self, context: ResponseContext, before: str, sentence: str
    ) -> AsyncGenerator[list[Chunk]]:
        """Yield a sentence's audio in at least one group. The first group has the transcript."""
        async with aclosing(self._speak(context, before, sentence)) as chunks:
            first = await anext(chunks, Audio(b"", AudioFormat()))
            if self.speaker.streams and first.data:
                # A chunk with a transcript flushes the resampler, which would be heard as a click.
                yield [Audio(b"", first.format, sentence), first]
            else:
                yield [replace(first, transcript=sentence)]
            async for audio in chunks:
                yield [audio]

    async def _speak(
        self, context: ResponseContext, before: str, sentence: str, sent_seconds: float = 0
    ) -> AsyncGenerator[Audio]:
        """Yield the audio that follows the first `sent_seconds`. `before` is the earlier text."""
        starts_line = not before or "\n" in sentence.removesuffix(sentence.lstrip())
        if not (text := spoken_text(sentence, starts_line=starts_line)):
            return
        phrase = Phrase(
            session_id=context.session.id,
            response_id=context.response_id,
            text=text,
            voice=context.settings.voice,
            speed=context.settings.speed,
        )
        for retries_left in range(self._options.retries, -1, -1):
            phrase = replace(phrase, has_begun=sent_seconds > 0)
            try:
                async with aclosing(self.speaker.speak(phrase)) as chunks:
                    position = 0.0
                    async for audio in chunks:
                        skipped = audio.format.byte_count(max(sent_seconds - position, 0))
                        position += audio.seconds
                        if data := audio.data[skipped:]:
                            sent_seconds = position
                            yield Audio(data, audio.format)
                return
            except BrokenStream:
                if not retries_left:
                    raise
