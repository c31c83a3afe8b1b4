"""Finds the session of a phone call whose provider has dialled again.

A record is stored on its session's shard, so the two are reachable at the same times. It expires,
and the call's gateway keeps renewing it.
"""

import asyncio
from collections.abc import Sequence

import msgspec

from broker.schema.lease import digest, milliseconds
from broker.store import Store


class PhoneCall(msgspec.Struct, frozen=True):
    session: str
    key: str | None
    """The digest of the API key that opened the call, or that created the secret that did."""


async def find(store: Store, name: Sequence[str]) -> PhoneCall | None:
    keys = (shard.phone_call(_digest(name)) for shard in store.reachable())
    found = await asyncio.gather(*(store.command("GET", key) for key in keys))
    return next((msgspec.json.decode(one, type=PhoneCall) for one in found if one), None)


async def record(store: Store, name: Sequence[str], call: PhoneCall, lifetime: float) -> None:
    key = store.shard(call.session).phone_call(_digest(name))
    await store.command("SET", key, msgspec.json.encode(call), "PX", milliseconds(lifetime))


def _digest(name: Sequence[str]) -> str:
    return digest(msgspec.json.encode(name).decode())
