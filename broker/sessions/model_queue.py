"""A worker's view of its model's queue. There is no scheduler: each worker claims its share."""

import asyncio
import random
from collections.abc import Callable
from typing import NamedTuple, Protocol

import anyio

from broker.connection.errors import gather_available
from broker.schema import messages
from broker.schema.lease import Route
from broker.sessions.claim import Claim
from broker.sessions.lease_holder import ShardServices
from broker.sessions.registry import Registry
from broker.store import Store

# A worker polls at least this often, in case it misses a notification from the `bell` stream.
_POLL = 1.0
_POLL_WHILE_WAITING = 0.02
# The bell wakes every worker, and most find nothing. So beyond a few rivals, each pauses after such
# a look. The pause grows with their number, which keeps their total rate of looks constant.
_FEW, _PAUSE_PER_RIVAL = 8, 0.002
# If the queue does not shrink for this long, a less loaded worker may be frozen, so this worker
# exceeds its share. It adds up its planned waits, so that a pause of Redis is not counted.
_MAX_STALL = 0.4


class OverloadState(Protocol):
    """Tells whether this worker can take a new session without delaying its calls."""

    @property
    def is_lagging(self) -> bool: ...

    def admits_one(self) -> bool: ...


class Offer(NamedTuple):
    sessions: list[str]
    """This worker's share: takeovers before new sessions, and then the longest waiting first."""
    suspects: list[str]
    overdue_suspects: list[str]
    """The suspects that have waited long enough to share a worker with another suspect."""
    waiting: int
    free_slots: int
    """If this worker reported no slots: how many of its sessions the other workers could take."""


class ModelQueue:
    def __init__(
        self,
        store: Store,
        process: str,
        model: str,
        registry: Registry,
        overload: OverloadState,
        services: Callable[[str], ShardServices],
    ) -> None:
        self.weight: float | None = None
        """The percentage of new sessions to take. With `None`, the share depends on the slots."""
        self._store = store
        self._process = process
        self._model = model
        self._registry = registry
        self._overload = overload
        self._services = services
        self._bell, self._woken = asyncio.Event(), asyncio.Event()
        self._left_waiting = self._rivals = 0
        self._stalled = self._waited = 0.0

    def ring(self) -> None:
        """Note that a session was queued."""
        self._bell.set()

    def wake(self) -> None:
        """End `wait` at once, because this worker's own slots have changed."""
        self._woken.set()
        self._bell.set()

    async def wait(self, *, has_room: bool, briefly: bool) -> None:
        """Wait until it is worth looking again. A worker without room ignores the bell."""
        pause = _POLL
        if has_room:
            pause = min(random.uniform(0, 2 * _PAUSE_PER_RIVAL * (self._rivals - _FEW)), _POLL)
        if pause > 0:
            with anyio.move_on_after(pause):
                await self._woken.wait()
        with anyio.move_on_after((_POLL_WHILE_WAITING if briefly else _POLL) - max(pause, 0)):
            await self._bell.wait()
        self._waited = max(pause, _POLL_WHILE_WAITING) if has_room else 0
        self._bell.clear()
        self._woken.clear()

    async def look(self, used: int, slots: int) -> Offer:
        """Report this worker's load, and return the sessions that it should claim."""
        overdue = self._stalled >= _MAX_STALL
        look = messages.Look(process=self._process, used=used, slots=slots, at_least=int(overdue))
        look.lagging, look.random = self._overload.is_lagging, random.getrandbits(30)
        look.weight = self.weight
        offers = await look_at_shards(self._store, self._model, look)
        queued = sorted((item.score, item.session) for offer in offers for item in offer.queued)
        # Every shard computes the share from the same loads, so take the largest and not the sum.
        share = max(len(offer.queued) for offer in offers)
        if look.lagging:
            # Takeovers (scores up to 0) are running calls, so the overload guard lets them in.
            moving = sum(score <= 0 for score, _ in queued[:share])
            share = moving + (share > moving and self._overload.admits_one())
        waiting, before = sum(offer.waiting for offer in offers), self._left_waiting
        self._left_waiting = waiting - share
        self._stalled = self._stalled + self._waited if waiting >= before > 0 else 0
        self._rivals = max(offer.rivals for offer in offers)
        return Offer(
            sessions=[session for _, session in queued[:share]],
            suspects=[session for offer in offers for session in offer.suspects],
            overdue_suspects=[session for offer in offers for session in offer.overdue_suspects],
            waiting=waiting,
            free_slots=min(offer.free for offer in offers) - sum(offer.moving for offer in offers),
        )

    async def claim(self, session_id: str, *, is_turn_based: bool = False) -> Claim | None:
        """Claim a session. Return `None` if it is no longer queued."""
        with self._registry.acquiring(session_id) as acquisition:
            call = messages.Claim(session=session_id, worker=self._process, owner=acquisition.owner)
            call.turn_based = is_turn_based or None
            reply = await self._store.attempt(call, Route(self._model))
            if reply.outcome != "ok" or reply.lease is None:
                return None
            claim = Claim(self._services(session_id), reply.lease, reply.wait_ms or 0)
            self._registry.add(claim)
            return claim


async def look_at_shards(
    store: Store, model: str, look: messages.Look
) -> list[messages.ShardOffer]:
    look.layout = store.layout.version
    replies = await gather_available(
        store.script_once(
            "session/offer", [shard.processes, shard.queue(model), shard.loads(model)], look
        )
        for shard in store.reachable()
    )
    return [reply.offer for reply in replies if reply.offer]
