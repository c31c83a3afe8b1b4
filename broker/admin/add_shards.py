"""Adds shards while the fleet is running.

New sessions go to the new shards only after every process serves those shards. A session never
moves to another shard, because the session's id contains the shard's number.
"""

import asyncio
from collections.abc import Callable
from typing import get_args

from msgspec.structs import replace

from broker.fleet import members
from broker.schema.layout import counts
from broker.schema.member import Role
from broker.store import Store
from stayline import StaylineError

_POLL = 0.1


async def grow(
    store: Store, shards: int, timeout: float, on_waiting: Callable[[list[str]], None]
) -> None:
    """Raise the shard count to `shards`. This is safe to run again after any failure."""
    if shards < (current := store.layout.shards):
        raise StaylineError("shards_differ", f"There are {current} shards, and none can be removed")
    if shards == current:
        return
    await store.sync_layout(replace(store.layout, next_shards=shards))
    deadline = asyncio.get_running_loop().time() + timeout
    while pending := await _not_ready(store, shards):
        if asyncio.get_running_loop().time() > deadline:
            raise StaylineError(
                "timeout",
                f"After {timeout:g} s these processes do not serve {shards} shards: "
                f"{', '.join(pending)}. New sessions still go to the first {current} shard(s)",
            )
        on_waiting(pending)
        await asyncio.sleep(_POLL)
    earlier = " ".join(map(str, counts(store.layout)))
    await store.sync_layout(replace(store.layout, shards=shards, earlier_shards=earlier))


async def _not_ready(store: Store, shards: int) -> list[str]:
    listed = [one for role in get_args(Role) for one in await members.list_live(store, role)]
    return sorted({entry.member.name for entry in listed if entry.member.shards < shards})
