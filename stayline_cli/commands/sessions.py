import asyncio
import json
from operator import attrgetter
from typing import Any, get_args

import click

from broker import open_store
from broker.admin import directory
from broker.admin.timeline import timeline_of
from broker.records.transcript import read_transcript
from stayline import StaylineError, events
from stayline_cli import views
from stayline_cli.flags import COUNT, flag, json_flag, redis_flags
from stayline_cli.running import asynchronous
from stayline_cli.terminal import cell, printable, say, show_json, show_table

_LIVE = ("id", "model", "tenant", "state", "generation", "term", "gateway", "worker")
_ENDED = ("id", "model", "tenant", "opened_at", "ended_at", "reason")
_TAIL_POLL = 0.05


@click.group()
def sessions() -> None:
    """List, inspect, follow and end sessions."""


# Filters have no environment variables, so that a worker's STAYLINE_MODEL cannot hide sessions.
@sessions.command("list")
@click.option("--state", type=click.Choice(get_args(directory.SessionState)))
@click.option("--model", metavar="NAME")
@click.option("--tenant", metavar="NAME")
@click.option("--gateway", metavar="NAME")
@click.option("--worker", metavar="NAME")
@click.option("--metadata", multiple=True, metavar="KEY=VALUE", help="Can be repeated.")
@flag("--limit", type=COUNT, help="The page size. Also prints the next page's cursor.")
@click.option("--after", metavar="CURSOR", help="List the page that starts after this cursor.")
@redis_flags
@json_flag
@asynchronous
async def list_sessions(
    metadata: tuple[str, ...],
    limit: int | None,
    after: str | None,
    redis: str,
    prefix: str,
    as_json: bool,
    **filters: Any,
) -> None:
    """List live sessions, oldest first. `--state ended` lists ended sessions, newest first."""
    wanted = directory.Filter(metadata=views.parse_metadata(metadata), **filters)
    async with open_store(redis, prefix=prefix, create=False) as store:
        found, more_after = await directory.find(store, wanted, after=after, limit=limit)
    if wanted.state != "ended":
        found.sort(key=attrgetter("opened_at"))
    rows = list(map(views.of_summary, found))
    if as_json:
        show_json(rows)
    else:
        show_table(_ENDED if wanted.state == "ended" else _LIVE, rows)
    if more_after is not None:
        click.echo(f"Next page: --after {printable(more_after)}", err=True)


@sessions.command()
@click.argument("session_id", metavar="ID")
@redis_flags
@json_flag
@asynchronous
async def show(session_id: str, redis: str, prefix: str, as_json: bool) -> None:
    """Show a session's details, timeline and turn timings."""
    async with open_store(redis, prefix=prefix, create=False) as store:
        fields = views.of_timeline(await timeline_of(store, session_id))
    if as_json:
        return show_json(fields)
    tables = [fields.pop("timeline"), fields.pop("turns")]
    fields["metadata"] = json.dumps(fields["metadata"], ensure_ascii=False)
    width = max(map(len, fields))
    for name, value in fields.items():
        if value is not None:
            say(f"{name:{width}}  {cell(value)}")
    for rows in filter(None, tables):
        say()
        show_table(sorted(rows[0], key=lambda column: column != "at"), rows)


@sessions.command()
@click.argument("session_id", metavar="ID")
@redis_flags
@json_flag
@asynchronous
async def transcript(session_id: str, redis: str, prefix: str, as_json: bool) -> None:
    """Print the transcript of a live or an ended session."""
    async with open_store(redis, prefix=prefix, create=False) as store:
        found = await read_transcript(store, session_id)
    if found is None:
        raise StaylineError(
            "no_transcript",
            "That session has no transcript. One is kept only if its gateway has --transcript-ttl "
            "or --webhook-url, and only until it expires or is purged",
        )
    if as_json:
        return show_json(views.of_transcript(found))
    for line in found.lines:
        words = f"{line.name}({line.arguments})" if line.name else line.text
        is_cut = line.role == "assistant" and (line.incomplete or line.generated)
        say(f"{line.role + ':':10} {words}{' [cut short]' if is_cut else ''}")


@sessions.command()
@click.argument("session_id", metavar="ID")
@redis_flags
@asynchronous
async def tail(session_id: str, redis: str, prefix: str) -> None:
    """Follow a session until it ends. Prints its events as JSON lines, without audio."""
    async with open_store(redis, prefix=prefix, create=False) as store:
        cursor = (await store.lease(session_id)).events_acked
        while True:
            page = await store.page(session_id, "events", cursor)
            lease = page.lease or await store.lease(session_id)
            first = page.first if page.entries else max(cursor, lease.events_acked) + 1
            if first > cursor + 1:
                click.echo(f"Skipped trimmed events {cursor + 1} to {first - 1}", err=True)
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
@click.option(
    "--purge", is_flag=True, help="Also delete the conversation, its transcript and the metadata."
)
@redis_flags
@asynchronous
async def close(session_id: str, purge: bool, redis: str, prefix: str) -> None:
    """End a session now. The client receives the reason `operator_close`."""
    async with open_store(redis, prefix=prefix, create=False) as store:
        if purge:
            await store.purge(session_id, "operator_close")
            return say(f"{session_id} has ended, and its content was deleted")
        lease = await store.end(session_id, "operator_close")
    say(f"{lease.id} has ended: {lease.reason}")
