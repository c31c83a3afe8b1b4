"""A model in two parts: an adapter that turns text into pitches, and a pool that plays them.

stayline worker --adapter examples/split_model.py:Vocoder --admin-port 9082
stayline worker --adapter examples/split_model.py:Singer
"""

from collections.abc import AsyncIterator
from contextlib import aclosing

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from stayline import (
    Adapter,
    Audio,
    AudioFormat,
    Capabilities,
    PoolAdapter,
    RequestContext,
    ResponseContext,
)
from stayline.engine import pack, unpack

FORMAT = AudioFormat("pcm_f32le", 24_000)
TIMES = np.arange(2400) / FORMAT.sample_rate


class Notes(Struct):
    pitches: NDArray[np.float64]


def synthesize(pitch: float) -> bytes:
    return (0.2 * np.sin(2 * np.pi * pitch * TIMES)).astype(np.float32).tobytes()


class Vocoder(PoolAdapter):
    async def handle(self, context: RequestContext) -> AsyncIterator[bytes]:
        for pitch in unpack(context.payload, Notes).pitches:
            yield synthesize(pitch)


class Singer(Adapter):
    capabilities = Capabilities(input_modalities=("text",), output_modalities=("audio",))

    async def respond(self, context: ResponseContext) -> AsyncIterator[Audio]:
        text = context.history[-1].text if context.history else ""
        pitches = np.array([220 * 2 ** (ord(letter) % 24 / 12) for letter in text[:100]])
        outputs = context.session.pool("vocoder").request(pack(Notes(pitches)))
        async with aclosing(outputs):
            async for samples in outputs:
                yield Audio(samples, FORMAT)
