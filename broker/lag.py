"""How late this process's event loop runs."""

import asyncio
import time

from broker.metrics import LOOP_LAG

_INTERVAL = 0.05


async def watch_lag() -> None:
    while True:
        due = time.monotonic() + _INTERVAL
        await asyncio.sleep(_INTERVAL)
        LOOP_LAG.observe(max(time.monotonic() - due, 0))
