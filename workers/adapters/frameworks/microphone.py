"""Passes the caller's audio to a bot, at a speed that the bot can follow.

The frameworks expect live audio, and queue any amount of it. So a recording, or the audio that a
takeover replays, is slowed down.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable

from stayline import Audio

_MAX_SPEED = 8
_MAX_FRAME_SECONDS = 0.1
_MAX_WAITING_SECONDS = 60


class Microphone:
    def __init__(self) -> None:
        self._frames: asyncio.Queue[Audio] = asyncio.Queue()
        self._waiting_seconds = 0.0

    def add(self, audio: Audio) -> None:
        self._waiting_seconds += audio.seconds
        for data in audio.frames(_MAX_FRAME_SECONDS):
            self._frames.put_nowait(Audio(data, audio.format))

    async def wait_for_room(self) -> None:
        while self._waiting_seconds > _MAX_WAITING_SECONDS:
            await asyncio.sleep(_MAX_FRAME_SECONDS)

    async def wait_until_heard(self) -> None:
        await self._frames.join()

    async def run(self, hear: Callable[[Audio], Awaitable[None]]) -> None:
        next_at = 0.0
        while True:
            frame = await self._frames.get()
            if (wait := next_at - time.monotonic()) > 0:
                await asyncio.sleep(wait)
            next_at = time.monotonic() + frame.seconds / _MAX_SPEED
            await hear(frame)
            self._waiting_seconds -= frame.seconds
            self._frames.task_done()
