"""Times every call into an adapter, and reports calls that miss their deadline.

Such a call is a step. A worker counts as hung only when a step has run for a whole timeout, and the
model has produced nothing for any session during the second half of that time.
"""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import structlog

from broker.concurrency.background_tasks import ends_task
from stayline import EngineDead, SessionContext, StaylineError
from workers.metrics import ADAPTER_ERRORS

_log = structlog.get_logger()

_T = TypeVar("_T")
_Context = TypeVar("_Context", bound=SessionContext)

# If the event loop is blocked for this long, the log names the step that was running.
_STALL = 1.0


class StepTimeout(Exception):
    """The watchdog cancelled a step."""


class Step:
    """One call into an adapter. Its age restarts from zero each time that it is entered."""

    def __init__(self, watchdog: "Watchdog", name: str, session_id: str) -> None:
        self.name = name
        self.session_id = session_id
        self.task = asyncio.current_task()
        self.timed_out = self.was_probe = False
        self._watchdog = watchdog
        self._entered = False
        self._since = math.inf

    def __enter__(self) -> None:
        self._entered, self._watchdog.ages[self], self._since = True, 0, time.monotonic()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._entered = False
        self.pause()
        if self.timed_out and self.task is not None:
            self.timed_out = False
            # As in `asyncio.timeout`, someone else's cancellation passes through.
            if not self.task.uncancel() and kind is asyncio.CancelledError:
                raise StepTimeout("The step took longer than --step-timeout")

    def pause(self) -> None:
        """Stop the clock while the step waits for the caller to speak."""
        watchdog = self._watchdog
        watchdog.ages.pop(self, None)
        if watchdog.slow_step is None and time.monotonic() - self._since > _STALL:
            watchdog.slow_step = self
        self._since = math.inf
        if watchdog.probe is self:
            watchdog.end_probe()

    def resume(self) -> None:
        if self._entered:
            self._watchdog.ages[self], self._since = 0, time.monotonic()


class Watchdog:
    """Tracks the age of every running step.

    Callers often interrupt a response before its deadline, which would hide a hung model. So once
    responses have waited for half the timeout in total without output, one becomes the probe. The
    probe is not cancelled until it yields a chunk or misses its deadline.
    """

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.ages: dict[Step, float] = {}
        """How long each running step has run, counted in ticks of `watch`."""
        self.overdue: list[Step] = []
        self.slow_step: Step | None = None
        """The first step since the last tick that ended after more than `_STALL` seconds."""
        self.probe: Step | None = None
        self.death: EngineDead | None = None
        """An `EngineDead` that a step raised. The worker does not recover from it."""
        self._probe_ended = asyncio.Event()
        self._waited = 0.0
        """How long responses have waited, in total, since the model's last output."""
        self._since_output = math.inf
        self._abandoned: set[asyncio.Task[None]] = set()

    def step(self, name: str, session_id: str) -> Step:
        return Step(self, name, session_id)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stop the clock of this task's step, while it waits for something with its own timeout."""
        task = asyncio.current_task()
        steps = [step for step in self.ages if step.task is task]
        for step in steps:
            step.pause()
        try:
            yield
        finally:
            for step in steps:
                step.resume()

    def note_output(self) -> None:
        self._waited = self._since_output = 0
        if self.probe is not None:
            self.end_probe()

    async def call(self, method: Callable[[_Context], Awaitable[_T]], context: _Context) -> _T:
        """Run a step. Raises only `StaylineError`, `EngineDead` or the task's own cancellation."""
        step = self.step(method.__name__, context.session.id)
        try:
            with step:
                return await method(context)
        except EngineDead as death:
            self.death = self.death or death
            raise
        except BaseException as error:
            raise error_to_raise(error, step) from None

    async def iterate(
        self,
        method: Callable[[_Context], AsyncIterator[object]],
        context: _Context,
        check: Callable[[object], _T],
    ) -> AsyncGenerator[_T]:
        """Run a generator, with one step for each value. Raises the same exceptions as `call`."""
        step = self.step(method.__name__, context.session.id)
        try:
            values = method(context)
            try:
                while True:
                    with step:
                        value = await anext(values)
                    self.note_output()
                    yield check(value)
            finally:
                with step:
                    if (close := getattr(values, "aclose", None)) is not None:
                        await close()
        except (StopAsyncIteration, GeneratorExit):
            return
        except EngineDead as death:
            self.death = self.death or death
            raise
        except BaseException as error:
            raise error_to_raise(error, step) from None

    def stop(self, task: asyncio.Task[None]) -> None:
        """Cancel a task without waiting for it.

        An overdue step is left to run, because only its return can show that the model works again.
        """
        if not any(step and step.task is task for step in (*self.overdue, self.probe)):
            task.cancel()
        self._abandoned.add(task)
        task.add_done_callback(self._abandoned.discard)

    def keep_as_probe(self, task: asyncio.Task[None]) -> None:
        """Make this interrupted response the probe, if one is needed. `stop` then lets it run."""
        if self.probe is not None:
            return
        for step, age in self.ages.items():
            # Count only the earlier waits. One long wait is no reason to delay a barge-in.
            if step.task is task and self._waited - age > self.timeout / 2:
                self.probe, step.was_probe = step, True
                self._probe_ended.clear()

    def end_probe(self) -> None:
        self.probe = None
        self._probe_ended.set()

    def is_probing(self, session_id: str) -> bool:
        return self.probe is not None and self.probe.session_id == session_id

    async def wait_for_probe(self, session_id: str) -> None:
        """Wait while this session has the probe. Interrupting the adapter would void the result."""
        while self.is_probing(session_id):
            await self._probe_ended.wait()

    async def watch(
        self, on_change: Callable[[], None], on_stall: Callable[[float, Step | None], None]
    ) -> None:
        # Ages count ticks, so a pause of the whole process makes no step overdue.
        tick = min(self.timeout / 10, 0.25)
        while True:
            began, self.slow_step = time.monotonic(), None
            await asyncio.sleep(tick)
            if (stall := time.monotonic() - began - tick) > _STALL:
                on_stall(stall, self.slow_step or next(iter(self.ages), None))
            if (overdue := self._advance(tick)) != self.overdue:
                self.overdue = overdue
                on_change()
                if self.probe in overdue:
                    self.end_probe()

    def _advance(self, tick: float) -> list[Step]:
        self._since_output += tick
        if any(step.name == "respond" for step in self.ages):
            self._waited += tick
        model_works = self._since_output < self.timeout / 2
        overdue = []
        for step in self.ages:
            self.ages[step] += tick
            if self.ages[step] <= self.timeout:
                continue
            if model_works and step.session_id and step.task and not step.timed_out:
                # Only this session is stuck. If it also ignores the cancellation, it is overdue.
                self.ages[step], step.timed_out = 0, True
                step.task.cancel()
            else:
                overdue.append(step)
        return overdue


def error_to_raise(error: BaseException, step: Step) -> BaseException:
    """Return what to raise for an exception from an adapter, which may even be `SystemExit`."""
    if ends_task(error, step.task):
        return error
    ADAPTER_ERRORS.labels(step.name).inc()
    _log.error("adapter failed", session=step.session_id, step=step.name, exc_info=error)
    if isinstance(error, StaylineError):
        return error
    cause = f"{type(error).__name__}: {error}".removesuffix(": ")
    return StaylineError("engine_error", f"The model failed in {step.name}. {cause}")
