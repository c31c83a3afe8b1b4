"""Joins a gateway or a worker to the fleet, and runs its background tasks."""

import random
import re
import time
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager

import anyio
import structlog
from anyio.abc import TaskGroup

from broker.concurrency.background_tasks import BackgroundTasks, keep_running
from broker.connection.errors import error_for
from broker.fleet.eviction_check import warn_of_eviction
from broker.fleet.liveness import Liveness
from broker.fleet.orders import Orders
from broker.fleet.overload import OverloadGuard
from broker.fleet.shards import ServedShards
from broker.monitoring.metrics import BACKLOG
from broker.schema import layout, messages
from broker.schema.keys import lex_range, new_process_id, new_session_id, shard_of
from broker.schema.lease import Lease, Quota, Route, Timeouts, digest, milliseconds, new_token
from broker.schema.member import Member, Role, State
from broker.sessions.attachment import Attachment
from broker.sessions.displacer import Displacer
from broker.sessions.lease_holder import ShardServices
from broker.sessions.model_queue import ModelQueue
from broker.sessions.registry import Acquisition, Registry
from broker.sessions.resume import resume_session
from broker.store import Store
from stayline import StaylineError, __version__

_log = structlog.get_logger()

_DEFAULT_TIMEOUTS = Timeouts()
_NO_QUOTA = Quota()
_MIN_QUEUE_TIMEOUT = 1.0


class Broker:
    """One process's access to the fleet. Gateways open and resume sessions. Workers use `queue`."""

    def __init__(
        self,
        store: Store,
        tasks: TaskGroup,
        process: str,
        member: Member,
        liveness: Liveness,
        rewrite_window: float,
        max_lag: float | None,
    ) -> None:
        self.store = store
        self.process = process
        self.member = member
        self._background = BackgroundTasks(_log_failure)
        tasks.start_soon(self._cancel_background_on_exit)
        self._liveness = liveness
        self.spawn = spawn = self._background.start
        """Runs a job until it ends, or until this process leaves the fleet."""
        model = member.model
        self.registry = Registry(store, process, "generation" if model is None else "term", spawn)
        # A pool client shares its process, and so its metrics, with a worker.
        has_metrics = member.role != "pool_client"
        self.overload = overload = OverloadGuard(max_lag, has_metrics=has_metrics)
        self._rewrite_window = rewrite_window
        self.queue: ModelQueue | None = None
        if model:
            self.queue = ModelQueue(store, process, model, self.registry, overload, self._services)
        self._displacer = Displacer(store, process, spawn)
        self.orders = Orders(store, process, spawn)
        liveness.on_orders = self.orders.receive
        self._shards = ServedShards(
            store,
            process,
            member,
            self.registry,
            liveness,
            overload,
            tasks=tasks,
            spawn=spawn,
            on_queued=self.queue.ring if self.queue else lambda: None,
            rewrite_window=rewrite_window,
        )
        tasks.start_soon(keep_running, self.registry.run)
        tasks.start_soon(keep_running, overload.watch)
        if has_metrics:
            BACKLOG.labels("redis").set_function(
                lambda: sum(holder.writer.unstored_bytes for holder in self.registry)
            )

    def join_as_pool_client(self) -> AbstractAsyncContextManager["Broker"]:
        """Join the fleet a second time, so that this worker can open sessions on pools."""
        return join(
            self.store,
            self.member.name,
            liveness_timeout=self._liveness.timeout,
            stall_limit=self._liveness.stall_limit,
            rewrite_window=self._rewrite_window,
            role="pool_client",
        )

    async def _cancel_background_on_exit(self) -> None:
        try:
            await anyio.sleep_forever()
        finally:
            self._background.cancel()

    def _services(self, session_id: str) -> ShardServices:
        return self._shards.services(session_id)

    @property
    def ready(self) -> bool:
        """Whether this process has a current heartbeat on at least one reachable shard."""
        # Requiring every shard would let one shard's outage block resumes on all the others.
        return bool(self._liveness.alive_on - self.store.unreachable)

    def set_state(self, state: State) -> None:
        self.member.state = state
        self._liveness.announce_soon()

    def allow_for_stall(self, seconds: float) -> None:
        """Lengthen the liveness timeout, so that the process survives another stall this long."""
        self._liveness.allow_for_stall(seconds)

    async def announce(self) -> None:
        """Wait until Redis has the current value of `member`."""
        await self._liveness.announce()

    async def open(
        self,
        model: str,
        *,
        timeouts: Timeouts = _DEFAULT_TIMEOUTS,
        queue_limit: int = 1024,
        tenant: str = "default",
        quota: Quota = _NO_QUOTA,
        dialect: str = "duplex",
        displaceable: bool = False,
        webhooks: bool = False,
        traceparent: str | None = None,
        allows_pool: bool = False,
    ) -> Attachment:
        """Create a session and add it to the model's queue. Return without waiting for a worker.

        With `displaceable`, the session takes part in displacement (broker/sessions/displacer.py).
        The caller must then report the client's own acks, with `acknowledge(..., by_client=True)`.
        """
        if webhooks or timeouts.transcript_ttl:
            layout.require_newest(self.store.layout, "Keeping a record")
        timeout = await self._wait_for_admission(timeouts.queue, queue_limit)
        shard, max_sessions = await self._choose_shard(tenant, quota)
        session_id, token = new_session_id(shard), new_token()
        with self.registry.acquiring(session_id, opening=True) as acquisition:
            call = messages.Open(
                session=session_id,
                gateway=self.process,
                owner=acquisition.owner,
                token=digest(token),
                tenant=tenant,
                dialect=dialect,
                queue_limit=queue_limit,
                idle_ttl_ms=None if timeouts.idle_ttl is None else milliseconds(timeouts.idle_ttl),
                disconnect_grace_ms=milliseconds(timeouts.disconnect_grace),
                queue_timeout_ms=milliseconds(timeout),
                takeover_timeout_ms=milliseconds(timeouts.takeover),
                close_timeout_ms=milliseconds(timeouts.close),
                max_length_ms=milliseconds(timeouts.max_length) if timeouts.max_length else None,
                timeline_ttl_ms=milliseconds(timeouts.timeline_ttl),
                max_sessions=max_sessions,
                opens_per_minute=quota.opens_per_minute,
                displaceable=displaceable or None,
                webhooks=webhooks,
                traceparent=traceparent,
                allows_pool=allows_pool or None,
            )
            if timeouts.transcript_ttl:
                call.transcript_ttl_ms = milliseconds(timeouts.transcript_ttl)
            reply = await self.store.attempt(call, Route(model))
            while displaceable and reply.may_displace:
                if not await self._displacer.free_quota(tenant, model):
                    break
                _, call.max_sessions = await self._choose_shard(tenant, quota)
                reply = await self.store.attempt(call, Route(model))
            if reply.outcome == "model_not_found" and model in self.store.known_models:
                message = f"No worker is serving the model {model!r} right now"
                raise StaylineError("resource_exhausted", message, retryable=True)
            if reply.outcome != "ok" or reply.lease is None:
                raise error_for(reply)
            attachment = self._attach(reply.lease, 0, token, acquisition)
            if displaceable:
                self._displacer.watch(attachment)
            return attachment

    async def _wait_for_admission(self, timeout: float, max_waiting: int) -> float:
        """Wait for the overload guard to admit a session. Return the remaining queue timeout."""
        if not self.overload.is_lagging:
            return timeout
        began = time.monotonic()
        if not await self.overload.admits_within(timeout, max_waiting):
            message = "This gateway is overloaded. Try another gateway"
            raise StaylineError("gateway_overloaded", message, retryable=True)
        return max(timeout - (time.monotonic() - began), min(timeout, _MIN_QUEUE_TIMEOUT))

    async def _choose_shard(self, tenant: str, quota: Quota) -> tuple[int, int | None]:
        """Return a new session's shard, and how many sessions its tenant may have there."""
        store, max_sessions = self.store, quota.max_sessions
        if quota == _NO_QUOTA:
            return random.choice(store.reachable(store.layout.shards)).number, None
        # A script can count only within a shard, so a tenant with a quota always uses one shard.
        shard, previous_shards = layout.tenant_shards(tenant, store.layout)
        if max_sessions is not None:
            # Sessions that were opened before shards were added still count against the quota.
            for key in (store.shards[number].tenancies for number in previous_shards):
                max_sessions -= await store.command("ZLEXCOUNT", key, *lex_range(tenant))
        return shard, max_sessions

    async def resume(
        self,
        session_id: str,
        token: str,
        cursor: int,
        *,
        tenant: str = "default",
        generation: int | None = None,
        from_acked: bool = False,
    ) -> Attachment:
        """Attach to a session, to read the events after `cursor`. The session needs no worker.

        A session that has just ended can be resumed too, but only to replay its events. With
        `from_acked`, the attachment reads all unacknowledged events, wherever `cursor` is.
        """
        return await self._resume(session_id, token, cursor, tenant, generation, from_acked)

    async def resume_without_token(self, session_id: str, tenant: str) -> Attachment:
        """Like `resume` with `from_acked`, for a caller that is known to own the session."""
        return await self._resume(session_id, None, 0, tenant, None, from_acked=True)

    async def _resume(
        self,
        session_id: str,
        token: str | None,
        cursor: int,
        tenant: str,
        generation: int | None,
        from_acked: bool,
    ) -> Attachment:
        if (shard_of(session_id) or 0) >= len(self.store.shards):
            await self.store.sync_layout()
        current = await self.store.whereabouts(session_id)
        if current.tenant != tenant:
            raise error_for(messages.Reply(outcome="unknown_session"))
        next_token = new_token()
        with self.registry.acquiring(session_id) as acquisition:
            call = messages.Resume(
                session=session_id,
                gateway=self.process,
                owner=acquisition.owner,
                generation=current.generation if generation is None else generation,
                token=digest(token or ""),
                without_token=token is None,
                from_acked=from_acked,
                new_token=digest(next_token),
                cursor=cursor,
                channels=self.store.shard(session_id).presence(""),
            )
            try:
                lease = await resume_session(self.store, call, current.route)
            except StaylineError as error:
                if error.code != "fenced":
                    raise
                raise _resume_conflict(generation) from None
            token = next_token if lease.gateway_owner == acquisition.owner else token or ""
            cursor = lease.events_acked if from_acked else cursor
            return self._attach(lease, cursor, token, acquisition)

    def _attach(
        self, lease: Lease, cursor: int, token: str, acquisition: Acquisition
    ) -> Attachment:
        attachment = Attachment(self._services(lease.id), lease, cursor, token)
        is_behind = acquisition.missed_feed or cursor != lease.events_head
        attachment.needs_log = is_behind or lease.state == "ended"
        self.registry.add(attachment)
        return attachment


def _log_failure(error: BaseException) -> None:
    _log.error("background task failed", exc_info=error)


def _resume_conflict(expected_generation: int | None) -> StaylineError:
    if expected_generation is None:
        return StaylineError("resume_raced", "Another resume came first", retryable=True)
    return StaylineError(
        "session_resume_conflict", f"The session is not at generation {expected_generation}"
    )


@asynccontextmanager
async def join(
    store: Store,
    name: str,
    *,
    liveness_timeout: float = 3.0,
    stall_limit: float | None = None,
    model: str | None = None,
    slots: int | None = None,
    rewrite_window: float = 5.0,
    max_lag: float | None = None,
    is_pool: bool = False,
    role: Role | None = None,
) -> AsyncIterator[Broker]:
    """Join the fleet until the block exits: as a worker if `model` is given, else as a gateway.

    The process still counts as alive while its event loop is blocked for up to `stall_limit`. It
    keeps the last `rewrite_window` seconds of its writes, to resend them if Redis loses them. While
    its calls run more than `max_lag` seconds late, new sessions must wait.
    """
    if not re.fullmatch(r"[\w.-]{1,128}", name):
        raise StaylineError("invalid_name", "A process's name holds only letters, digits and _ . -")
    process = new_process_id(name)
    role = role or ("gateway" if model is None else "worker")
    member = Member(
        name=name, role=role, version=__version__, state="serving", model=model, slots=slots
    )
    member.shards, member.features = len(store.shards), [*layout.FEATURES]
    if is_pool:
        layout.require_newest(store.layout, "A pool")
        member.is_pool = True
    if role != "pool_client":
        await warn_of_eviction(store)
    stall_limit = stall_limit or liveness_timeout / 2
    liveness = Liveness(store, process, member, liveness_timeout, stall_limit)
    async with liveness.running(), anyio.create_task_group() as tasks:
        broker = Broker(store, tasks, process, member, liveness, rewrite_window, max_lag)
        try:
            yield broker
        finally:
            liveness.on_orders = lambda orders: None
        tasks.cancel_scope.cancel()
