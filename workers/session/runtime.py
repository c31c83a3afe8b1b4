"""Runs one session on this worker, from its claim until its slot is free again."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import Literal

import structlog

from broker import Loss
from broker.concurrency.background_tasks import Job
from broker.concurrency.backoff import Backoff
from broker.sessions.claim import Claim
from stayline import Adapter, EngineDead, StaylineError
from workers.metrics import TAKEOVERS
from workers.session import caches
from workers.session.command_loop import CommandLoop, TurnModels
from workers.session.commit_builder import CommitBuilder
from workers.session.hooks import overrides
from workers.session.inbox import Inbox
from workers.session.responder import CANCEL_TIMEOUT
from workers.session.watchdog import Watchdog
from workers.state import checkpoint

_log = structlog.get_logger()

Blame = Literal["hung", "crashed"] | None

_STOP_TIMEOUT = 0.5
_SNAPSHOT_TIMEOUT = 5.0


class Runtime:
    """Uses plain tasks, because a task group would hang on an adapter that ignores cancellation."""

    def __init__(
        self,
        adapter: Adapter,
        watchdog: Watchdog,
        claim: Claim,
        models: TurnModels,
        max_cache_size: int,
    ) -> None:
        self.claim = claim
        self._adapter = adapter
        self._watchdog = watchdog
        self._inbox = Inbox(claim.lease.dialect, claim.lease.commands_checkpointed, claim.fail)
        self._models = models
        self._max_cache_size = max_cache_size if overrides(adapter, "export_cache") else 0
        self._loop: CommandLoop | None = None
        self._lost: asyncio.Future[Loss] = asyncio.get_running_loop().create_future()
        self._log = _log.bind(session=claim.session_id, term=claim.fence.number)
        # Read `commands_applied` now. Later reads of the lease may include this term's commits.
        serve = partial(self._serve, claim.lease.commands_applied)
        self._task = asyncio.create_task(claim.guarded(serve))
        self._saving: list[asyncio.Task[None]] = []
        claim.listen(self._inbox.deliver, self._on_loss)

    @property
    def can_move_seamlessly(self) -> bool:
        """Whether a move now would neither cut a response short nor run a tool again."""
        if self._loop is None:
            return True
        dialogue = self._loop.dialogue
        if any(item.from_adapter for item in dialogue.conversation.open_calls()):
            return False
        return (
            dialogue.state.turn.response is None or self._adapter.capabilities.continues_responses
        )

    @property
    def backlog(self) -> int:
        return self._inbox.waiting_bytes

    async def run(self) -> None:
        """Wait until the session has left this worker and the adapter has freed its state."""
        try:
            loss = await asyncio.shield(self._lost)
        finally:
            requests = list(self._loop.responder.unfinished) if self._loop else []
            ending = [*self._halt(), self._task, *self._saving]
            for task in (self._task, *self._saving):
                self._watchdog.stop(task)
        reason = "moved" if loss.kind in ("replaced", "dropped") else loss.reason
        self._log.info("session left", reason=reason)
        if self._loop is not None:
            context = self._loop.session.close_context(reason, self.claim.lease, requests)
            if self._watchdog.is_probing(self.claim.session_id):
                await self._watchdog.wait_for_probe(self.claim.session_id)
                for task in ending:
                    self._watchdog.stop(task)
            await asyncio.wait(ending, timeout=CANCEL_TIMEOUT)
            await self._loop.session.notify_close(context)

    async def hand_over(self, cache_timeout: float) -> None:
        """Stop, store a fresh checkpoint, and put the session at the head of its queue."""
        ending, loop = self._halt(), self._loop
        if loop is not None and (loop.takes_snapshots or self._max_cache_size):
            _, busy = await asyncio.wait([self._task, *ending], timeout=_STOP_TIMEOUT)
            # If the adapter is still busy, keep its last snapshot and the input since then.
            if not busy and loop.takes_snapshots:
                await self._save(partial(loop.session.take_snapshot, "drain"), _SNAPSHOT_TIMEOUT)
            if not busy and self._max_cache_size:
                await self._store_checkpoint()
                cache, size = self.claim.cache, self._max_cache_size
                send = partial(caches.send_cache, self._adapter, loop.session, cache, size)
                await self._save(partial(send, cache_timeout), cache_timeout + _STOP_TIMEOUT)
        await self._store_checkpoint()
        with suppress(StaylineError):
            await self.claim.let_go()

    async def give_up(self, blame: Blame) -> None:
        """Release the session without calling the adapter, which has hung or died."""
        self._halt()
        await self._store_checkpoint()
        with suppress(StaylineError):
            if blame == "hung":
                await self.claim.give_up_as_hung(self._watchdog.timeout)
            else:
                await (self.claim.give_up_as_crashed() if blame else self.claim.let_go())

    async def _save(self, saving: Job, timeout: float) -> None:
        if self.claim.loss is None:
            self._saving.append(asyncio.create_task(self.claim.guarded(saving)))
            await asyncio.wait(self._saving[-1:], timeout=timeout)

    async def _store_checkpoint(self) -> None:
        self._watchdog.stop(self._task)
        if self._loop is not None and self._loop.dialogue.applied:
            self._loop.commits.checkpoint_soon()
        await self.claim.flush()

    def _on_loss(self, loss: Loss) -> None:
        self._inbox.close()
        self._lost.set_result(loss)

    def _halt(self) -> list[asyncio.Task[None]]:
        if self._loop is None:
            self._watchdog.stop(self._task)
            return []
        self._loop.stop()
        return [*self._loop.responder.halt(), *self._loop.side_jobs.halt()]

    async def _serve(self, replay_through: int) -> None:
        try:
            stored = await self._stored_state()
            commits = CommitBuilder(self.claim, self._adapter.capabilities, stored)
            self._loop = CommandLoop(
                self._adapter, self._watchdog, self.claim, commits, self._inbox, self._models
            )
            reason = await self._loop.run(replay_through)
        except EngineDead:
            # The worker is about to release every session.
            return
        except StaylineError as error:
            reason = error.code
            # Send no error before the session opens: the gateway takes any first event as success.
            if self._loop is not None and self.claim.writer.next_number > 1:
                self._loop.commits.dialect.error(error)
        except Exception:
            self._log.exception("session runtime failed")
            reason = "internal_error"
        if reason is not None:
            if self.claim.fence.number > 1 and not (self._loop and self._loop.has_started):
                TAKEOVERS.labels("failed").inc()
            await self._end(reason)

    async def _stored_state(self) -> checkpoint.Restored | None:
        lease, backoff = self.claim.lease, Backoff()
        while lease.commands_checkpointed:
            try:
                fields = await self.claim.load_checkpoint()
                return await checkpoint.restore(lease, fields, self.claim.load_audio)
            except (LookupError, ValueError) as error:
                self._log.error("checkpoint is unreadable", cause=type(error).__name__)
                raise StaylineError("state_lost", "The checkpoint cannot be read") from None
            except StaylineError as error:
                if not error.retryable:
                    raise
            await backoff.wait()
        return None

    async def _end(self, reason: str) -> None:
        await self.claim.flush()
        backoff, hang_up = Backoff(), self._loop and self._loop.dialogue.state.turn.hang_up
        # An adapter that hangs up as `engine_error` reports a failure, which alerts must count.
        is_hang_up = bool(hang_up and hang_up.reason == reason != "engine_error")
        while self.claim.loss is None:
            try:
                return await self.claim.end(reason, hangup=is_hang_up)
            except StaylineError as error:
                if not error.retryable:
                    raise
            await backoff.wait()
