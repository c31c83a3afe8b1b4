"""Reads a session's timeline: the changes to its lease, and how long each response took."""

import asyncio
from typing import NamedTuple

import msgspec
from msgspec import Struct

from broker.admin.directory import Summary, stored_summary, summary_of
from broker.connection.errors import error_for
from broker.schema import messages
from broker.schema.lease import Lease
from broker.store import Store


class Moment(Struct, frozen=True, kw_only=True):
    at: int
    event: str
    where: str | None
    why: str | None
    generation: int
    term: int


class Timing(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One response's latencies, measured from `at`. That is the time when the user's turn ended, or
    when the response started if it answers no turn."""

    response: str
    at: int
    speech_end_ms: int | None = None
    """When the caller's speech ended. It is negative, because a silence ends the turn."""
    transcript_ms: int | None = None
    first_token_ms: int | None = None
    first_output_ms: int | None = None
    first_audio_ms: int | None = None
    done_ms: int | None = None
    status: str | None = None


class Timeline(NamedTuple):
    summary: Summary
    lease: Lease | None
    moments: list[Moment]
    timings: list[Timing]


async def timeline_of(store: Store, session_id: str) -> Timeline:
    shard = store.shard(session_id)
    # Read the live keys before the summary, in case the session ends between the reads.
    read, live_timings, final_timings, stored, moments = await asyncio.gather(
        store.attempt(messages.Read(session=session_id)),
        store.command("HGET", shard.checkpoint(session_id), "timings"),
        store.command("HGET", shard.summary(session_id), "timings"),
        stored_summary(store, session_id),
        store.command("ZRANGE", shard.timeline(session_id), 0, -1),
    )
    if (summary := summary_of(read.lease) if read.lease else stored) is None:
        raise error_for(read)
    return Timeline(
        summary,
        read.lease,
        [msgspec.json.decode(moment, type=Moment) for moment in moments],
        msgspec.json.decode(final_timings or live_timings or "[]", type=list[Timing]),
    )
