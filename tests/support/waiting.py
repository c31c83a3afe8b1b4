"""Waits on conditions. A limit here only turns a hang into a failure that says what was awaited."""

import asyncio
import inspect
import time

PATIENCE = 30


async def until(condition, patience=PATIENCE):
    """Returns the condition's first true value. It may be a plain or an async function."""
    deadline = time.monotonic() + patience
    while True:
        value = condition()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        assert time.monotonic() < deadline, f"Never true: {inspect.getsource(condition).strip()}"
        await asyncio.sleep(0.01)


async def lease_where(store, session_id, **wanted):
    """Returns the lease once its fields have these values."""

    async def matches():
        nonlocal lease
        lease = await store.lease(session_id)
        return all(getattr(lease, name) == value for name, value in wanted.items())

    lease = None
    try:
        await until(matches)
    except AssertionError:
        raise AssertionError(f"Never {wanted}: {lease}") from None
    return lease


async def redis_time(store):
    seconds, microseconds = map(int, await store.command("TIME"))
    return seconds + microseconds / 1e6


async def outlast(store, seconds):
    """Let so much of Redis's time pass, to show that a deadline of that length does not strike."""
    end = await redis_time(store) + seconds

    async def passed():
        return await redis_time(store) > end

    await until(passed, seconds + PATIENCE)
