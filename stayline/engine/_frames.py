"""Frame-synchronous models: each call has a row, and all rows step on one clock."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import structlog
from numpy.typing import NDArray

from stayline.engine._batch import Batch, Exported, Failed, Outcome, Result, Runner

_log = structlog.get_logger()

Samples = NDArray[np.float32]

_FULL_SCALE = 32_768
_STEADY_BEATS = 12


class FrameModel(ABC):
    """Its methods run on one thread. An error in `step` is the engine's death; in any other
    method it fails only that row's response."""

    @abstractmethod
    def step(self, heard: Samples, active: NDArray[np.bool_]) -> Samples:
        """Take a frame for each row and give one back. A row that is not active must not change."""

    @abstractmethod
    def reset(self, row: int) -> None:
        """A new call has this row."""

    @abstractmethod
    def export(self, row: int) -> bytes:
        """All that `restore` needs to go on in any row of another worker."""

    @abstractmethod
    def restore(self, row: int, state: bytes) -> None:
        """If this raises, the row is reset instead."""

    def skip(self, row: int, stale: Samples) -> None:  # noqa: B027
        """These frames were passed over after a stall or a crash, and will never come to `step`."""


class Ear:
    """One call's input as 16-bit samples. The event loop adds, and the runner takes.

    Input that comes early waits for its beat. Only input whose beat has passed can be stale.
    """

    def __init__(self, frame_bytes: int, most_lag: int) -> None:
        self._frame_bytes = frame_bytes
        self._most_lag = most_lag
        self._lock = threading.Lock()
        self._unheard = bytearray()
        self._passed = b""
        self._lag = self._newest = self._steady = 0

    def __len__(self) -> int:
        return len(self._unheard)

    def add(self, samples: bytes) -> None:
        with self._lock:
            self._unheard += samples
            self._newest = len(samples)

    def fall_behind(self, beats: int) -> None:
        with self._lock:
            self._lag += beats

    def pass_over(self, frames: int) -> None:
        """They come as stale with the next frame."""
        with self._lock:
            self._passed += self._unheard[: frames * self._frame_bytes]
            del self._unheard[: frames * self._frame_bytes]

    def contents(self) -> tuple[bytes, int]:
        with self._lock:
            return bytes(self._unheard), self._lag

    def next_frame(self) -> tuple[bytes, bytes]:
        """The stale frames, and the frame for this beat: silence, if it is late."""
        size = self._frame_bytes
        with self._lock:
            passed, self._passed = self._passed, b""
            if len(self._unheard) < size:
                self._lag, self._steady = self._lag + bool(self._newest), 0
                return passed, bytes(size)
            # The newest append is never stale, however long it is.
            late = min(self._lag, (len(self._unheard) - max(self._newest, size)) // size)
            self._steady += 1
            if self._steady > _STEADY_BEATS:
                # No backlog has come, so the caller had only paused.
                self._lag = min(self._lag, len(self._unheard) // size)
            skipped = late if late > self._most_lag else 0
            self._lag -= skipped
            taken = bytes(self._unheard[: (skipped + 1) * size])
            del self._unheard[: len(taken)]
        return passed + taken[:-size], taken[-size:]

    def forgive(self) -> None:
        """The caller has stopped on purpose, so what comes next is on time."""
        with self._lock:
            self._lag = self._newest = 0


class Frame(NamedTuple):
    number: int
    data: bytes


class RowState(NamedTuple):
    steps: int
    model: bytes | None
    unheard: bytes = b""
    lag: int = 0


class Seat:
    """A call, as the runner and the event loop share it."""

    def __init__(self, ear: Ear) -> None:
        self.ear = ear
        self.exports_model = True
        # These two are the runner's.
        self.row = self.steps = 0


class FrameRunner(Runner[Seat, Frame, RowState]):
    def __init__(self, model: FrameModel, rows: int, frame_samples: int) -> None:
        self._model = model
        self._shape = (rows, frame_samples)
        self._seats: dict[str, Seat] = {}

    def step(self, batch: Batch[Seat, RowState]) -> Iterator[Outcome[Frame, RowState]]:
        yield from map(self._export, batch.export)
        for id in (*batch.finished, *batch.aborted):
            self._seats.pop(id, None)
        for new in batch.new:
            try:
                self._seat(new.input, new.row, new.state)
                self._seats[new.id] = new.input
            except Exception as error:
                yield Failed(new.id, error)
        heard, active = np.zeros(self._shape, np.float32), np.zeros(self._shape[0], np.bool_)
        stepping = {}
        for id in (*(new.id for new in batch.new), *(old.id for old in batch.running)):
            if (seat := self._seats.get(id)) is not None:
                try:
                    heard[seat.row] = self._hear(seat, batch.missed_beats)
                    active[seat.row], stepping[id] = True, seat
                except Exception as error:
                    yield Failed(id, error)
        if stepping:
            said = self.say(heard, active)
            for id, seat in stepping.items():
                seat.steps += 1
                yield Result(id, Frame(seat.steps, said[seat.row].tobytes()))

    def say(self, heard: Samples, active: NDArray[np.bool_]) -> NDArray[np.int16]:
        said = np.asarray(self._model.step(heard, active))
        if said.shape != self._shape:
            raise ValueError(f"step must return the shape {self._shape}, not {said.shape}")
        scaled = np.rint(np.nan_to_num(said).clip(-1, 1) * _FULL_SCALE)
        samples: NDArray[np.int16] = scaled.clip(None, _FULL_SCALE - 1).astype("<i2")
        return samples

    def _export(self, id: str) -> Outcome[Frame, RowState]:
        seat = self._seats[id]
        try:
            model = self._model.export(seat.row) if seat.exports_model else None
        except Exception as error:
            return Failed(id, error)
        return Exported(id, RowState(seat.steps, model, *seat.ear.contents()))

    def _seat(self, seat: Seat, row: int, state: RowState | None) -> None:
        seat.row, seat.steps = row, state.steps if state else 0
        self._model.reset(row)
        if state is not None and state.model is not None:
            try:
                self._model.restore(row, state.model)
            except Exception as error:
                _log.warning("row cannot be restored", cause=repr(error))
                self._model.reset(row)

    def _hear(self, seat: Seat, missed_beats: int) -> Samples:
        seat.ear.fall_behind(missed_beats)
        stale, frame = seat.ear.next_frame()
        if stale:
            self._model.skip(seat.row, _as_floats(stale).reshape(-1, self._shape[1]))
        return _as_floats(frame)


def _as_floats(samples: bytes) -> Samples:
    return np.frombuffer(samples, "<i2").astype(np.float32) / np.float32(_FULL_SCALE)
