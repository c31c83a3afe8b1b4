"""Ends sessions whose deadline has passed, and releases the sessions of dead processes.

Every process runs a reaper, and the reapers take turns to poll Redis. Each script rechecks its
condition, so concurrent reapers are safe.
"""

import asyncio
import time
from collections.abc import Callable

import anyio
import structlog

from broker.concurrency.backoff import Backoff
from broker.monitoring.metrics import REAPED
from broker.schema import messages
from broker.schema.keys import ShardKeys
from broker.schema.lease import Route, milliseconds, new_owner
from broker.store import Store
from stayline import StaylineError

_log = structlog.get_logger()

BATCH = 32
# Only the first shard is polled at every turn.
_OTHER_SHARDS_TURNS = 5
# The event loop rounds a timer to whole milliseconds, so the timer can fire early.
_TIMER_ERROR = 0.002


class Reaper:
    def __init__(
        self,
        store: Store,
        liveness_timeout: float,
        witness: Callable[[ShardKeys], str | None] = lambda shard: None,
    ) -> None:
        self._store = store
        self._witness = witness
        self._timeout = liveness_timeout
        self._id = new_owner()
        self._turn_at: dict[int, float] = {}
        self._primaries: dict[int, str] = {}
        self._wake_others = asyncio.Event()

    async def run(self, shard: ShardKeys) -> None:
        """Reap a shard. Every shard shows a dead process, so one polls often and wakes the rest."""
        backoff = Backoff()
        while True:
            try:
                wait, backoff = await self.reap_batch(shard), Backoff()
                if shard is self._store.reachable()[0]:
                    await asyncio.sleep(wait)
                else:
                    with anyio.move_on_after(wait):
                        await self._wake_others.wait()
            except StaylineError as error:
                if backoff.is_first_failure:
                    _log.warning("cannot reap", shard=shard.number, cause=error.message)
                await backoff.wait()

    async def reap_batch(self, shard: ShardKeys) -> float:
        """Reap one batch. Return the seconds until this reaper should poll again."""
        store, timeout_ms = self._store, milliseconds(self._timeout)
        primary = store.primary_of(shard)
        if is_new := self._primaries.setdefault(shard.number, primary) != primary:
            _log.info("new primary", shard=shard.number, server=primary)
        is_first = shard is store.reachable()[0]
        find = messages.FindDue(
            reaper=self._id,
            timeout_ms=timeout_ms,
            limit=BATCH,
            channels=shard.presence(""),
            witness=self._witness(shard),
            reconnected=store.topology.has_failed_within(self._timeout, shard.shard) or None,
            new_primary=is_new or None,
        )
        if time.monotonic() >= self._turn_at.get(shard.number, 0) - _TIMER_ERROR:
            find.turns = 1 if is_first else _OTHER_SHARDS_TURNS
        # While a hash slot moves, a script fails if one of its keys is absent, so heartbeats fail.
        # `missing_key` makes this script fail too. Otherwise the shard would miss its own outage.
        keys = [*shard.of_fleet, shard.holdings, shard.deadlines, shard.missing_key]
        due = await store.script_once("fleet/find_due", keys, find)
        self._primaries[shard.number] = primary
        answered_at = time.monotonic()
        if due.turn_ms is not None:
            self._turn_at[shard.number] = answered_at + due.turn_ms / 1000
        if is_first and (due.holdings or due.wait_ms):
            self._wake_others.set()
            self._wake_others.clear()
        if due.holdings:
            # Processes that look dead here may have moved to a new primary before this one did.
            await store.topology.refresh()
            if store.primary_of(shard) != primary:
                return 0
        calls = [
            self._reap(messages.Expire(session=session, timeout_ms=timeout_ms), Route())
            for session in due.sessions
        ]
        for holding in due.holdings:
            process, _, session = holding.rpartition("/")
            evict = messages.Evict(session=session, process=process, timeout_ms=timeout_ms)
            calls.append(self._reap(evict, Route(due.models[process], worker=process)))
        if all(await asyncio.gather(*calls)) and len(calls) >= BATCH:
            return 0
        poll_at = self._turn_at[shard.number]
        if due.wait_ms is not None:
            poll_at = min(poll_at, answered_at + due.wait_ms / 1000 + _TIMER_ERROR)
        return max(poll_at - time.monotonic(), 0)

    async def _reap(self, call: messages.ControlCall, route: Route) -> bool:
        try:
            reply = await self._store.attempt(call, route)
        except StaylineError as error:
            _log.warning("cannot reap", session=call.session, cause=error.message)
            return False
        if reply.outcome == "ok":
            REAPED.labels("expired" if isinstance(call, messages.Expire) else "evicted").inc()
        return True
