"""Holds new sessions back while this process or its Redis cannot keep up with running calls.

Their capacity is not known in advance, so the guard samples the delay once per tick and blocks new
sessions when several recent ticks were late. It never delays a resume or a takeover.
"""

import asyncio
import math
import time
from collections import deque
from dataclasses import dataclass, field

import anyio
import structlog

from broker.monitoring.metrics import LAGGING, LOOP_LAG

_log = structlog.get_logger()

# The length of one audio frame. A caller does not hear a shorter delay.
DEFAULT_MAX_LAG = 0.02

_TICK = 0.05
_WINDOW_TICKS, _MIN_LATE_TICKS = 10, 4
# A tick is late if more than this share of its writes were late. A brief pause delays only a few.
_LATE_SHARE = 0.1
# After lag, admit no session for _BLOCK_TICKS. Then admit one every _ADMIT_EVERY ticks, until
# _LAG_TICKS have passed. Admission is gradual because a new call's load appears with a delay.
_BLOCK_TICKS, _LAG_TICKS, _ADMIT_EVERY = 20, 80, 5
# With fewer calls than this, load is not the cause of lag, so refusing sessions would not help.
_MIN_CALLS = 8


@dataclass
class _Tick:
    calls: set[str] = field(default_factory=set)
    writes: int = 0
    late_writes: int = 0
    is_late: bool = False


class OverloadGuard:
    def __init__(self, limit: float | None, *, has_metrics: bool = True) -> None:
        self._limit = limit or math.inf
        self._tick = _Tick()
        self._ticks: deque[_Tick] = deque(maxlen=_WINDOW_TICKS)
        self._since_lag = self._since_admission = _LAG_TICKS
        self._queue = asyncio.Lock()
        self._waiting = 0
        self._has_metrics = has_metrics
        if has_metrics:
            LAGGING.set_function(lambda: self.is_lagging)

    def note_writes(self, calls: list[str], delay: float) -> None:
        """Record one stored write for each of these sessions, delayed by up to `delay` seconds."""
        tick = self._tick
        tick.calls.update(calls)
        tick.writes += len(calls)
        if delay > self._limit:
            tick.late_writes += len(calls)

    async def watch(self) -> None:
        while True:
            due = time.monotonic() + _TICK
            await asyncio.sleep(_TICK)
            loop_lag = max(time.monotonic() - due, 0)
            if self._has_metrics:
                LOOP_LAG.observe(loop_lag)
            self.end_tick(loop_lag)

    def end_tick(self, loop_lag: float) -> None:
        """Finish a tick. A pause of any length is one tick, so it cannot block sessions alone."""
        tick, self._tick = self._tick, _Tick()
        tick.is_late = loop_lag > self._limit or tick.late_writes > tick.writes * _LATE_SHARE
        self._since_lag += 1
        self._since_admission += 1
        if self._since_lag == _BLOCK_TICKS:
            # Forget the old lag, so that the next admitted call does not trigger the guard again.
            self._ticks.clear()
        # Skip a tick without writes. It may only mean that one batch is taking several ticks.
        if tick.writes:
            self._ticks.append(tick)
            self._detect_lag()

    def _detect_lag(self) -> None:
        if sum(tick.is_late for tick in self._ticks) < _MIN_LATE_TICKS:
            return
        if (calls := len(set().union(*(tick.calls for tick in self._ticks)))) >= _MIN_CALLS:
            if not self.is_lagging:
                _log.warning("lagging, so new sessions must wait", calls=calls)
            self._since_lag = 0

    @property
    def is_lagging(self) -> bool:
        return self._since_lag < _LAG_TICKS

    def admits_one(self) -> bool:
        """Return whether a new session may start now. If so, count it as admitted."""
        is_too_soon = self._since_lag < _BLOCK_TICKS or self._since_admission < _ADMIT_EVERY
        if self.is_lagging and is_too_soon:
            return False
        self._since_admission = 0
        return True

    async def admits_within(self, seconds: float, max_waiting: int) -> bool:
        """Queue for admission. Return `False` on a timeout, or if the queue is full."""
        if self._waiting >= max_waiting:
            return False
        self._waiting += 1
        try:
            with anyio.move_on_after(seconds):
                async with self._queue:
                    while not self.admits_one():
                        await asyncio.sleep(_TICK)
                    return True
            return False
        finally:
            self._waiting -= 1
