"""Adapters that yield many kinds of chunk, slowly enough that a test can interrupt them."""

import asyncio
import random

import numpy as np

from stayline import (
    Adapter,
    Audio,
    AudioFormat,
    Capabilities,
    FunctionCall,
    InputTranscript,
    StaylineError,
    Text,
    Usage,
)


class Chatty(Adapter):
    async def respond(self, context):
        chunks = [InputTranscript(item.id, "heard") for item in context.history if item.audio]
        chunks += [FunctionCall(tool.name) for tool in context.tools[:2]]
        chunks += [Audio(bytes(960), AudioFormat("pcm16", 16_000), "Some words. "), Text("more")]
        for chunk in chunks:
            yield chunk
            await asyncio.sleep(0.002)


class Eager(Chatty):
    capabilities = Capabilities(proactive=True, input_format=AudioFormat("pcm_f32le", 16_000))

    async def respond(self, context):
        async for input in context.input:
            if not isinstance(input, Audio):
                return
            yield Audio(input.data, input.format, "word ")

    async def snapshot(self, context):
        return b"state"

    async def restore(self, context):
        pass


class Erratic(Adapter):
    """Echoes if the session's instructions are `exact`. Other sessions get random `ODD_CHUNKS`."""

    capabilities = Capabilities(proactive=True, continues_responses=True)

    async def should_respond(self, context):
        return isinstance(context.input, Audio)

    async def respond(self, context):
        if context.instructions == "exact":
            async for input in context.input:
                if not isinstance(input, Audio):
                    return
                yield input
        rng = random.Random(len(context.history) + len(context.instructions))
        async for _ in context.input:
            if isinstance(chunk := rng.choice(ODD_CHUNKS), BaseException):
                raise chunk
            yield chunk


ODD_CHUNKS = [
    FunctionCall(np.str_("book"), "{}"),
    FunctionCall("", "not JSON", "\0"),
    FunctionCall(None),
    Text(np.str_("word")),
    Text("\ud83d"),
    Text("x" * 10_000),
    Text(b"bytes"),
    Audio(np.bytes_(b"aaaa"), AudioFormat("pcm_f32le", 44_100), np.str_("word")),
    Audio(b"\xff" * 400, AudioFormat("pcm_f32le", 8000)),
    Audio(b"a", AudioFormat("g711_alaw", 1)),
    Audio(b"odd", AudioFormat()),
    Audio(b"", AudioFormat(), "only words"),
    Audio(np.zeros(4), AudioFormat()),
    Audio(b"aa", None),
    InputTranscript("no such item", "words"),
    InputTranscript([], "words"),
    Usage(input_tokens=-1, output_tokens=10**30),
    Usage(input_tokens=np.int64(1)),
    None,
    "a bare string",
    SystemExit(3),
    ValueError("\ud83d"),
    StaylineError(np.str_("code"), b"message"),
    asyncio.CancelledError(),
]
