"""The `script` adapter: a turn-based model whose answers a caller can compute in advance.

It stands in for a speech model in load tests and fault tests. `answer` gives the whole answer to
a conversation, and `Script` streams that answer at a model's pace.

Benchmarks load this file into workers of Stayline 0.1.0, so it uses only what that release has.
"""

import asyncio
import json
import math
import struct
import zlib
from collections.abc import AsyncIterator, Iterator, Sequence
from itertools import cycle, islice
from typing import NamedTuple

from stayline import (
    Adapter,
    Audio,
    AudioFormat,
    Capabilities,
    Chunk,
    FunctionCall,
    InputTranscript,
    Item,
    Progress,
    ResponseContext,
    Text,
    Tool,
    Usage,
)

FORMAT = AudioFormat("pcm16", 24_000)
CHUNK_SECONDS = 0.1
CHUNK_BYTES = FORMAT.byte_count(CHUNK_SECONDS)
ANSWER_SECONDS = 4.0
DELTA_CHARACTERS = 4
TOOL = Tool(
    name="look_up",
    description="Look up one part of the caller's order.",
    parameters={"type": "object", "properties": {"part": {"type": "integer"}}},
)
TOOL_EVERY = 3
"""If the client offers `TOOL`, each turn whose number is a multiple of this gets tool calls."""
CALLS_PER_TURN = 2

_TEXT_CHARACTERS = 200
_MAX_TEXT_CHARACTERS = 10**6
_CHUNKS_PER_WORD = 4
_WORDS = ("your", "order", "left", "our", "store", "today", "and", "will", "arrive", "on", "Monday")


def _tone(hertz: int) -> bytes:
    step, count = math.tau * hertz / FORMAT.sample_rate, CHUNK_BYTES // 2
    return struct.pack(f"<{count}h", *(round(4000 * math.sin(step * n)) for n in range(count)))


_TONES = [_tone(hertz) for hertz in (220, 250, 280, 330, 370)]


class Answer(NamedTuple):
    """A whole answer. Only one of `speech`, `text` and `calls` has content."""

    usage: Usage
    speech: tuple[Audio, ...] = ()
    text: str = ""
    calls: tuple[FunctionCall, ...] = ()

    @property
    def audio(self) -> bytes:
        return b"".join(chunk.data for chunk in self.speech)

    @property
    def transcript(self) -> str:
        return "".join(chunk.transcript for chunk in self.speech)


def transcribe(speech: bytes) -> str:
    """Return the transcript of a spoken turn, which gives the length and digest of its audio."""
    return f"{len(speech)} bytes {zlib.crc32(speech):08x}"


def digest(history: Sequence[Item]) -> str:
    """Return a digest of the order, roles and content of the items. Item ids are left out."""
    return f"{zlib.crc32(json.dumps([_content(item) for item in history]).encode()):08x}"


def _content(item: Item) -> tuple[str, ...]:
    if item.call:
        return item.role, item.call.call_id, item.call.name, item.call.arguments
    if item.played_ms is not None:
        # A client knows where it truncated an answer, but not which words the worker kept.
        return item.role, f"played {item.played_ms} ms"
    text = item.text or (transcribe(item.audio.data) if item.audio else "")
    return item.role, item.call_id or "", text


def answer(
    history: Sequence[Item],
    *,
    tools: bool = True,
    spoken: bool = True,
    seconds: float = ANSWER_SECONDS,
) -> Answer:
    """Return the answer to `history`. Its first word, or each call's arguments, has the `digest`.

    `tools` says whether the client offers `TOOL`, and `spoken` whether it wants audio. A written
    answer has 200 characters, unless the last item is a number, which then gives the length.
    """
    turn, seen = sum(item.role == "user" for item in history), digest(history)
    last = history[-1] if history else None

    def usage(output_tokens: int) -> Usage:
        return Usage(input_tokens=10 * (len(history) + 1), output_tokens=output_tokens)

    if tools and last and last.role == "user" and turn % TOOL_EVERY == 0:
        calls = tuple(
            FunctionCall(
                TOOL.name, json.dumps({"part": part, "history": seen}), f"call_{seen}_{part}"
            )
            for part in range(CALLS_PER_TURN)
        )
        return Answer(usage(10 * len(calls)), calls=calls)
    if spoken:
        speech = tuple(_speech(turn, seen, max(1, round(seconds / CHUNK_SECONDS))))
        return Answer(usage(len(speech)), speech=speech)
    length = _text_length(last.text if last else "")
    text = "".join(islice(_words(turn, seen), length))[:length]
    return Answer(usage(math.ceil(length / DELTA_CHARACTERS)), text=text)


def _text_length(request: str) -> int:
    is_number = request.isdecimal() and len(request) < 10
    return min(int(request), _MAX_TEXT_CHARACTERS) if is_number else _TEXT_CHARACTERS


def _words(turn: int, seen: str) -> Iterator[str]:
    yield f"{seen} "
    yield from (f"{word} " for word in islice(cycle(_WORDS), turn % len(_WORDS), None))


def _speech(turn: int, seen: str, chunks: int) -> Iterator[Audio]:
    words = _words(turn, seen)
    for index in range(chunks):
        word, within_word = divmod(index, _CHUNKS_PER_WORD)
        # The first two samples number the chunk, so that a lost or repeated chunk is visible.
        number = struct.pack("<HH", turn % 2**16, index % 2**16)
        data = number + _TONES[(turn + word) % len(_TONES)][len(number) :]
        yield Audio(data, FORMAT, "" if within_word else next(words))


class Script(Adapter):
    """Streams `answer`: `seconds` of speech in real time, or text with a `pause` between deltas."""

    capabilities = Capabilities(continues_responses=True)

    def __init__(self, seconds: float = ANSWER_SECONDS, pause: float = 0.02) -> None:
        if not CHUNK_SECONDS <= seconds <= 600:
            raise ValueError(f"seconds must be from {CHUNK_SECONDS} to 600, not {seconds}")
        if not 0 <= pause <= 10:
            raise ValueError(f"pause must be from 0 to 10, not {pause}")
        self._seconds = seconds
        self._pause = pause

    async def respond(self, context: ResponseContext) -> AsyncIterator[Chunk]:
        progress, loop = context.progress, asyncio.get_running_loop()
        for item in context.history:
            if item.audio and not item.text:
                yield InputTranscript(item.id, transcribe(item.audio.data))
        offered = context.tool_choice != "none" and any(t.name == TOOL.name for t in context.tools)
        spoken = "audio" in context.modalities
        whole = answer(context.history, tools=offered, spoken=spoken, seconds=self._seconds)
        # The release's `Progress` has no usage.
        counted = getattr(progress, "usage", Usage())
        if not (counted.input_tokens or progress.audio_bytes or progress.text or progress.calls):
            yield Usage(input_tokens=whole.usage.input_tokens)
        for call in whole.calls[len(progress.calls) :]:
            yield call
        started, interval = loop.time(), CHUNK_SECONDS if spoken else self._pause
        for index, chunk in enumerate(_unsent(whole, progress)):
            if index:
                await asyncio.sleep(started + index * interval - loop.time())
            yield chunk
        if not counted.output_tokens:
            yield Usage(output_tokens=whole.usage.output_tokens)


def _unsent(whole: Answer, progress: Progress) -> Iterator[Audio | Text]:
    yield from whole.speech[progress.audio_bytes // CHUNK_BYTES :]
    for start in range(len(progress.text), len(whole.text), DELTA_CHARACTERS):
        yield Text(whole.text[start : start + DELTA_CHARACTERS])
