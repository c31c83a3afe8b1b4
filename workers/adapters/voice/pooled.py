"""Stages that run in a pool. Each object serves one call. `stage_pools.py` is the other side."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from stayline import Audio, Pool, StaylineError
from workers.adapters.voice.stages import (
    BrokenStream,
    CallStart,
    Chat,
    LastPiece,
    Phrase,
    Piece,
    Question,
    Speaker,
    Speech,
    Stage,
    Transcriber,
)


class Spoken(Struct):
    audio: Audio
    streams: bool


_decode_piece = msgspec.msgpack.Decoder(Piece | CallStart | LastPiece).decode
_decode_spoken = msgspec.msgpack.Decoder(Spoken).decode


class _PooledStage(Stage):
    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    async def stop(self) -> int:
        return 0

    async def _ask(self, payload: bytes, decode: Any) -> AsyncGenerator[Any]:
        has_output = False
        try:
            async with aclosing(self._pool.request(payload)) as outputs:
                async for output in outputs:
                    has_output = True
                    yield decode(output)
        except StaylineError as error:
            if has_output and error.retryable:
                raise BrokenStream(error.code, error.message, retryable=True) from None
            raise


class PooledTranscriber(_PooledStage, Transcriber):
    def transcribe(self, speech: Speech) -> AsyncGenerator[str]:
        return self._ask(msgspec.msgpack.encode(speech), bytes.decode)


class PooledChat(_PooledStage, Chat):
    async def generate(self, question: Question) -> AsyncGenerator[Piece]:
        history = [replace(item, audio=None) for item in question.history]
        # MessagePack cannot hold every number that a tool's schema may have.
        payload = msgspec.json.encode(replace(question, history=history))
        async with aclosing(self._ask(payload, _decode_piece)) as pieces:
            async for piece in pieces:
                yield piece
                # The answer is whole, so a failure from here on must not make it start again.
                if isinstance(piece, LastPiece):
                    return


class PooledSpeaker(_PooledStage, Speaker):
    streams = True
    """True until the pool's first output tells."""

    async def speak(self, phrase: Phrase) -> AsyncGenerator[Audio]:
        async with aclosing(self._ask(msgspec.msgpack.encode(phrase), _decode_spoken)) as chunks:
            async for chunk in chunks:
                self.streams = chunk.streams
                yield chunk.audio
