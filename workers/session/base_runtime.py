"""What the runtimes of a call and of a pool session have in common."""

import asyncio
from abc import ABC, abstractmethod
from contextlib import suppress
from functools import partial
from typing import Literal

import structlog

from broker import Loss
from broker.concurrency.background_tasks import Job
from broker.concurrency.backoff import Backoff
from broker.sessions.claim import Claim
from stayline import Adapter, Session, StaylineError
from workers.session import caches
from workers.session.hooks import overrides
from workers.session.watchdog import Watchdog

_log = structlog.get_logger()

Blame = Literal["hung", "crashed"] | None

STOP_TIMEOUT = 0.5


class BaseRuntime(ABC):
    """Uses plain tasks, because a task group would hang on an adapter that ignores cancellation."""

    def __init__(
        self, adapter: Adapter, watchdog: Watchdog, claim: Claim, max_cache_size: int
    ) -> None:
        self.claim = claim
        self._adapter = adapter
        self._watchdog = watchdog
        self._max_cache_size = max_cache_size if overrides(adapter, "export_cache") else 0
        self._lost: asyncio.Future[Loss] = asyncio.get_running_loop().create_future()
        self._log = _log.bind(session=claim.session_id, term=claim.fence.number)
        self._saving: list[asyncio.Task[None]] = []

    @property
    @abstractmethod
    def can_move_seamlessly(self) -> bool: ...

    @property
    @abstractmethod
    def backlog(self) -> int:
        """The bytes of commands that wait to be applied."""

    @abstractmethod
    async def run(self) -> None:
        """Wait until the session has left this worker and the adapter has freed its state."""

    @abstractmethod
    async def hand_over(self, cache_timeout: float) -> None:
        """Stop, store a fresh checkpoint, and put the session at the head of its queue."""

    @abstractmethod
    def _halt(self) -> list[asyncio.Task[None]]:
        """Stop all work, and return the tasks that may still be running."""

    @abstractmethod
    async def _store_checkpoint(self) -> None: ...

    async def give_up(self, blame: Blame) -> None:
        """Release the session without calling the adapter, which has hung or died."""
        self._halt()
        await self._store_checkpoint()
        with suppress(StaylineError):
            if blame == "hung":
                await self.claim.give_up_as_hung(self._watchdog.timeout)
            else:
                await (self.claim.give_up_as_crashed() if blame else self.claim.let_go())

    def _note_leaving(self, loss: Loss) -> str:
        """Log and return the reason for `CloseContext`."""
        reason = "moved" if loss.kind in ("replaced", "dropped") else loss.reason
        self._log.info("session left", reason=reason)
        return reason

    async def _send_cache(self, session: Session, timeout: float) -> None:
        cache, size = self.claim.cache, self._max_cache_size
        send = partial(caches.send_cache, self._adapter, session, cache, size, timeout)
        await self._save(send, timeout + STOP_TIMEOUT)

    async def _save(self, saving: Job, timeout: float) -> None:
        if self.claim.loss is None:
            self._saving.append(asyncio.create_task(self.claim.guarded(saving)))
            await asyncio.wait(self._saving[-1:], timeout=timeout)

    async def _end(self, reason: str, *, is_hang_up: bool = False) -> None:
        await self.claim.flush()
        backoff = Backoff()
        while self.claim.loss is None:
            try:
                return await self.claim.end(reason, hangup=is_hang_up)
            except StaylineError as error:
                if not error.retryable:
                    raise
            await backoff.wait()
