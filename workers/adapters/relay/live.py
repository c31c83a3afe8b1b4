"""Passes a caller's input on while the upstream's answer is awaited."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator
from itertools import takewhile

from stayline import Audio, Chunk, Item
from workers.adapters.relay.mirror import Mirror
from workers.adapters.relay.wire import FORMAT

_MOST_PENDING = 8
_MOST_KEPT_BYTES = FORMAT.byte_count(10)


class LiveInput:
    """That of one response. The latest is kept, for a new upstream session to hear again."""

    def __init__(self, input: AsyncIterator[Audio | Item], earlier: bytes) -> None:
        self._pending: deque[Audio | Item] = deque()
        self._kept: deque[Audio | Item] = deque()
        self._kept_bytes = 0
        if earlier:
            self._pending.extend(Audio(data, FORMAT) for data in Audio(earlier, FORMAT).frames(1))
        self._arrived, self._room = asyncio.Event(), asyncio.Event()
        self._reading = asyncio.create_task(self._read(input))

    def stop(self) -> None:
        self._reading.cancel()

    @property
    def utterance(self) -> bytes:
        """The audio since the last item."""
        newest_first = reversed([*self._kept, *self._pending])
        frames = list(takewhile(lambda input: isinstance(input, Audio), newest_first))
        return b"".join(frame.data for frame in reversed(frames) if isinstance(frame, Audio))

    async def _read(self, inputs: AsyncIterator[Audio | Item]) -> None:
        async for input in inputs:
            self._pending.append(input)
            self._arrived.set()
            while len(self._pending) >= _MOST_PENDING:
                self._room.clear()
                await self._room.wait()
        self._arrived.set()

    async def during(self, answer: AsyncGenerator[Chunk], mirror: Mirror) -> AsyncGenerator[Chunk]:
        forwarding = asyncio.create_task(self._forward(mirror))
        coming = asyncio.ensure_future(anext(answer, None))
        try:
            while True:
                await asyncio.wait([coming, forwarding], return_when=asyncio.FIRST_COMPLETED)
                if not coming.done():
                    forwarding.result()
                    # The session is closing, which waits only for an answer that is under way.
                    if not mirror.is_responding:
                        return
                if (chunk := await coming) is None:
                    break
                yield chunk
                coming = asyncio.ensure_future(anext(answer, None))
            # What this response has taken, no other will be given.
            self.stop()
            await asyncio.wait([self._reading])
            self._arrived.set()
            await forwarding
        finally:
            coming.cancel()
            forwarding.cancel()
            await asyncio.gather(coming, forwarding, return_exceptions=True)
            await answer.aclose()

    async def _forward(self, mirror: Mirror) -> None:
        for again in list(self._kept):
            await _pass_on(mirror, again)
        while self._pending or not self._reading.done():
            if self._pending:
                self._keep(input := self._pending.popleft())
                self._room.set()
                await _pass_on(mirror, input)
            else:
                self._arrived.clear()
                await self._arrived.wait()

    def _keep(self, input: Audio | Item) -> None:
        self._kept.append(input)
        self._kept_bytes += _size(input)
        while self._kept_bytes > _MOST_KEPT_BYTES:
            self._kept_bytes -= _size(self._kept.popleft())


async def _pass_on(mirror: Mirror, input: Audio | Item) -> None:
    if isinstance(input, Audio):
        await mirror.append(input)
    elif input.modality == "audio" and input.audio is None:
        await mirror.commit(input, respond=True)
    elif not mirror.knows(input):
        await mirror.add(input)
        if input.role in ("user", "tool"):
            await mirror.ask()


def _size(input: Audio | Item) -> int:
    return len(input.data if isinstance(input, Audio) else input.text) or 1
