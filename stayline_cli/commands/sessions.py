"""`stayline sessions`."""

import asyncio
import json
from datetime import UTC, datetime
from typing import Any

import click
import msgspec

from broker import Lease, open_store
from broker.keys import process_name
from stayline import events
from stayline_cli.flags import json_flag, redis_flags
from stayline_cli.running import asynchronous
from stayline_cli.terminal import cell, say, show_json, show_table

_LISTED = ("id", "model", "tenant", "state", "generation", "term", "gateway", "worker")
_INTERNAL = ("gateway_owner", "worker_owner", "progress")
_TAIL_POLL = 0.05


@click.group()
def sessions() -> None:
    """List, inspect, follow and end sessions."""


@sessions.command("list")
@redis_flags
@json_flag
@asynchronous
async def list_sessions(redis: str, prefix: str, as_json: bool) -> None:
    """List the live sessions, oldest first."""
    async with open_store(redis, prefix=prefix, create=False) as store:
        leases = sorted([lease async for lease in store.sessions()], key=lambda s: s.opened_at)
    rows = [{name: fields[name] for name in _LISTED} for fields in map(_fields, leases)]
    if as_json:
        show_json(rows)
    else:
        show_table(_LISTED, rows)


@sessions.command()
@click.argument("session_id", metavar="ID")
@redis_flags
@json_flag
@asynchronous
async def show(session_id: str, redis: str, prefix: str, as_json: bool) -> None:
    """Show a session's lease."""
    async with open_store(redis, prefix=prefix, create=False) as store:
        fields = _fields(await store.lease(session_id))
    if as_json:
        show_json(fields)
        return
    width = max(map(len, fields))
    for name, value in fields.items():
        if isinstance(value, dict):
            value = json.dumps(value, ensure_ascii=False)
        if value is not None:
            say(f"{name:{width}}  {cell(value)}")


def _fields(lease: Lease) -> dict[str, Any]:
    fields = {k: v for k, v in msgspec.structs.asdict(lease).items() if k not in _INTERNAL}
    for name, value in fields.items():
        if value is not None and name.endswith("_at"):
            moment = datetime.fromtimestamp(value / 1000, UTC)
            fields[name] = moment.isoformat(timespec="milliseconds")
    fields["gateway"] = lease.gateway and process_name(lease.gateway)
    fields["worker"] = lease.worker and process_name(lease.worker)
    fields["metadata"] = json.loads(fields.pop("session") or "{}").get("metadata", {})
    return fields


@sessions.command()
@click.argument("session_id", metavar="ID")
@redis_flags
@asynchronous
async def tail(session_id: str, redis: str, prefix: str) -> None:
    """Follow a session's events until it ends, as JSON lines without the audio."""
    async with open_store(redis, prefix=prefix, create=False) as store:
        cursor = (await store.lease(session_id)).events_acked
        while True:
            page = await store.page(session_id, "events", cursor)
            lease = page.lease or await store.lease(session_id)
            first = page.first if page.entries else max(cursor, lease.events_acked) + 1
            if first > cursor + 1:
                click.echo(f"Events {cursor + 1} to {first - 1} were trimmed unseen", err=True)
            for entry in page.entries:
                click.echo(json.dumps(_without_audio(json.loads(entry))))
            cursor = first + len(page.entries) - 1
            if lease.state == "ended" and cursor >= lease.events_head:
                return
            if not page.entries:
                await asyncio.sleep(_TAIL_POLL)


def _without_audio(event: dict[str, Any]) -> dict[str, Any]:
    if event.get("type") == events.AudioDelta.__struct_config__.tag:
        event["audio_bytes"] = len(event.pop("delta").rstrip("=")) * 3 // 4
    return event


@sessions.command()
@click.argument("session_id", metavar="ID")
@redis_flags
@asynchronous
async def close(session_id: str, redis: str, prefix: str) -> None:
    """End a session now. Its client is told `operator_close`."""
    async with open_store(redis, prefix=prefix, create=False) as store:
        lease = await store.end(session_id, "operator_close")
    say(f"{lease.id} has ended: {lease.reason}")
