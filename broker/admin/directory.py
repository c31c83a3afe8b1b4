"""Lists live or recently ended sessions, one page at a time."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Literal, NamedTuple

import msgspec
from msgspec import Struct

from broker.schema import messages
from broker.schema.keys import ShardKeys, process_name, shard_of
from broker.schema.lease import Lease
from broker.store import PAGE, Store
from stayline import StaylineError

SessionState = Literal["queued", "active", "detached", "ended"]

_WHOLE_ID = re.compile(r"sess_\d{1,4}_[0-9a-f]{24}", re.ASCII)
_ENDED_CURSOR = re.compile(r"\d{1,15}-\d{1,15}-\d{1,4}", re.ASCII)


class Summary(Struct, frozen=True, kw_only=True):
    """A session's row in a listing. Redis keeps these fields after the lease has expired."""

    id: str
    model: str
    tenant: str
    dialect: str
    state: SessionState = "ended"
    generation: int
    term: int
    gateway: str | None = None
    worker: str | None = None
    opened_at: int
    ended_at: int | None = None
    reason: str | None = None
    metadata: dict[str, str] = {}


class Filter(Struct, frozen=True, kw_only=True):
    """The conditions that a session must match.

    With no `state`, only live sessions are listed, except that a `search` also finds ended ones.
    """

    state: SessionState | None = None
    model: str | None = None
    tenant: str | None = None
    gateway: str | None = None
    worker: str | None = None
    metadata: dict[str, str] = {}
    search: str | None = None
    """Part of the id, the tenant or a metadata entry (`key=value`), in any letter case."""

    def admits(self, session: Summary) -> bool:
        if self.search is not None and not _contains(session, self.search.casefold()):
            return False
        names = [process_name(holder or "") for holder in (session.gateway, session.worker)]
        wanted = (self.state, self.model, self.tenant, self.gateway, self.worker)
        found = (session.state, session.model, session.tenant, *names)
        return self.metadata.items() <= session.metadata.items() and all(
            want in (None, have) for want, have in zip(wanted, found, strict=True)
        )


def _contains(session: Summary, text: str) -> bool:
    entries = (f"{key}={value}" for key, value in session.metadata.items())
    return any(text in field.casefold() for field in (session.id, session.tenant, *entries))


class Page(NamedTuple):
    sessions: list[Summary]
    more_after: str | None


class _SessionMetadata(Struct):
    metadata: dict[str, str] | None = None


def metadata_of(session: str | bytes | None) -> dict[str, str]:
    """Return the metadata in a lease's `session` field."""
    return msgspec.json.decode(session or "{}", type=_SessionMetadata).metadata or {}


def summary_of(lease: Lease) -> Summary:
    fields = {name: getattr(lease, name) for name in Summary.__struct_fields__[:-1]}
    return Summary(**fields, metadata=metadata_of(lease.session))


async def stored_summary(store: Store, session_id: str) -> Summary | None:
    """Return an ended session's summary, which Redis keeps until the timeline expires."""
    names = Summary.__struct_fields__
    values = await store.command("HMGET", store.shard(session_id).summary(session_id), *names)
    fields = {name: value.decode() for name, value in zip(names, values, strict=True) if value}
    if not fields:
        return None
    fields["metadata"] = msgspec.json.decode(fields["metadata"]) or {}
    return msgspec.convert(fields, Summary, strict=False)


async def find(
    store: Store,
    wanted: Filter,
    *,
    after: str | None = None,
    limit: int | None = None,
    max_reads: int | None = None,
) -> Page:
    """Return up to `limit` matches. After `max_reads` sessions, stop early and return a cursor."""
    if wanted.state == "ended" and (wanted.gateway or wanted.worker):
        message = "An ended session has no gateway or worker. Its timeline lists the earlier ones"
        raise StaylineError("invalid_filter", message)
    # Look a whole id up directly, so that it is found however many sessions there are.
    if after is None and (named := await _by_id(store, wanted.search or "")) is not None:
        return Page([named] if wanted.admits(named) else [], None)
    found: list[Summary] = []
    read, previous = 0, after
    if wanted.state == "ended":
        candidates = _ended(store, after)
    elif wanted.state is None and wanted.search is not None:
        candidates = _live_then_ended(store, wanted, after)
    else:
        candidates = _live(store, wanted, after)
    async for cursor, session in candidates:
        is_wanted = wanted.admits(session)
        if (is_wanted and len(found) == limit) or read == max_reads:
            return Page(found, previous)
        found += [session] * is_wanted
        read, previous = read + 1, cursor
    return Page(found, None)


async def _by_id(store: Store, text: str) -> Summary | None:
    if not _WHOLE_ID.fullmatch(text) or shard_of(text) not in range(len(store.shards)):
        return None
    lease = (await store.attempt(messages.Read(session=text))).lease
    return summary_of(lease) if lease else await stored_summary(store, text)


async def _live_then_ended(
    store: Store, wanted: Filter, after: str | None
) -> AsyncIterator[tuple[str, Summary]]:
    seen = set()
    if not _ENDED_CURSOR.fullmatch(after or ""):
        async for cursor, session in _live(store, wanted, after):
            seen.add(session.id)
            yield cursor, session
        after = None
    async for cursor, session in _ended(store, after):
        # A session may have ended since it was listed as live.
        if session.id not in seen:
            yield cursor, session


async def _live(
    store: Store, wanted: Filter, after: str | None
) -> AsyncIterator[tuple[str, Summary]]:
    if after is not None and not re.fullmatch(r".+/sess_\d+_\w+", after):
        raise _bad_cursor(after)
    async for lease in store.sessions(tenant=wanted.tenant, after=after):
        # One damaged session must not hide the others.
        with suppress(msgspec.DecodeError):
            yield f"{lease.tenant}/{lease.id}", summary_of(lease)


class _Cursor(NamedTuple):
    """A position in the merged `ended` streams of all shards."""

    time: int
    sequence: int
    shard: int


async def _ended(store: Store, after: str | None) -> AsyncIterator[tuple[str, Summary]]:
    """Yield ended sessions, newest first. Stop at a page whose summaries have all expired."""
    if after is not None and not _ENDED_CURSOR.fullmatch(after):
        raise _bad_cursor(after)
    before = _Cursor(*map(int, after.split("-"))) if after else None
    while True:
        pages = await asyncio.gather(*(_read_ends(store, shard, before) for shard in store.shards))
        ends = sorted((end for page in pages for end in page), reverse=True)[:PAGE]
        summaries = await asyncio.gather(*(stored_summary(store, id) for _, id in ends))
        if not any(summaries):
            return
        for (position, _), summary in zip(ends, summaries, strict=True):
            before = position
            if summary is not None:
                yield "-".join(map(str, position)), summary


async def _read_ends(
    store: Store, shard: ShardKeys, before: _Cursor | None
) -> list[tuple[_Cursor, str]]:
    last = "+"
    if before is not None:
        last = f"{'(' * (shard.number >= before.shard)}{before.time}-{before.sequence}"
    entries = await store.command("XREVRANGE", shard.ended, last, "-", "COUNT", PAGE)
    ends = []
    for id, (_, session, *_) in entries:
        time, sequence = map(int, id.split(b"-"))
        ends.append((_Cursor(time, sequence, shard.number), session.decode()))
    return ends


def _bad_cursor(cursor: str) -> StaylineError:
    return StaylineError("invalid_cursor", f"{cursor!r} is not a cursor from this listing")
