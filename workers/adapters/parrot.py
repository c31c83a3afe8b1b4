"""Answers each turn with the turn itself: speech in real time, or text."""

import asyncio
from collections.abc import AsyncIterator

from stayline import Adapter, Audio, Capabilities, Chunk, ResponseContext, Text

_DELTA_SECONDS = 0.1


class Parrot(Adapter):
    capabilities = Capabilities(continues_responses=True)

    async def respond(self, context: ResponseContext) -> AsyncIterator[Chunk]:
        said = next((item for item in reversed(context.history) if item.role == "user"), None)
        if said is None:
            return
        if said.audio is None:
            yield Text(said.text.removeprefix(context.progress.text))
            return
        format, loop = said.audio.format, asyncio.get_running_loop()
        began = loop.time()
        rest = Audio(said.audio.data[context.progress.audio_bytes :], format)
        for index, frame in enumerate(rest.frames(_DELTA_SECONDS)):
            await asyncio.sleep(began + index * _DELTA_SECONDS - loop.time())
            yield Audio(frame, format)
