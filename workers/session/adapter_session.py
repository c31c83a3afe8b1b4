"""Calls an adapter's hooks for one session. `Responder` calls `respond` and `on_interrupt`."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Literal, TypeVar

import structlog

from broker import Lease
from broker.sessions.claim import Claim
from stayline import (
    Adapter,
    CloseContext,
    EngineDead,
    InputContext,
    PlaybackContext,
    RestoreContext,
    SessionContext,
    Settings,
    SnapshotContext,
    StaylineError,
)
from stayline.engine import FrameAdapter
from workers.audio.conversion import join
from workers.dialogue.dialogue import UndecidedInput
from workers.pools.call_pools import CallPools
from workers.session.commit_builder import CommitBuilder
from workers.session.hooks import overrides
from workers.session.responder import Request
from workers.session.session_handle import SessionHandle
from workers.session.watchdog import Watchdog
from workers.state.session_state import Snapshot

_log = structlog.get_logger()

_Context = TypeVar("_Context", bound=SessionContext)
Purpose = Literal["checkpoint", "drain"]

SNAPSHOT_CAPS: dict[Purpose, int] = {"checkpoint": 2**20, "drain": 8 * 2**20}


class AdapterSession(SessionHandle):
    """Also serves as the `Session` in each hook's context."""

    def __init__(
        self,
        adapter: Adapter,
        watchdog: Watchdog,
        commits: CommitBuilder,
        claim: Claim,
        wake: Callable[[], None],
        pools: CallPools,
    ) -> None:
        super().__init__(commits, claim, wake, pools)
        self._adapter = adapter
        self._watchdog = watchdog
        self._notified_settings: Settings | None = self.settings
        self._opened = False
        self.is_replaying = False
        self._dialogue.input_buffer.has_on_input = overrides(adapter, "on_input")
        self._on_input_never_waits = type(adapter).on_input is FrameAdapter.on_input

    async def open_or_restore(self) -> None:
        """Restore the adapter's state from the snapshot, or call `on_open` if that fails."""
        await self.join_speech()
        self._opened, self._notified_settings = True, self.settings
        state, input_buffer = self._dialogue.state, self._dialogue.input_buffer
        if state.snapshot is not None and await self._restore(state.snapshot):
            # The settings may be newer than the snapshot.
            self._notified_settings = None
            return input_buffer.requeue(state.snapshot)
        state.snapshot = self.state = None
        await self._watchdog.call(self._adapter.on_open, SessionContext(session=self))
        input_buffer.requeue(None)

    async def _restore(self, snapshot: Snapshot) -> bool:
        if snapshot.version != self._adapter.snapshot_version:
            _log.warning("snapshot version differs", session=self.id, stored=snapshot.version)
            return False
        progress = self._dialogue.output.progress
        context = RestoreContext(session=self, snapshot=snapshot.data, progress=progress)
        try:
            await self._watchdog.call(self._adapter.restore, context)
        except StaylineError:
            return False
        return True

    async def join_speech(self) -> None:
        conversation, format = self._dialogue.conversation, self._adapter.capabilities.input_format
        for place, frames in list(conversation.unjoined.items()):
            conversation.set_joined(place, await asyncio.to_thread(join, frames, format))

    async def notify_changes(self) -> None:
        """Tell the adapter what the last command changed."""
        if self._dialogue.conversation.unjoined:
            await self.join_speech()
        adapter, input_buffer = self._adapter, self._dialogue.input_buffer
        if self.settings is not self._notified_settings:
            self._notified_settings = self.settings
            await self._call(adapter.on_settings, SessionContext(session=self))
        if input_buffer.pending_input:
            await self._notify_input()
        while self._dialogue.items.pending_playback:
            item = self._dialogue.items.pending_playback.popleft()
            context = PlaybackContext(session=self, item_id=item.id, played_ms=item.played_ms or 0)
            await self._call(adapter.on_playback, context)

    async def _notify_input(self) -> None:
        input_buffer = self._dialogue.input_buffer
        while input_buffer.pending_input:
            input = input_buffer.refreshed(input_buffer.pending_input.popleft())
            context = InputContext(session=self, input=input, is_replay=self.is_replaying)
            await self._call(self._adapter.on_input, context)

    def notify_input_now(self) -> bool:
        """Call `on_input` outside the session's task, if it never waits. Returns whether it did."""
        if self._on_input_never_waits:
            # A dead engine is the watchdog's concern, and it has seen this exception.
            with suppress(StopIteration, EngineDead):
                self._notify_input().send(None)
        return self._on_input_never_waits

    async def _call(self, hook: Callable[[_Context], Awaitable[object]], context: _Context) -> Any:
        """Return the hook's result. If the hook fails, send an `error` event and return `None`."""
        try:
            return await self._watchdog.call(hook, context)
        except StaylineError as error:
            self._commits.dialect.error(error)

    async def should_respond(self, undecided: UndecidedInput) -> bool:
        is_responding = self._dialogue.state.turn.response is not None
        context = InputContext(session=self, input=undecided.input, is_responding=is_responding)
        return bool(await self._call(self._adapter.should_respond, context))

    async def take_snapshot(self, purpose: Purpose) -> None:
        """Take a snapshot. A failure drops the previous one, so stored input cannot pile up."""
        cap, state = SNAPSHOT_CAPS[purpose], self._dialogue.state
        context = SnapshotContext(session=self, purpose=purpose, max_bytes=cap)
        try:
            data = await self._watchdog.call(self._adapter.snapshot, context)
        except EngineDead:
            return
        except StaylineError:
            data = None
        if data is not None and not (isinstance(data, bytes) and len(data) <= cap):
            _log.warning("snapshot is too large or is not bytes", session=self.id, cap=cap)
            data = None
        version = self._adapter.snapshot_version
        snapshot = None if data is None else Snapshot(version, state.turn.parts, bytes(data))
        if snapshot != state.snapshot:
            state.snapshot = snapshot
            self._commits.checkpoint_soon()

    def close_context(self, reason: str, lease: Lease, requests: list[Request]) -> CloseContext:
        return CloseContext(
            session=self,
            reason=reason,
            generation=lease.generation,
            term=lease.term,
            epoch=self._dialogue.state.turn.epoch,
            submitted=tuple(request.id for request in requests if request.submitted),
            reserved=tuple(request.id for request in requests if not request.submitted),
        )

    async def notify_close(self, context: CloseContext) -> None:
        if self._opened:
            with suppress(StaylineError, EngineDead):
                await self._watchdog.call(self._adapter.on_close, context)
