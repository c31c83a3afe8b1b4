"""Reads the transcript that a session keeps if its gateway was told to."""

from typing import NamedTuple

import msgspec

from broker.schema.record import Line
from broker.store import Store


class Transcript(NamedTuple):
    lines: list[Line]
    metadata: dict[str, str]
    reason: str | None


async def read_transcript(store: Store, session_id: str) -> Transcript | None:
    """Return `None` if no transcript was kept, or if it has expired or was purged."""
    fields = await store.large_hash(store.shard(session_id).transcript(session_id))
    if not fields:
        return None
    metadata = msgspec.json.decode(fields.pop("metadata", "{}"), type=dict[str, str])
    reason = fields.pop("reason", None)
    # A line's field is `NUMBER:ITEM`, or `caller` or `last` for a note that follows the items.
    names = sorted(fields, key=lambda name: (name == "last", name.partition(":")[0].zfill(12)))
    lines = [msgspec.json.decode(fields[name], type=Line) for name in names]
    return Transcript(lines, metadata, reason)


async def read_metadata(store: Store, session_id: str) -> dict[str, str]:
    stored = await store.command("HGET", store.shard(session_id).transcript(session_id), "metadata")
    return msgspec.json.decode(stored or "{}", type=dict[str, str])
