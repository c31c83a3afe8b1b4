"""Keeps `sys.exit()` in one bot's task from stopping the event loop, and with it every call."""

import asyncio
from collections.abc import Callable, Coroutine
from contextvars import ContextVar
from typing import Any

on_exit: ContextVar[Callable[[SystemExit], None] | None] = ContextVar("on_exit", default=None)
"""If set, a task that is started from here passes its `SystemExit` to this function."""


def catch_exits() -> None:
    asyncio.get_running_loop().set_task_factory(_new_task)


def _new_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
    if (handler := on_exit.get()) is None:
        return asyncio.Task(coroutine, loop=loop, **options)
    task = asyncio.Task(_without_exit(coroutine, handler), loop=loop, **options)
    # A task that is cancelled before its first step would leave the coroutine unawaited.
    task.add_done_callback(lambda _: coroutine.close())
    return task


async def _without_exit(
    coroutine: Coroutine[Any, Any, Any], handler: Callable[[SystemExit], None]
) -> Any:
    try:
        return await coroutine
    except SystemExit as error:
        handler(error)
        raise RuntimeError("The bot called sys.exit") from None
