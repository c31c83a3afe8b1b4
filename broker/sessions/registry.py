"""Tracks the lease holders in one process, and reconciles them with the leases in Redis."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

from broker.concurrency.background_tasks import Spawn
from broker.schema import messages
from broker.schema.keys import ShardKeys, lex_range
from broker.schema.lease import Counter, new_owner
from broker.schema.log_messages import Copy
from broker.sessions.lease_holder import LeaseHolder
from broker.store import Store
from stayline import StaylineError

# Reconciling is only a safety net, so a process with thousands of sessions does it less often.
_RECONCILE_INTERVAL, _MAX_CHECKS_PER_SECOND = 5.0, 500
_PAGE = 1000


@dataclass(eq=False)
class Acquisition:
    """An open, a resume or a claim that is in flight."""

    owner: str = field(default_factory=new_owner)
    missed_feed: bool = False
    """Whether the feed may have had entries for the session before its holder existed."""


class Registry:
    def __init__(self, store: Store, process: str, counter: Counter, spawn: Spawn) -> None:
        self._store = store
        self._process = process
        self._counter: Counter = counter
        self._spawn = spawn
        # A session briefly has two holders here if its client resumes on the same gateway.
        self._holders: dict[str, list[LeaseHolder]] = {}
        self._watchers: dict[str, list[Callable[[], None]]] = {}
        self._in_flight: dict[str, list[Acquisition]] = {}

    def __len__(self) -> int:
        return len(self._holders)

    def __iter__(self) -> Iterator[LeaseHolder]:
        return chain.from_iterable(self._holders.values())

    def add(self, holder: LeaseHolder) -> None:
        self._holders[holder.session_id] = [*self._holders.get(holder.session_id, ()), holder]

    def forget(self, holder: LeaseHolder) -> None:
        holders = self._holders.pop(holder.session_id)
        if others := [other for other in holders if other is not holder]:
            self._holders[holder.session_id] = others

    @contextmanager
    def watching_backends(self, session_id: str, on_change: Callable[[], None]) -> Iterator[None]:
        """During the block, call `on_change` when the session's backends may have new events."""
        self._watchers.setdefault(session_id, []).append(on_change)
        try:
            yield
        finally:
            self._watchers[session_id].remove(on_change)
            if not self._watchers[session_id]:
                del self._watchers[session_id]

    def route(self, copy: Copy) -> None:
        if copy.backends:
            for holder in self._holders.get(copy.session, ()):
                holder.on_backends_changed()
            for on_change in self._watchers.get(copy.session, ()):
                on_change()
            return
        for holder in self._holders.get(copy.session, ()):
            holder.offer(copy)
        if self._in_flight:
            for acquisition in self._in_flight.get(copy.session, ()):
                acquisition.missed_feed = True

    def catch_up(self, shard: ShardKeys) -> None:
        for holder in self._holders_on(shard):
            holder.catch_up()
        for acquisition in chain.from_iterable(self._in_flight.values()):
            acquisition.missed_feed = True

    def restate(self, shard: ShardKeys) -> None:
        for holder in self._holders_on(shard):
            holder.restate()

    def _holders_on(self, shard: ShardKeys) -> list[LeaseHolder]:
        return [holder for holder in self if holder.shard is shard]

    @contextmanager
    def acquiring(self, session_id: str, *, opening: bool = False) -> Iterator[Acquisition]:
        """Track a call that acquires a lease, and give it a new owner id.

        A cancelled or unanswered call may still have taken effect, so its lease is then released.
        """
        in_flight = self._in_flight.setdefault(session_id, [])
        in_flight.append(acquisition := Acquisition())
        try:
            yield acquisition
        except BaseException as error:
            if not isinstance(error, StaylineError) or error.retryable:
                self._spawn(partial(self._release_orphan, session_id, end=opening))
            raise
        finally:
            in_flight.remove(acquisition)
            if not in_flight:
                del self._in_flight[session_id]

    async def _release_orphan(self, session_id: str, *, end: bool = False) -> None:
        """Release a lease that names this process but has no holder here."""
        with suppress(StaylineError):
            lease = await self._store.lease(session_id)
            fence = lease.fence(self._counter)
            if (
                lease.holder(self._counter) != self._process
                or any(call.owner == fence.owner for call in self._in_flight.get(session_id, ()))
                or any(holder.fence == fence for holder in self._holders.get(session_id, ()))
            ):
                return
            call = (
                messages.End(session=session_id, reason="abandoned", fence=fence)
                if end
                else messages.LetGo(session=session_id, fence=fence, why="not_held")
            )
            await self._store.attempt(call, lease.route)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(max(_RECONCILE_INTERVAL, len(self) / _MAX_CHECKS_PER_SECOND))
            with suppress(StaylineError):
                await self.reconcile()

    async def reconcile(self) -> None:
        for shard in self._store.reachable():
            stored = await self._stored_sessions(shard)
            for holder in self._holders_on(shard):
                if holder.session_id not in stored:
                    holder.catch_up()
            for session_id in stored - self._holders.keys():
                await self._release_orphan(session_id)

    async def _stored_sessions(self, shard: ShardKeys) -> set[str]:
        pages = self._store.session_ids_in(shard.holdings, *lex_range(self._process), _PAGE)
        return {id async for ids in pages for id in ids}
