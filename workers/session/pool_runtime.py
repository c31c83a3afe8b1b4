"""Runs one pool session on this worker: the requests that one call sends to this pool."""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing, suppress
from functools import partial
from typing import Any, NoReturn

import msgspec

from broker.logs.event_writer import CommitState
from broker.schema.entries import Decoded
from broker.schema.log_messages import Checkpoint
from broker.sessions.claim import Claim
from stayline import (
    Adapter,
    CloseContext,
    EngineDead,
    Item,
    Pool,
    PoolAdapter,
    RequestContext,
    SessionContext,
    Settings,
    StaylineError,
    events,
)
from workers.pools import messages
from workers.pools.call_pools import CallPools
from workers.pools.client import PoolClient
from workers.session.base_runtime import STOP_TIMEOUT, BaseRuntime
from workers.session.caches import receive_cache
from workers.session.hooks import overrides
from workers.session.responder import CANCEL_TIMEOUT, MAX_UNACKNOWLEDGED
from workers.session.watchdog import Watchdog
from workers.state.checkpoint import encode
from workers.state.session_state import PoolUse


class _Session:
    """The `Session` that a pool's adapter holds. It has no caller and no conversation."""

    settings = Settings()
    conversation: Sequence[Item] = ()

    def __init__(self, claim: Claim, pools: CallPools) -> None:
        self.id, self.model = claim.session_id, claim.lease.model
        self.state: Any = None
        self.pools = pools

    def pool(self, name: str, *, sticky: bool = False, timeout: float = 5) -> Pool:
        return self.pools.get(name, sticky, timeout)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise StaylineError("not_a_call", "A pool's session has no conversation to act on")

    create_response = cancel_response = speech_started = speech_stopped = _refuse
    add_item = checkpoint = hang_up = _refuse


class PoolRuntime(BaseRuntime):
    """Stores only the names of its own pool sessions. The requester repeats what it still needs."""

    def __init__(
        self,
        adapter: Adapter,
        watchdog: Watchdog,
        claim: Claim,
        pools: PoolClient,
        max_cache_size: int,
    ) -> None:
        super().__init__(adapter, watchdog, claim, max_cache_size)
        lease, self._writer = claim.lease, claim.writer
        self._uses: dict[str, PoolUse] = {}
        self._uses_changed = False
        own_pools = CallPools(pools, lease.id, self._uses, self._store_uses_soon)
        self._session = _Session(claim, own_pools)
        self._applied = self._trimmed = lease.commands_checkpointed
        self._stale_through = lease.commands_head if lease.term > 1 else 0
        self._description: str | None = None
        self._payloads: dict[str, list[bytes]] = {}
        self._running: dict[str, asyncio.Task[None]] = {}
        self._stopping: set[asyncio.Task[None]] = set()
        self._is_open = asyncio.Event()
        self._is_halted = self._called_on_open = False
        self._writer.commit_state = self._commit_state
        self._writer.emit(messages.Ready(term=lease.term))
        self._opening = asyncio.create_task(claim.guarded(self._open))
        claim.listen(self._deliver, self._lost.set_result)

    @property
    def can_move_seamlessly(self) -> bool:
        return not self._running

    @property
    def backlog(self) -> int:
        return sum(len(piece) for pieces in self._payloads.values() for piece in pieces)

    async def run(self) -> None:
        try:
            loss = await asyncio.shield(self._lost)
        finally:
            submitted, ending = tuple(self._running), [*self._halt(), *self._saving]
            for task in self._saving:
                self._watchdog.stop(task)
        lease = self.claim.lease
        context = CloseContext(
            session=self._session,
            reason=self._note_leaving(loss),
            generation=lease.generation,
            term=lease.term,
            epoch=0,
            submitted=submitted,
            reserved=(),
        )
        await asyncio.wait(ending, timeout=CANCEL_TIMEOUT)
        if self._called_on_open:
            with suppress(StaylineError, EngineDead):
                await self._watchdog.call(self._adapter.on_close, context)
        await self._session.pools.close(has_moved=context.reason == "moved")

    async def hand_over(self, cache_timeout: float) -> None:
        _, busy = await asyncio.wait(self._halt(), timeout=STOP_TIMEOUT)
        await self._store_checkpoint()
        if self._max_cache_size and self._is_open.is_set() and not busy:
            await self._send_cache(self._session, cache_timeout)
        with suppress(StaylineError):
            await self.claim.let_go()

    async def _store_checkpoint(self) -> None:
        await self.claim.flush()

    def _halt(self) -> list[asyncio.Task[None]]:
        self._is_halted = True
        self._watchdog.stop(self._opening)
        self._cancel(None)
        return [self._opening, *self._stopping]

    def _commit_state(self) -> CommitState:
        state = CommitState(self._applied)
        if self._applied > self._trimmed or self._uses_changed:
            state.checkpoint = Checkpoint(
                changed={"pools": encode(self._uses)} if self._uses_changed else {},
                removed=[],
                deleted=[],
                trim_through=self._applied,
                session=self._description,
            )
            self._trimmed, self._description, self._uses_changed = self._applied, None, False
        return state

    def _store_uses_soon(self) -> None:
        self._uses_changed = True
        self._writer.commit_soon()

    async def _open(self) -> None:
        adapter, claim = self._adapter, self.claim
        if not isinstance(adapter, PoolAdapter):
            return await self._end("not_a_pool")
        if claim.fence.number > 1:
            # Without the checkpoint, those sessions end by themselves, and new ones are opened.
            with suppress(StaylineError, msgspec.DecodeError):
                stored = (await claim.load_checkpoint()).get("pools", "{}")
                self._session.pools.inherit(msgspec.json.decode(stored, type=dict[str, PoolUse]))
        self._called_on_open = True
        try:
            await self._watchdog.call(adapter.on_open, SessionContext(session=self._session))
        except EngineDead:
            return None
        except StaylineError as error:
            self._writer.emit(events.Error(error=error.to_info()))
            return await self._end(error.code)
        if claim.fence.number > 1 and overrides(adapter, "import_cache"):
            await receive_cache(adapter, self._session, claim.cache, self._watchdog)
        self._is_open.set()

    # Commands

    def _deliver(self, first: int, entries: list[Decoded]) -> None:
        if self._is_halted:
            return
        for self._applied, entry in enumerate(entries, first):
            assert isinstance(entry, str)
            command = messages.decode_command(entry)
            if isinstance(command, messages.Open):
                self._description = encode({"metadata": {"call": command.call}})
            elif isinstance(command, messages.Cancel):
                self._cancel(command.id)
            elif self._applied > self._stale_through:
                self._add_piece(command)
        self._writer.commit_soon()

    def _add_piece(self, piece: messages.Request) -> None:
        if piece.offset and piece.id not in self._payloads:
            return
        self._payloads.setdefault(piece.id, []).append(piece.data)
        if not piece.more:
            payload = b"".join(self._payloads.pop(piece.id))
            context = RequestContext(session=self._session, request_id=piece.id, payload=payload)
            self._writer.begin_operation(piece.id)
            serve = partial(self._serve, context)
            self._running[piece.id] = asyncio.create_task(self.claim.guarded(serve))

    def _cancel(self, id: str | None) -> None:
        for each in [id] if id else [*self._payloads, *self._running]:
            self._payloads.pop(each, None)
            if (task := self._running.pop(each, None)) is not None:
                self._writer.end_operation(each)
                self._stopping.add(task)
                task.add_done_callback(self._stopping.discard)
                self._watchdog.stop(task)

    # Requests

    async def _serve(self, context: RequestContext) -> None:
        # A cancelled request may still be using what the adapter keeps for the session.
        if earlier := self._stopping - {asyncio.current_task()}:
            await asyncio.wait(earlier, timeout=CANCEL_TIMEOUT)
        await self._is_open.wait()
        done = messages.Done(id=context.request_id)
        try:
            await self._send_outputs(context)
        except EngineDead:
            # The worker is about to release every session.
            return
        except StaylineError as error:
            done.error = error.to_info()
        if self._running.pop(done.id, None) is not None:
            self._writer.emit(done)
            self._writer.end_operation(done.id)

    async def _send_outputs(self, context: RequestContext) -> None:
        assert isinstance(self._adapter, PoolAdapter)
        id, outputs = (
            context.request_id,
            self._watchdog.iterate(self._adapter.handle, context, messages.split),
        )
        async with aclosing(outputs):
            async for pieces in outputs:
                for _, data, more in pieces:
                    if id not in self._running:
                        return
                    if data:
                        self._writer.emit(messages.Output(id=id, data=data, more=more))
                    if self._writer.lacks_room(MAX_UNACKNOWLEDGED):
                        await self.claim.wait_for_room(MAX_UNACKNOWLEDGED)
