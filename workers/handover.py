"""Moves a worker's sessions to other workers, a few at a time so that each pause is short."""

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import anyio

from broker import Store
from stayline import StaylineError
from workers.session import caches
from workers.session.base_runtime import BaseRuntime
from workers.slots import Slots

_MAX_PARALLEL_MOVES = 4
_CLAIM_TIMEOUT = 0.5
# How long to let a response finish, if the adapter cannot continue it on another worker.
_RESPONSE_TIMEOUT = 5.0
_FINAL_TIMEOUT = 3.0
_FINAL_CACHE_TIMEOUT = 1.0
_POLL = 0.05


class Handover:
    def __init__(self, slots: Slots, store: Store) -> None:
        self._moved = self._left_waiting = 0
        self._is_finishing = False
        self._moves: dict[BaseRuntime, asyncio.Task[bool]] = {}
        self._slots = slots
        self._store = store

    @property
    def summary(self) -> str:
        waiting = f" and left {self._left_waiting} without a worker" if self._left_waiting else ""
        return f"moved {self._moved} session(s){waiting}"

    async def run(
        self, deadline: Callable[[], float], on_no_free_slots: Callable[[], None]
    ) -> None:
        """Move every session. Any that remain at the deadline go back to the queue."""
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._move_all, on_no_free_slots, tasks.cancel_scope)
            while anyio.current_time() < deadline():
                await asyncio.sleep(_POLL)
            tasks.cancel_scope.cancel()
        self._is_finishing = True
        with anyio.move_on_after(_FINAL_TIMEOUT):
            await self._slots.wait_for_claims()
            held = self._held()
            # A move that is still running counts its own session.
            self._left_waiting += sum(runtime not in self._moves for runtime in held)
            rest = (_hand_over(runtime, _FINAL_CACHE_TIMEOUT) for runtime in held)
            await asyncio.gather(*self._moves.values(), *rest)
            await self.wait_until_freed()

    async def wait_until_freed(self) -> None:
        while self._slots.runtimes:
            await asyncio.sleep(_POLL)

    def _held(self) -> list[BaseRuntime]:
        return [runtime for runtime in self._slots.runtimes if runtime.claim.loss is None]

    async def _move_all(
        self, on_no_free_slots: Callable[[], None], done: anyio.CancelScope
    ) -> None:
        await self._slots.wait_for_claims()
        wait_until = math.inf
        while held := self._held():
            free_slots = 0
            with suppress(StaylineError):
                free_slots = (await self._slots.poll_queue()).free_slots
            if free_slots <= 0:
                on_no_free_slots()
            else:
                wait_until = min(wait_until, anyio.current_time() + _RESPONSE_TIMEOUT)
            may_wait = anyio.current_time() < wait_until
            movable = [runtime for runtime in held if runtime.can_move_seamlessly or not may_wait]
            moving = movable[: max(min(free_slots, _MAX_PARALLEL_MOVES), 0)]
            self._moves = {runtime: asyncio.create_task(self._move(runtime)) for runtime in moving}
            # Shield the moves: a cancelled move would leave its session stopped but still held.
            moved = [await asyncio.shield(move) for move in self._moves.values()]
            self._moves = {}
            if not any(moved):
                await asyncio.sleep(_POLL)
        done.cancel()

    async def _move(self, runtime: BaseRuntime) -> bool:
        if runtime.claim.loss is not None:
            return False
        session_id = runtime.claim.session_id
        await _hand_over(runtime, caches.TIMEOUT)
        with anyio.move_on_after(_CLAIM_TIMEOUT), suppress(StaylineError):
            while (await self._store.lease(session_id)).state == "queued":
                await asyncio.sleep(0.005)
            self._moved += 1
            return True
        # No worker claimed the session, perhaps because the other workers are draining too.
        if self._is_finishing:
            self._left_waiting += 1
        else:
            await self._slots.reclaim(session_id)
        return False


async def _hand_over(runtime: BaseRuntime, cache_timeout: float) -> None:
    await runtime.claim.guarded(partial(runtime.hand_over, cache_timeout))
