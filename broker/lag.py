"""How far this process is behind its calls, and whether it can afford another.

Slots count what a model can hold. Nothing says beforehand how many frames a process or its Redis
can carry, so that is found by watching: each tick is late or not, and a run of late ones shuts
the door to new sessions. Resumes and takeovers never come through here.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import Sized

import anyio
import structlog

from broker.metrics import LAGGING, LOOP_LAG

_log = structlog.get_logger()

_TICK = 0.05
_JUDGED, _TOO_MANY_LATE = 10, 4
# In ticks. The load of a new call shows only a moment later, so the door opens by degrees.
_SHUT_FOR, _AJAR_FOR, _ONE_EVERY = 20, 80, 5
# With fewer, their number is not the cause, and turning callers away would not help them.
_FEWEST_SESSIONS = 8


class Lag:
    def __init__(self, limit: float | None, sessions: Sized) -> None:
        self._limit = limit or math.inf
        self._sessions = sessions
        self._worst_write: float | None = None
        self._late: deque[bool] = deque(maxlen=_JUDGED)
        self._since_lag = self._since_admission = _AJAR_FOR
        self._turn = asyncio.Lock()
        self._waiting = 0
        LAGGING.set_function(lambda: self.is_lagging)

    def note_write(self, delay: float) -> None:
        """Only a tick with a running call's write can be late. Opens alone hurt nobody."""
        self._worst_write = max(delay, self._worst_write or 0)

    async def watch(self) -> None:
        while True:
            due = time.monotonic() + _TICK
            await asyncio.sleep(_TICK)
            LOOP_LAG.observe(overslept := max(time.monotonic() - due, 0))
            write, self._worst_write = self._worst_write, None
            self._judge(0 if write is None else max(write, overslept))

    def _judge(self, delay: float) -> None:
        # A long delay was there through all the ticks that it took.
        self._late.extend([True] * math.ceil(delay / _TICK) if delay > self._limit else [False])
        self._since_lag += 1
        self._since_admission += 1
        if sum(self._late) >= _TOO_MANY_LATE and len(self._sessions) >= _FEWEST_SESSIONS:
            if not self.is_lagging:
                _log.warning("lagging, so new sessions must wait", sessions=len(self._sessions))
            self._since_lag = 0

    @property
    def is_lagging(self) -> bool:
        return self._since_lag < _AJAR_FOR

    def admits_one(self) -> bool:
        """Whether a new session may come in now. If so, it is counted as having come."""
        if self.is_lagging and (self._since_lag < _SHUT_FOR or self._since_admission < _ONE_EVERY):
            return False
        self._since_admission = 0
        return True

    async def admits_within(self, seconds: float, most_waiting: int) -> bool:
        """First come, first served."""
        if self._waiting >= most_waiting:
            return False
        self._waiting += 1
        try:
            with anyio.move_on_after(seconds):
                async with self._turn:
                    while not self.admits_one():
                        await asyncio.sleep(_TICK)
                    return True
            return False
        finally:
            self._waiting -= 1
