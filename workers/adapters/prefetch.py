"""Runs a generator in a background task, so that a busy consumer does not pause the generator."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import TypeVar

from stayline import Chunk, Text

_T = TypeVar("_T")


def with_heartbeat(chunks: AsyncGenerator[Chunk], step_timeout: float) -> AsyncGenerator[Chunk]:
    """Add empty chunks while a response waits, so the watchdog does not treat the wait as a hang.

    The response must enforce its own timeouts.
    """
    return prefetch(chunks, limit=1, heartbeat=(heartbeat_seconds(step_timeout), Text("")))


def heartbeat_seconds(step_timeout: float) -> float:
    return min(step_timeout / 4, 1)


async def prefetch(
    source: AsyncGenerator[_T], *, limit: int = 0, heartbeat: tuple[float, _T] | None = None
) -> AsyncGenerator[_T]:
    """Yield the items of `source`, buffering up to `limit` of them. A limit of 0 means no limit.

    `heartbeat` is `(seconds, item)`. That item is yielded whenever `source` is idle for that long.
    """
    queue: asyncio.Queue[tuple[_T] | Exception | None] = asyncio.Queue(limit)

    async def produce() -> None:
        try:
            async with aclosing(source):
                async for item in source:
                    await queue.put((item,))
        except Exception as error:
            await queue.put(error)
        else:
            await queue.put(None)

    producer = asyncio.create_task(produce())
    try:
        while True:
            try:
                async with asyncio.timeout(heartbeat and heartbeat[0]):
                    entry = await queue.get()
            except TimeoutError:
                entry = heartbeat and heartbeat[1:]
            if entry is None:
                return
            if isinstance(entry, Exception):
                raise entry
            yield entry[0]
    finally:
        producer.cancel()
        await asyncio.wait([producer])
