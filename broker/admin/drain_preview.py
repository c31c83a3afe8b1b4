"""Works out what draining a gateway or a worker would do to its calls."""

import asyncio

from msgspec import Struct

from broker.fleet import members
from broker.schema.keys import lex_range
from broker.schema.member import Role
from broker.store import PAGE, Store


class DrainPreview(Struct, frozen=True, kw_only=True):
    sessions: int
    others: int
    """The other serving gateways, or the other serving workers of the same model."""
    free_slots: int | None = None
    """For a worker: the free slots of the other workers."""
    cannot_resume: int | None = None
    """For a gateway: its sessions whose clients have not shown that they can resume."""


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
        start, last = lex_range(gateway)
        while page := await store.command(
            "ZRANGE", shard.holdings, start, last, "BYLEX", "LIMIT", 0, PAGE
        ):
            start = f"({page[-1].decode()}"
            keys = (shard.lease(entry.decode().rpartition("/")[2]) for entry in page)
            count += sum(await asyncio.gather(*(_cannot_resume(store, key) for key in keys)))
    return count


async def _cannot_resume(store: Store, lease: str) -> bool:
    """Whether the client has never acknowledged an event, resumed or numbered its input."""
    fields = await store.command("HMGET", lease, "displaceable", "generation", "client_seq")
    never_acked, generation, client_seq = fields
    return bool(never_acked) and (generation, client_seq) == (b"1", b"0")
