"""Holds a caller's input back while the worker is far behind."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import anyio

from broker import Attachment
from stayline import StaylineError

MAX_BACKLOG = 16 * 2**20

_TICK = 0.5


async def wait_for_worker(
    attachment: Attachment, timeout: float, keep_alive: Callable[[], None]
) -> None:
    """Wait until the worker has caught up, and end the session if it never does.

    The caller is not being read meanwhile, so `keep_alive` must keep it from timing out.
    """
    waited = 0.0
    while attachment.backlog >= MAX_BACKLOG and attachment.loss is None:
        lease_before = attachment.lease
        with anyio.move_on_after(_TICK):
            return await attachment.wait_under(MAX_BACKLOG)
        keep_alive()
        redis_answered = attachment.lease is not lease_before
        if redis_answered and attachment.lease.worker is not None:
            waited += _TICK
        if waited >= timeout:
            with suppress(StaylineError):
                await attachment.end("input_backpressure")
    # The lease is lost. Stop reading, and wait to be cancelled after the last events are sent.
    if attachment.loss is not None:
        await asyncio.Event().wait()
