"""Works out what draining a gateway or a worker would do to its calls."""

import asyncio

from msgspec import Struct

from broker.admin.directory import metadata_of
from broker.fleet import members
from broker.schema.keys import ShardKeys, lex_range
from broker.schema.member import Role
from broker.store import Store


class DrainPreview(Struct, frozen=True, kw_only=True):
    sessions: int
    others: int
    """The other serving gateways, or the other serving workers of the same model."""
    free_slots: int | None = None
    """For a worker: the free slots of the other workers."""
    cannot_resume: int | None = None
    """For a gateway: the calls that a drain does not ask to resume, such as phone calls."""


async def preview_drain(store: Store, role: Role, name: str) -> DrainPreview:
    listed = await members.list_live(store, role)
    chosen = members.named(listed, [name], role)
    drained = [one for one in listed if one.process in chosen]
    models = {one.member.model for one in drained}
    others = [
        one
        for one in listed
        if one.process not in chosen and one.member.state == "serving"
        if one.member.model in models
    ]
    sessions = sum(one.sessions for one in drained)
    if role == "worker":
        free = sum(max((one.member.slots or 0) - one.sessions, 0) for one in others)
        return DrainPreview(sessions=sessions, others=len(others), free_slots=free)
    staying = sum([await _count_cannot_resume(store, process) for process in chosen])
    return DrainPreview(sessions=sessions, others=len(others), cannot_resume=staying)


async def _count_cannot_resume(store: Store, gateway: str) -> int:
    count = 0
    for shard in store.shards:
        async for ids in store.session_ids_in(shard.holdings, *lex_range(gateway)):
            count += sum(await asyncio.gather(*(_cannot_resume(store, shard, id) for id in ids)))
    return count


async def _cannot_resume(store: Store, shard: ShardKeys, session_id: str) -> bool:
    """Whether this is a phone call, or its client has never acked, resumed or numbered input."""
    names = ("displaceable", "generation", "client_seq", "session")
    never_acked, *counts, session = await store.command("HMGET", shard.lease(session_id), *names)
    is_phone = "provider_call_id" in metadata_of(session)
    return is_phone or (bool(never_acked) and counts == [b"1", b"0"])
