"""Takes webhooks from a shard's queue, and records what became of each attempt."""

import asyncio
from typing import NamedTuple

import msgspec

from broker.schema.keys import ShardKeys
from broker.schema.lease import milliseconds
from broker.schema.record import SettleWebhook, TakeWebhooks, Webhook
from broker.store import Store


class Backlog(NamedTuple):
    waiting: int
    oldest_seconds: float
    dropped: int
    """How many webhooks were given up, since Redis was last empty."""


async def take(store: Store, shard: ShardKeys, limit: int, reserve: float) -> list[Webhook]:
    """Return webhooks that are due. No other sender gets them for `reserve` seconds."""
    call = TakeWebhooks(limit=limit, reserve_ms=milliseconds(reserve))
    reply = await store.script_once("webhook/take", shard.of_webhooks, call)
    return msgspec.convert(reply.entries, list[Webhook], strict=False)


async def settle(store: Store, webhook: Webhook, *, delivered: bool) -> bool:
    """Remove the webhook or schedule a retry. Returns whether it was given up as too old."""
    call = SettleWebhook(id=webhook.id, at=webhook.at, delivered=delivered)
    reply = await store.script("webhook/settle", store.shard(webhook.session).of_webhooks, call)
    return reply.outcome == "dropped"


async def backlog(store: Store) -> Backlog:
    waiting, ages, dropped = zip(
        *await asyncio.gather(*(_backlog_of(store, shard) for shard in store.shards)), strict=True
    )
    return Backlog(sum(waiting), max(ages), sum(dropped))


async def _backlog_of(store: Store, shard: ShardKeys) -> Backlog:
    waiting, oldest, dropped, (now, _) = await asyncio.gather(
        store.command("ZCARD", shard.webhook_schedule),
        store.command("XRANGE", shard.webhooks, "-", "+", "COUNT", 1),
        store.command("HGET", shard.totals, "webhooks_dropped"),
        store.command("TIME", beside=shard.webhooks),
    )
    age = int(now) - int(oldest[0][0].partition(b"-")[0]) / 1000 if oldest else 0
    return Backlog(waiting, max(age, 0), int(dropped or 0))
