"""Runs one call on this worker, from its claim until its slot is free again."""

import asyncio
from contextlib import suppress
from functools import partial

from broker import Loss
from broker.concurrency.backoff import Backoff
from broker.sessions.claim import Claim
from stayline import Adapter, EngineDead, StaylineError
from workers.metrics import TAKEOVERS
from workers.pools.call_pools import CallPools
from workers.pools.client import PoolClient
from workers.session.base_runtime import STOP_TIMEOUT, BaseRuntime
from workers.session.command_loop import CommandLoop, TurnModels
from workers.session.commit_builder import CommitBuilder
from workers.session.inbox import Inbox
from workers.session.responder import CANCEL_TIMEOUT
from workers.session.watchdog import Watchdog
from workers.state import checkpoint

_SNAPSHOT_TIMEOUT = 5.0


class Runtime(BaseRuntime):
    def __init__(
        self,
        adapter: Adapter,
        watchdog: Watchdog,
        claim: Claim,
        models: TurnModels,
        pools: PoolClient,
        max_cache_size: int,
    ) -> None:
        super().__init__(adapter, watchdog, claim, max_cache_size)
        self._pools = pools
        self._inbox = Inbox(claim.lease.dialect, claim.lease.commands_checkpointed, claim.fail)
        self._models = models
        self._loop: CommandLoop | None = None
        # Read `commands_applied` now. Later reads of the lease may include this term's commits.
        serve = partial(self._serve, claim.lease.commands_applied)
        self._task = asyncio.create_task(claim.guarded(serve))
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
        try:
            loss = await asyncio.shield(self._lost)
        finally:
            requests = list(self._loop.responder.unfinished) if self._loop else []
            ending = [*self._halt(), self._task, *self._saving]
            for task in (self._task, *self._saving):
                self._watchdog.stop(task)
        reason = self._note_leaving(loss)
        if self._loop is not None:
            context = self._loop.session.close_context(reason, self.claim.lease, requests)
            if self._watchdog.is_probing(self.claim.session_id):
                await self._watchdog.wait_for_probe(self.claim.session_id)
                for task in ending:
                    self._watchdog.stop(task)
            await asyncio.wait(ending, timeout=CANCEL_TIMEOUT)
            await self._loop.session.notify_close(context)
            await self._loop.session.pools.close(has_moved=reason == "moved")

    async def hand_over(self, cache_timeout: float) -> None:
        ending, loop = self._halt(), self._loop
        if loop is not None and (loop.takes_snapshots or self._max_cache_size):
            _, busy = await asyncio.wait([self._task, *ending], timeout=STOP_TIMEOUT)
            # If the adapter is still busy, keep its last snapshot and the input since then.
            if not busy and loop.takes_snapshots:
                await self._save(partial(loop.session.take_snapshot, "drain"), _SNAPSHOT_TIMEOUT)
            if not busy and self._max_cache_size:
                await self._store_checkpoint()
                await self._send_cache(loop.session, cache_timeout)
        await self._store_checkpoint()
        with suppress(StaylineError):
            await self.claim.let_go()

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
            uses = commits.dialogue.state.turn.pools
            pools = CallPools(self._pools, self.claim.session_id, uses, commits.checkpoint_soon)
            self._loop = CommandLoop(
                self._adapter, self._watchdog, self.claim, commits, self._inbox, self._models, pools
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
            hang_up = self._loop and self._loop.dialogue.state.turn.hang_up
            # An adapter that hangs up as `engine_error` reports a failure, which alerts must count.
            is_hang_up = bool(hang_up and hang_up.reason == reason != "engine_error")
            await self._end(reason, is_hang_up=is_hang_up)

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
