"""The `parrot` adapter. It repeats the caller's last turn, as text or as real-time audio."""

import asyncio
from collections.abc import AsyncIterator

from stayline import Adapter, Audio, Capabilities, Chunk, ResponseContext, Text

_DELTA_SECONDS = 0.1


class Parrot(Adapter):
    capabilities = Capabilities(continues_responses=True, settings=())

    async def respond(self, context: ResponseContext) -> AsyncIterator[Chunk]:
        turn = next((item for item in reversed(context.history) if item.role == "user"), None)
        if turn is None:
            return
        if turn.audio is None:
            yield Text(turn.text.removeprefix(context.progress.text))
            return
        format, loop = turn.audio.format, asyncio.get_running_loop()
        started = loop.time()
        rest = Audio(turn.audio.data[context.progress.audio_bytes :], format)
        for index, frame in enumerate(rest.frames(_DELTA_SECONDS)):
            await asyncio.sleep(started + index * _DELTA_SECONDS - loop.time())
            yield Audio(frame, format)
