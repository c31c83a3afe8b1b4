"""Opens and resumes pool sessions for all the calls of one worker."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress

import anyio
from anyio.abc import TaskGroup, TaskStatus

from broker import Attachment, Broker, Timeouts
from broker.concurrency.backoff import Backoff
from broker.schema.layout import require_newest
from stayline import StaylineError
from workers.pools import messages
from workers.pools.channel import unavailable

# No keys file can name this tenant, so no caller or backend can join a pool session.
_TENANT = "(pools)"
# How long a pool session waits for the next worker of its call.
_DISCONNECT_GRACE = 5.0
# A call opens several pool sessions a minute, so their timelines are not kept for long.
_TIMELINE_TTL = 60.0
# A call survives an outage of Redis, so its request waits for the end of one.
_MAX_OUTAGE = 30.0


class PoolClient:
    """Joins the fleet a second time on first use, because a member writes only one kind of log."""

    def __init__(
        self, worker: Broker, tasks: TaskGroup, waiting: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self.waiting = waiting
        """Encloses each wait for a pool, so that a slow pool does not count as a hang here."""
        self.spawn = worker.spawn
        self._worker = worker
        self._tasks = tasks
        self._member: Broker | None = None
        self._joining = asyncio.Lock()

    async def open(self, pool: str, timeout: float) -> Attachment:
        require_newest(self._worker.store.layout, "A pool")
        timeouts = Timeouts(
            idle_ttl=None,
            max_length=None,
            queue=timeout,
            takeover=timeout,
            disconnect_grace=_DISCONNECT_GRACE,
            timeline_ttl=_TIMELINE_TTL,
        )
        backoff, deadline = Backoff(), anyio.current_time() + _MAX_OUTAGE
        while True:
            try:
                member = await self._joined(deadline)
                return await member.open(
                    pool,
                    timeouts=timeouts,
                    tenant=_TENANT,
                    dialect=messages.DIALECT,
                    allows_pool=True,
                )
            except StaylineError as error:
                if error.code == "model_not_found":
                    cause = f"has never had a worker: start one with --model={pool}"
                    raise unavailable(pool, cause) from None
                if error.code != "redis_unavailable" or anyio.current_time() > deadline:
                    raise unavailable(pool, f"cannot be used: {error.message}") from None
            await backoff.wait()

    async def resume(self, session_id: str) -> Attachment | None:
        """Take a session over from this call's previous worker. Returns `None` if that fails."""
        with suppress(StaylineError):
            member = await self._joined(anyio.current_time() + _MAX_OUTAGE)
            attachment = await member.resume_without_token(session_id, _TENANT)
            if attachment.lease.state != "ended":
                return attachment
            attachment.abandon()
        return None

    async def _joined(self, deadline: float) -> Broker:
        async with self._joining:
            while self._member is None:
                try:
                    self._member = await self._tasks.start(self._stay_joined)
                except StaylineError:
                    if anyio.current_time() > deadline:
                        raise
                    await asyncio.sleep(0.1)
            return self._member

    async def _stay_joined(self, task_status: TaskStatus[Broker]) -> None:
        async with self._worker.join_as_pool_client() as member:
            task_status.started(member)
            await anyio.sleep_forever()
