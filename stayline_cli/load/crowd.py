"""Many callers on one fixed schedule."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

import anyio

from stayline_cli.load.caller import FRAME_SECONDS, Caller
from stayline_cli.load.tally import Tally

# Real callers are not in step, so each speaks on one of the frame's milliseconds.
_BEATS = 20
_BEAT_SECONDS = FRAME_SECONDS / _BEATS
_HANG_UP_PATIENCE = 5.0


class Crowd:
    def __init__(self, new_caller: Callable[[int], Caller]) -> None:
        self.callers: list[Caller] = []
        """Those who got a session."""
        self.refused: list[Caller] = []
        self.round_trips = Tally()
        self.own_delays = Tally()
        """How late this process was with its sending. The round trips include that."""
        self._new_caller = new_caller
        self._tasks: list[asyncio.Task[None]] = []
        self._beats: list[list[Caller]] = [[] for _ in range(_BEATS)]
        self._began, self._beat = time.monotonic(), 0
        self._timer: asyncio.TimerHandle | None = None

    async def admit(self, count: int, *, per_second: float, silent: bool = False) -> None:
        """Returns once each of so many more callers has a session, or has been refused."""
        began = time.monotonic()
        async with asyncio.TaskGroup() as arrivals:
            for index in range(count):
                await asyncio.sleep(began + index / per_second - time.monotonic())
                arrivals.create_task(self._admit_one(silent))

    async def _admit_one(self, silent: bool) -> None:
        caller = self._new_caller(len(self._tasks))
        self._tasks.append(task := asyncio.create_task(caller.run()))
        await asyncio.wait([caller.opened, task], return_when=asyncio.FIRST_COMPLETED)
        if not caller.opened.done():
            task.result()
            return self.refused.append(caller)
        caller.round_trips = self.round_trips
        self.callers.append(caller)
        if not silent:
            self.give_voice(caller)

    def give_voice(self, caller: Caller) -> None:
        # Seven and twenty have no common factor, so even a few callers are well spread.
        self._beats[sum(map(len, self._beats)) * 7 % _BEATS].append(caller)
        if self._timer is None:
            self._began = time.monotonic()
            self._keep_time()

    def count_afresh(self) -> None:
        self.round_trips, self.own_delays = Tally(), Tally()
        for caller in self.callers:
            caller.round_trips, caller.longest_silence = self.round_trips, 0

    def _keep_time(self) -> None:
        # Only what is due now, or a generator that is behind would never read.
        now = time.monotonic()
        while (due := self._began + self._beat * _BEAT_SECONDS) <= now:
            if callers := self._beats[self._beat % _BEATS]:
                for caller in callers:
                    if caller.failure is None:
                        caller.speak(due)
                self.own_delays.add(time.monotonic() - due)
            self._beat += 1
        wait = max(due - time.monotonic(), _BEAT_SECONDS)
        self._timer = asyncio.get_running_loop().call_later(wait, self._keep_time)

    async def fall_silent(self, patience: float) -> int:
        """Stop speaking, and return how many frames have not come back within so long."""
        if self._timer is not None:
            self._timer.cancel()
        with anyio.move_on_after(patience):
            while any(caller.is_waiting for caller in self.callers):
                await asyncio.sleep(FRAME_SECONDS)
        for caller in self.callers:
            if caller.is_waiting:
                caller.stop_waiting()
        return sum(caller.spoken - caller.heard for caller in self.callers)

    async def _leave(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        for caller in self.callers:
            caller.hang_up()
        with suppress(ValueError):
            await asyncio.wait(self._tasks, timeout=_HANG_UP_PATIENCE)
        for task in self._tasks:
            task.cancel()


@asynccontextmanager
async def gathering(new_caller: Callable[[int], Caller]) -> AsyncIterator[Crowd]:
    """Leaving the block hangs every call up."""
    crowd = Crowd(new_caller)
    try:
        yield crowd
    finally:
        with anyio.CancelScope(shield=True):
            await crowd._leave()
