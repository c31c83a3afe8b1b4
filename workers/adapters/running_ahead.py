"""Lets a generator work on while its reader is busy or waiting."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import TypeVar

from stayline import Chunk, Text

_T = TypeVar("_T")


def with_signs_of_life(chunks: AsyncGenerator[Chunk], step_timeout: float) -> AsyncGenerator[Chunk]:
    """For a response that keeps its own time, and whose waits must not count as a hang."""
    return running_ahead(chunks, most=1, meanwhile=(min(step_timeout / 4, 1), Text("")))


async def running_ahead(
    source: AsyncGenerator[_T], *, most: int = 0, meanwhile: tuple[float, _T] | None = None
) -> AsyncGenerator[_T]:
    """Runs the source in a task, by `most` items ahead or without a bound.

    `meanwhile` is an interval, and what to yield after each one in which nothing has come.
    """
    ready: asyncio.Queue[tuple[_T] | Exception | None] = asyncio.Queue(most)

    async def run() -> None:
        try:
            async with aclosing(source):
                async for item in source:
                    await ready.put((item,))
        except Exception as error:
            await ready.put(error)
        else:
            await ready.put(None)

    running = asyncio.create_task(run())
    try:
        while True:
            try:
                async with asyncio.timeout(meanwhile and meanwhile[0]):
                    entry = await ready.get()
            except TimeoutError:
                entry = meanwhile and meanwhile[1:]
            if entry is None:
                return
            if isinstance(entry, Exception):
                raise entry
            yield entry[0]
    finally:
        running.cancel()
        await asyncio.wait([running])
