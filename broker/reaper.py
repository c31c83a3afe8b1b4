"""Ends sessions whose deadline has passed, and frees those of dead processes.

Every process reaps. Each script checks its own case again, so two reapers never do harm.
"""

import asyncio
from collections.abc import Callable

import structlog

from broker import messages
from broker.keys import ShardKeys
from broker.lease import milliseconds
from broker.metrics import REAPED
from broker.store import Store
from stayline import StaylineError

_log = structlog.get_logger()

BATCH = 32
_LONGEST_PAUSE = 0.05


class Reaper:
    def __init__(
        self,
        store: Store,
        liveness_timeout: float,
        witness: Callable[[], str | None] = lambda: None,
    ) -> None:
        self._store = store
        self._witness = witness
        self._timeout_ms = milliseconds(liveness_timeout)
        self._pause = min(_LONGEST_PAUSE, liveness_timeout / 6)

    async def run(self) -> None:
        while True:
            try:
                pause = min([await self.reap_batch(shard) for shard in self._store.shards])
            except StaylineError as error:
                _log.warning("cannot reap", cause=error.message)
                pause = self._pause
            await asyncio.sleep(pause)

    async def reap_batch(self, shard: ShardKeys) -> float:
        """Returns how long to wait before the next."""
        find = messages.FindDue(
            timeout_ms=self._timeout_ms,
            limit=BATCH,
            channels=shard.presence(""),
            witness=self._witness(),
        )
        due = await self._store.script(
            "due", [*shard.of_fleet, shard.holdings, shard.deadlines], find
        )
        calls: list[messages.ControlCall] = [messages.Expire(session=s) for s in due.sessions]
        for holding in due.holdings:
            process, _, session = holding.rpartition("/")
            calls.append(
                messages.Evict(session=session, process=process, timeout_ms=self._timeout_ms)
            )
        if all(await asyncio.gather(*map(self._reap, calls))) and len(calls) >= BATCH:
            return 0
        return self._pause if due.wait_ms is None else min(self._pause, due.wait_ms / 1000)

    async def _reap(self, call: messages.ControlCall) -> bool:
        try:
            reply = await self._store.attempt(call)
        except StaylineError as error:
            _log.warning("cannot reap", session=call.session, cause=error.message)
            return False
        if reply.outcome == "ok":
            REAPED.labels("expired" if isinstance(call, messages.Expire) else "evicted").inc()
        return True
