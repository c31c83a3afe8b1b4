"""Puts a frame-synchronous model behind the broker."""

import asyncio
import time
from abc import abstractmethod
from collections.abc import AsyncIterator

import msgspec
import numpy as np

from stayline._adapter import Adapter
from stayline._contexts import (
    CacheContext,
    CloseContext,
    InputContext,
    LoadContext,
    ResponseContext,
    RestoreContext,
    SessionContext,
    SnapshotContext,
)
from stayline._conversation import Capabilities, Chunk
from stayline._errors import StaylineError
from stayline._sound import Audio, AudioFormat
from stayline.engine._engine import Engine
from stayline.engine._frames import Ear, Frame, FrameModel, FrameRunner, RowState, Seat
from stayline.engine._request import Request
from stayline.engine.metrics import HANDED_OVER_BYTES

_STAGE = "frames"
# With the row's state and what it has yet to say, it must fit in a checkpoint's snapshot.
_MOST_EARLY_BYTES = 640 * 1024
# A larger state is no part of a snapshot, and moves only in a drain, as a cache.
_LARGEST_IN_SNAPSHOT = 256 * 1024


class _Snapshot(msgspec.Struct, kw_only=True):
    row: RowState
    unsaid: list[Frame]
    response_id: str
    steps_before_response: int
    taken_at: float


class _Call:
    def __init__(self, ear: Ear) -> None:
        self.seat = Seat(ear)
        self.request: Request[Seat, Frame, RowState] | None = None
        self.stored = RowState(0, None)
        """What its request begins with."""
        self.unsaid: list[Frame] = []
        self.response_id = ""
        self.steps_before_response = self.steps_said = 0
        self.moved_at: float | None = None
        self.inherited = 0
        """The bytes in its ear that the last worker had too."""


class FrameAdapter(Adapter):
    """For models that hear and speak one frame on every beat, and know no turns.

    The first audio opens a response, which lasts until it is cancelled or the session closes.
    """

    sample_rate: int = 24_000
    frame_seconds: float = 0.08
    most_lag: float = 0.5
    """Once the model is further than this behind the caller, the input between is skipped."""

    _engine: Engine[Seat, Frame, RowState] | None = None

    @abstractmethod
    def load_model(self, rows: int) -> FrameModel:
        """Runs in a thread. `rows` is the worker's number of slots."""

    @property
    def capabilities(self) -> Capabilities:  # type: ignore[override]
        return Capabilities(
            input_modalities=("audio",),
            output_modalities=("audio",),
            input_format=self._format,
            proactive=True,
            handles_overlap=True,
            continues_responses=True,
        )

    @property
    def _format(self) -> AudioFormat:
        return AudioFormat("pcm16", self.sample_rate)

    @property
    def _frame_bytes(self) -> int:
        return self._format.byte_count(self.frame_seconds)

    async def load(self, context: LoadContext) -> None:
        runner = await asyncio.to_thread(self._warmed_up, context.slots)
        self._step_timeout = context.step_timeout
        self._engine = Engine(runner, stage=_STAGE, rows=context.slots, period=self.frame_seconds)

    def _warmed_up(self, rows: int) -> FrameRunner:
        model, samples = self.load_model(rows), self._frame_bytes // 2
        for row in range(rows):
            model.reset(row)
        runner = FrameRunner(model, rows, samples)
        runner.say(np.zeros((rows, samples), np.float32), np.ones(rows, np.bool_))
        return runner

    async def sleep(self, context: LoadContext) -> int:
        """Drops the model. Override it to empty a device's cache too, and to say what it freed."""
        engine, self._engine = self._engine, None
        if engine is not None:
            await engine.stop()
        return 0

    async def wake(self, context: LoadContext) -> None:
        await self.load(context)

    async def check_health(self) -> None:
        if self._engine is not None:
            self._engine.check_health(self._step_timeout)

    async def on_open(self, context: SessionContext) -> None:
        most_lag = round(self.most_lag / self.frame_seconds)
        context.session.state = _Call(Ear(self._frame_bytes, most_lag))

    async def on_input(self, context: InputContext) -> None:
        call: _Call = context.session.state
        if not isinstance(context.input, Audio):
            return call.seat.ear.forgive()
        size = len(context.input.data)
        if context.is_replay and call.moved_at is not None:
            call.inherited += size
        elif len(call.seat.ear) - call.inherited + size > _MOST_EARLY_BYTES:
            most = int(self._format.seconds(_MOST_EARLY_BYTES))
            message = f"This model hears in real time: send at most {most} s ahead"
            raise StaylineError("input_audio_buffer_full", message)
        call.seat.ear.add(context.input.data)

    async def should_respond(self, context: InputContext) -> bool:
        return isinstance(context.input, Audio)

    async def respond(self, context: ResponseContext) -> AsyncIterator[Chunk]:
        call: _Call = context.session.state
        self._line_up(call, context)
        # `on_input` has had all this. It only tells when the session closes.
        listening = asyncio.create_task(_read_all(context.input))
        try:
            while call.unsaid:
                yield self._say(call, call.unsaid.pop(0))
            request = self._run(call, context.session.id)
            try:
                async for frame in request:
                    yield self._say(call, frame)
                    if listening.done() and len(call.seat.ear) < self._frame_bytes:
                        return
            finally:
                request.pause()
        finally:
            listening.cancel()

    def _line_up(self, call: _Call, context: ResponseContext) -> None:
        """After a takeover the caller may have heard less than the model has said, or more."""
        moved_at, call.moved_at = call.moved_at, None
        if moved_at is None or context.response_id != call.response_id:
            call.response_id, call.steps_before_response = context.response_id, call.steps_said
            call.seat.ear.forgive()
            if moved_at is None:
                return
        said = call.steps_before_response + context.progress.audio_bytes // self._frame_bytes
        call.unsaid = [frame for frame in call.unsaid if frame.number > said]
        answered = max(said - call.stored.steps, 0)
        # Some of those beats may have been silence, so newer input cannot have been among them.
        call.seat.ear.pass_over(min(answered, call.inherited // self._frame_bytes))
        call.inherited = 0
        call.stored, call.steps_said = (
            call.stored._replace(steps=call.stored.steps + answered),
            said,
        )
        call.seat.ear.fall_behind(
            max(int((time.time() - moved_at) / self.frame_seconds) - answered, 0)
        )

    def _run(self, call: _Call, session_id: str) -> Request[Seat, Frame, RowState]:
        assert self._engine is not None, "a sleeping worker holds no session"
        if call.request is not None and not call.request.ended:
            call.request.send(call.seat)
        else:
            call.request = self._engine.submit(call.seat, client_id=session_id, state=call.stored)
            call.stored = RowState(0, None)
        return call.request

    def _say(self, call: _Call, frame: Frame) -> Audio:
        call.steps_said = frame.number
        return Audio(frame.data, self._format)

    async def _row_of(self, call: _Call) -> RowState:
        row = await call.request.export() if call.request is not None else None
        if row is not None and call.request is not None and call.request.has_begun:
            return row
        # No step has touched it since it was stored.
        unheard, lag = call.seat.ear.contents()
        return (row or call.stored)._replace(unheard=unheard, lag=lag)

    async def snapshot(self, context: SnapshotContext) -> bytes | None:
        call: _Call = context.session.state
        row = await self._row_of(call)
        if len(row.model or b"") > _LARGEST_IN_SNAPSHOT:
            row, call.seat.exports_model = row._replace(model=None), False
        unsaid = [*call.unsaid, *(call.request.unread if call.request else ())]
        snapshot = _Snapshot(
            row=row,
            unsaid=[frame for frame in unsaid if frame.number <= row.steps],
            response_id=call.response_id,
            steps_before_response=call.steps_before_response,
            taken_at=time.time(),
        )
        return msgspec.msgpack.encode(snapshot)

    async def restore(self, context: RestoreContext) -> None:
        snapshot = msgspec.msgpack.decode(context.snapshot, type=_Snapshot)
        await self.on_open(context)
        call: _Call = context.session.state
        call.stored, call.unsaid = snapshot.row._replace(unheard=b""), snapshot.unsaid
        call.response_id, call.moved_at = snapshot.response_id, snapshot.taken_at
        call.steps_before_response = snapshot.steps_before_response
        call.steps_said = snapshot.row.steps - len(snapshot.unsaid)
        call.seat.ear.add(snapshot.row.unheard)
        call.inherited = len(snapshot.row.unheard)
        call.seat.ear.fall_behind(snapshot.row.lag)

    async def export_cache(self, context: SnapshotContext) -> AsyncIterator[bytes]:
        call: _Call = context.session.state
        if not call.seat.exports_model:
            call.seat.exports_model = True
            if model := (await self._row_of(call)).model:
                yield model
                HANDED_OVER_BYTES.labels(_STAGE, "out").inc(len(model))

    async def import_cache(self, context: CacheContext) -> None:
        call: _Call = context.session.state
        async for model in context.parts:
            call.stored = call.stored._replace(model=model)
            HANDED_OVER_BYTES.labels(_STAGE, "in").inc(len(model))

    async def on_close(self, context: CloseContext) -> None:
        if (call := context.session.state) is not None and call.request is not None:
            call.request.abort()


async def _read_all(input: AsyncIterator[object]) -> None:
    async for _ in input:
        pass
