"""Claims sessions from the model's queue while this worker has free slots, and runs them."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

import structlog
from anyio.abc import TaskGroup

from broker import Broker
from broker.concurrency.backoff import Backoff
from broker.monitoring.metrics import BACKLOG
from broker.sessions.claim import Claim
from broker.sessions.model_queue import ModelQueue, Offer
from stayline import StaylineError
from workers.metrics import CLAIMS, QUEUE_WAIT, SESSIONS, SLOTS
from workers.session.base_runtime import BaseRuntime

_log = structlog.get_logger()


class Slots:
    """A session occupies a slot from its claim until the adapter has freed its state."""

    def __init__(
        self,
        broker: Broker,
        new_runtime: Callable[[Claim], BaseRuntime],
        tasks: TaskGroup,
        count: int,
        *,
        is_turn_based: bool,
    ) -> None:
        assert broker.queue is not None, "only a worker has slots"
        self.runtimes: list[BaseRuntime] = []
        self.queue: ModelQueue = broker.queue
        self._broker = broker
        self._new_runtime = new_runtime
        self._tasks = tasks
        self._count = count
        self._is_turn_based = is_turn_based
        self._open = False
        self._claiming = asyncio.Lock()
        self._probation: dict[BaseRuntime, float] = {}
        SLOTS.set(count)
        BACKLOG.labels("model").set_function(lambda: sum(r.backlog for r in self.runtimes))

    def set_open(self, is_open: bool) -> None:
        self._open = is_open
        self.queue.wake()

    async def poll_queue(self) -> Offer:
        """Report this worker's load, and return the queued sessions that it may claim."""
        return await self.queue.look(len(self.runtimes), self._count if self._open else 0)

    async def wait_for_claims(self) -> None:
        """Wait for any claims that are in progress."""
        async with self._claiming:
            pass

    async def run(self) -> None:
        backoff = Backoff()
        while True:
            try:
                async with self._claiming:
                    offer = await self.poll_queue()
                    picks = await self._pick(offer)
                    claims = map(self._claim, picks)
                    for result in await asyncio.gather(*claims, return_exceptions=True):
                        if result is not None:
                            raise result
            except StaylineError as error:
                if backoff.is_first_failure:
                    _log.warning("cannot claim", cause=error.message)
                await backoff.wait()
                continue
            backoff = Backoff()
            if not picks:
                has_room = self._open and len(self.runtimes) < self._count
                await self.queue.wait(has_room=has_room, briefly=offer.waiting > 0)

    async def _pick(self, offer: Offer) -> list[str]:
        """Choose the sessions to claim, with at most one suspect.

        A worker runs one suspect at a time, so that a crash identifies its cause. A suspect that
        has waited too long may share a worker with other suspects.
        """
        now = time.monotonic()
        self._probation = {runtime: end for runtime, end in self._probation.items() if end > now}
        free = self._count - len(self.runtimes) if self._open else 0
        suspects = offer.overdue_suspects[:1] or ([] if self._probation else offer.suspects[:1])
        suspects = suspects[:free]
        if self._broker.member.suspects != (count := len(self._probation) + len(suspects)):
            # Tell Redis before a suspect runs, because the suspect may crash this process.
            self._broker.member.suspects = count
            await self._broker.announce()
        return [*suspects, *offer.sessions][:free]

    async def reclaim(self, session_id: str) -> None:
        async with self._claiming:
            with suppress(StaylineError):
                await self._claim(session_id)

    async def _claim(self, session_id: str) -> None:
        claim = await self.queue.claim(session_id, is_turn_based=self._is_turn_based)
        if claim is None:
            return None
        lease = claim.lease
        CLAIMS.labels(kind := "new" if lease.term == 1 else "takeover").inc()
        QUEUE_WAIT.labels(kind).observe(claim.queued_ms / 1000)
        _log.info("session claimed", session=session_id, term=lease.term)
        try:
            runtime = self._new_runtime(claim)
        except Exception as error:
            return claim.fail(error)
        if lease.probation_ms:
            self._probation[runtime] = time.monotonic() + lease.probation_ms / 1000
        self.runtimes.append(runtime)
        SESSIONS.inc()
        self._tasks.start_soon(self._run, runtime)

    async def _run(self, runtime: BaseRuntime) -> None:
        try:
            await runtime.claim.guarded(runtime.run)
        finally:
            self.runtimes.remove(runtime)
            self._probation.pop(runtime, None)
            SESSIONS.dec()
            self.queue.wake()
