"""Counts the processes, slots and sessions of the whole fleet."""

import asyncio
from collections import Counter

from msgspec import Struct

from broker.fleet import members
from broker.fleet.members import Listed
from broker.schema import messages
from broker.store import Store


class ModelCensus(Struct, frozen=True, kw_only=True):
    model: str
    is_pool: bool = False
    sessions: dict[str, int]
    slots: int
    """Counts only the workers that are in the `serving` state."""
    longest_wait_ms: int
    ended: dict[str, int]
    """The number of ended sessions for each outcome, since Redis was last empty."""


class Census(Struct, frozen=True, kw_only=True):
    gateways: list[Listed]
    workers: list[Listed]
    models: list[ModelCensus]


async def take_census(store: Store) -> Census:
    gateways, workers, names = await asyncio.gather(
        members.list_live(store, "gateway"),
        members.list_live(store, "worker"),
        store.stored_models(),
    )
    models = await asyncio.gather(*(_count(store, name, workers) for name in names))
    return Census(gateways=gateways, workers=workers, models=models)


async def _count(store: Store, model: str, workers: list[Listed]) -> ModelCensus:
    replies = await asyncio.gather(
        *(
            store.script(
                "admin/census",
                [shard.totals, shard.queue(model), shard.detached(model)],
                messages.Count(model=model),
            )
            for shard in store.shards
        )
    )
    shards = [reply.census for reply in replies if reply.census]
    ended: Counter[str] = Counter()
    for shard in shards:
        ended.update(shard.ended)
    own = [worker for worker in workers if worker.member.model == model]
    detached = sum(shard.detached for shard in shards)
    return ModelCensus(
        model=model,
        is_pool=model in store.known_pools,
        sessions={
            "active": max(sum(worker.sessions for worker in own) - detached, 0),
            "detached": detached,
            "queued": sum(shard.queued for shard in shards),
        },
        slots=sum(worker.member.slots or 0 for worker in own if worker.member.state == "serving"),
        longest_wait_ms=max(shard.longest_wait_ms for shard in shards),
        ended=dict(ended),
    )


async def is_reporter(store: Store, process: str) -> bool:
    """Whether this process reports the fleet's metrics. One process does, to avoid duplicates."""
    shard, call = store.shards[0], messages.ElectReporter(process=process)
    reply = await store.script("admin/elect_reporter", [shard.reporter, shard.processes], call)
    return reply.outcome == "ok"
