"""A worker and its states: serving, falling asleep, asleep, hung, dead or draining."""

import asyncio
from collections.abc import Callable
from functools import partial

import anyio
import structlog
from anyio.abc import TaskGroup
from msgspec import Struct, field

from broker import Broker
from broker.concurrency.background_tasks import ends_task, keep_running
from broker.fleet.members import Ack, Order
from broker.schema.member import State
from broker.sessions.claim import Claim
from stayline import Adapter, EngineDead, LoadContext
from workers.audio.end_of_turn import EndOfTurn
from workers.audio.vad import Choice, Detector
from workers.handover import Handover
from workers.pools.client import PoolClient
from workers.pools.messages import DIALECT as POOL_DIALECT
from workers.session.base_runtime import BaseRuntime, Blame
from workers.session.caches import MAX_CACHE_SIZE
from workers.session.command_loop import TurnModels
from workers.session.hooks import overrides, version_of
from workers.session.pool_runtime import PoolRuntime
from workers.session.runtime import Runtime
from workers.session.watchdog import Step, Watchdog
from workers.slots import Slots

_log = structlog.get_logger()

_HEALTH_INTERVAL = 0.25


class WorkerSettings(Struct, frozen=True, kw_only=True):
    model: str
    slots: int = 8
    step_timeout: float = 60
    drain_timeout: float = 25
    vad: Choice = "auto"
    weight: float | None = None
    end_of_turn: EndOfTurn = field(default_factory=EndOfTurn)
    max_cache_size: int = MAX_CACHE_SIZE

    @property
    def load_context(self) -> LoadContext:
        return LoadContext(model=self.model, slots=self.slots, step_timeout=self.step_timeout)


class Worker:
    """Serves sessions with a loaded adapter. Its background tasks run in `tasks`."""

    def __init__(
        self, broker: Broker, adapter: Adapter, settings: WorkerSettings, tasks: TaskGroup
    ) -> None:
        self.drained = asyncio.Event()
        self._broker = broker
        self._adapter = adapter
        self._settings = settings
        self._tasks = tasks
        self._watchdog = Watchdog(settings.step_timeout)
        self._turn_models = TurnModels(Detector(settings.vad), settings.end_of_turn)
        self._pools = PoolClient(broker, tasks, self._watchdog.paused)
        is_turn_based = not adapter.capabilities.proactive
        self._slots = Slots(
            broker, self._new_runtime, tasks, settings.slots, is_turn_based=is_turn_based
        )
        self._slots.queue.weight = broker.member.weight = settings.weight
        broker.member.adapter_version = version_of(adapter)
        self._state: State = "serving"
        self._hung = self._dead = False
        self._asleep = self._freed = False
        self._drain_deadline: float | None = None
        self._drain_report: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._falling_asleep = anyio.CancelScope()
        self._sleep_or_wake = asyncio.Lock()
        self._set_state("serving")
        broker.orders.handler = self._handle_order
        tasks.start_soon(keep_running, self._slots.run)
        tasks.start_soon(keep_running, self._watch_steps)
        tasks.start_soon(keep_running, self._watch_health)

    def _new_runtime(self, claim: Claim) -> BaseRuntime:
        adapter, max_cache_size = self._adapter, self._settings.max_cache_size
        if claim.lease.dialect == POOL_DIALECT:
            return PoolRuntime(adapter, self._watchdog, claim, self._pools, max_cache_size)
        return Runtime(
            adapter, self._watchdog, claim, self._turn_models, self._pools, max_cache_size
        )

    @property
    def healthy(self) -> bool:
        return not (self._hung or self._dead)

    @property
    def state(self) -> State:
        if self.healthy or self._state == "draining":
            return self._state
        return "dead" if self._dead else "hung"

    def _set_state(self, state: State) -> None:
        if self._state != "draining":
            self._state = state
        self._slots.set_open(self.state == "serving")
        self._broker.set_state(self.state)

    async def _handle_order(self, order: Order) -> Ack:
        if order.action == "drain":
            self.drain()
            return Ack(ok=True, detail=await asyncio.shield(self._drain_report))
        if order.action not in ("sleep", "wake"):
            return Ack(ok=False, detail=f"does not know the order {order.action!r}")
        if order.action == "wake":
            self._falling_asleep.cancel()
        async with self._sleep_or_wake:
            if self._state == "draining":
                return Ack(ok=False, detail="is draining")
            task = asyncio.current_task()
            try:
                return await (self._sleep() if order.action == "sleep" else self._wake())
            except BaseException as error:
                if ends_task(error, task):
                    raise
                _log.exception("adapter failed", step=order.action)
                return Ack(ok=False, detail=f"the adapter raised {error!r}")

    # Draining

    def drain(self, timeout: float | None = None) -> None:
        """Hand over every session, then set `drained`. A later call can only shorten the wait."""
        timeout = self._settings.drain_timeout if timeout is None else timeout
        deadline = anyio.current_time() + timeout
        if self._drain_deadline is None:
            _log.info("draining", sessions=len(self._slots.runtimes))
            self._falling_asleep.cancel()
            self._set_state("draining")
            self._tasks.start_soon(self._drain)
        self._drain_deadline = min(deadline, self._drain_deadline or deadline)

    async def _drain(self) -> None:
        handover = Handover(self._slots, self._broker.store)

        def report(outcome: str) -> None:
            if not self._drain_report.done():
                self._drain_report.set_result(f"{handover.summary}; {outcome}")

        await handover.run(
            lambda: self._drain_deadline or 0,
            lambda: report("no worker has room for the rest, so it serves them until its deadline"),
        )
        report("exiting")
        self.drained.set()

    # Sleeping

    async def _sleep(self) -> Ack:
        if self._asleep and self._freed:
            return Ack(ok=True, detail="was asleep", freed_bytes=0)
        self._set_state("falling_asleep")
        handover = Handover(self._slots, self._broker.store)
        deadline = anyio.current_time() + self._settings.drain_timeout
        with anyio.CancelScope() as self._falling_asleep:
            await handover.run(lambda: deadline, lambda: None)
            await handover.wait_until_freed()
        if self._falling_asleep.cancelled_caught:
            return Ack(ok=False, detail="was told to wake or drain before it slept")
        # Set this first: if `sleep` fails halfway, the worker must not serve until `wake` succeeds.
        self._asleep = True
        self._set_state("asleep")
        with self._watchdog.step("sleep", ""):
            freed = int(await self._adapter.sleep(self._settings.load_context) or 0)
        self._freed = True
        _log.info("asleep", freed_bytes=freed)
        detail = f"{handover.summary}; freed {freed} bytes"
        return Ack(ok=True, detail=detail, freed_bytes=freed)

    async def _wake(self) -> Ack:
        was_asleep = self._asleep
        if was_asleep:
            self._freed = False
            with self._watchdog.step("wake", ""):
                await self._adapter.wake(self._settings.load_context)
            self._asleep = False
            _log.info("awake")
        self._set_state("serving")
        return Ack(ok=True, detail="is serving" if was_asleep else "was awake")

    # Health

    async def _watch_steps(self) -> None:
        await self._watchdog.watch(self._on_overdue_change, self._on_stall)

    def _on_stall(self, seconds: float, step: Step | None) -> None:
        if step is None and not self._slots.runtimes:
            return
        _log.warning(
            "worker was blocked",
            adapter=type(self._adapter).__name__,
            step=step and step.name,
            session=step and step.session_id,
            seconds=round(seconds, 1),
        )
        self._broker.allow_for_stall(seconds)
        # The liveness timeout cannot grow to cover this stall. If it did not count as a crash, the
        # session that caused it would stall one worker after another, for ever.
        if 2 * seconds > self._settings.step_timeout:
            for runtime in self._slots.runtimes:
                runtime.claim.clears_blame = False

    def _on_overdue_change(self) -> None:
        overdue = self._watchdog.overdue
        if self._hung != bool(overdue):
            self._hung = bool(overdue)
            self._set_state(self._state)
            if overdue:
                step = overdue[0]
                _log.error("step is past its deadline", session=step.session_id, step=step.name)
                # A probe's session is not to blame, because the model had stalled before it.
                culprit = None if step.was_probe else step.session_id
                self._tasks.start_soon(self._give_up, lambda id: "hung" if id == culprit else None)
            else:
                _log.info("overdue steps have returned")

    async def _give_up(self, blame: Callable[[str], Blame]) -> None:
        await self._slots.wait_for_claims()
        runtimes = self._slots.runtimes
        jobs = [(r.claim, partial(r.give_up, blame(r.claim.session_id))) for r in runtimes]
        await asyncio.gather(*(claim.guarded(job) for claim, job in jobs))

    async def _watch_health(self) -> None:
        has_check, has_logged = overrides(self._adapter, "check_health"), False
        while True:
            await asyncio.sleep(_HEALTH_INTERVAL)
            death: Exception | None = self._watchdog.death
            step = self._watchdog.step("check_health", "")
            try:
                if has_check:
                    with step:
                        await self._adapter.check_health()
            except EngineDead as error:
                death = error
            except BaseException as error:
                if ends_task(error, step.task):
                    raise
                if not has_logged:
                    has_logged = True
                    _log.exception("check_health raised an error other than EngineDead")
            if self._dead != (death is not None):
                self._dead = death is not None
                self._set_state(self._state)
                if self._dead:
                    _log.error("model is dead", cause=str(death), exc_info=death)
                    await self._give_up(lambda _: "crashed")
                else:
                    _log.info("model has recovered")
