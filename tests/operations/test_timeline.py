"""Session timelines, usage records, purges and listings."""

import asyncio
import base64
import json
from itertools import chain

import pytest
from redis.asyncio import Redis

from broker.admin import directory
from broker.admin.directory import Filter
from broker.admin.timeline import timeline_of
from broker.schema import messages
from stayline import Audio, StaylineError
from tests.support.adapters import FORMAT, Puppet
from tests.support.command import stayline
from tests.support.moves import begin, drain, force_takeover
from tests.support.waiting import lease_where, outlast, until
from tests.support.wire import DELTA, SAME_FORMATS
from workers.adapters.echo import Echo
from workers.adapters.parrot import Parrot

SECOND = bytes(48_000)


async def moments(store, wire):
    found = (await timeline_of(store, wire.session_id)).moments
    return [(one.event, one.where and one.where.partition("@")[0], one.why) for one in found]


async def usage_records(store):
    entries = await store.command("XRANGE", store.shards[0].ended, "-", "+")
    texts = ([word.decode() for word in flat] for _, flat in entries)
    return [dict(zip(flat[::2], flat[1::2], strict=True)) for flat in texts]


async def delete_lease(store, wire):
    await store.command("UNLINK", store.shards[0].lease(wire.session_id))


async def test_a_timeline_records_time_place_and_reason_and_outlives_the_lease(site, store, redis):
    worker, first, second = await site.worker(Parrot()), await site.gateway(), await site.gateway()
    wire = await site.open(first.url, metadata={"call": "42"})
    await wire.append(b"aa")
    await wire.commit()
    await wire.until("response.done")
    wire.drop()
    await lease_where(store, wire.session_id, state="detached")
    await (replaced := await site.resume(second.url, wire)).settle()
    await (wire := await site.resume(first.url, replaced)).settle()
    await site.worker(Parrot())
    await drain(site, worker, wire)
    await wire.say("again")
    await wire.send("session.close", reason="bored")
    await wire.closed()
    await delete_lease(store, wire)
    assert await moments(store, wire) == [
        ("opened", "gateway-2", None),
        ("claimed", "worker-1", None),
        ("detached", "gateway-2", "socket_closed"),
        ("resumed", "gateway-3", None),
        ("detached", "gateway-3", "socket_replaced"),
        ("resumed", "gateway-2", None),
        ("released", "worker-1", "worker_draining"),
        ("moved", "worker-4", None),
        ("ended", "worker-4", "client_close"),
    ]
    shown = await stayline("sessions", "show", wire.session_id, "--json", "--redis", redis.url)
    shown = json.loads(shown.out)
    assert (shown["reason"], shown["metadata"]) == ("bored", {"call": "42"})
    spoken, written = shown["turns"]
    assert written["response"] == wire.all("response.done")[0]["response_id"]
    assert 0 <= spoken["first_output_ms"] <= spoken["first_audio_ms"] <= spoken["done_ms"]
    assert (written["first_audio_ms"], written["status"]) == (None, "completed")
    assert shown["opened_at"] <= spoken["at"] <= written["at"] <= shown["ended_at"]


async def test_a_turn_is_timed_from_its_commit_to_its_first_audio(site, store):
    _, wire = await begin(site, puppet := Puppet())
    await wire.append(b"aa")
    await wire.commit()
    await wire.until("response.created")
    await outlast(store, 0.2)
    puppet.play(Audio(b"bb", FORMAT))
    await wire.until(DELTA)
    (timing,) = (await timeline_of(store, wire.session_id)).timings
    assert (timing.first_audio_ms >= 200, timing.done_ms) == (True, None)


async def test_a_long_timeline_keeps_its_start_and_its_end_and_expires(site, store):
    wire = await site.open(url := await site.serving(Echo(), timeline_ttl=60))
    for _ in range(55):
        await (wire := await site.resume(url, wire)).until("session.resumed")
    await store.end(wire.session_id, "operator_close")
    kept = await moments(store, wire)
    assert (len(kept), kept[0][0], kept[-1]) == (100, "opened", ("ended", None, "operator_close"))
    for key in (store.shards[0].timeline, store.shards[0].summary):
        assert 50_000 < await store.command("PTTL", key(wire.session_id)) <= 60_000


async def test_a_usage_record_counts_audio_once_across_a_takeover(site, store):
    worker, wire = await begin(site, Echo())
    await wire.append(SECOND)
    await wire.commit()
    await wire.until("response.done")
    await wire.append(SECOND)
    await wire.until(DELTA)
    await site.worker(Echo())
    await force_takeover(site, worker, wire)
    await wire.append(SECOND[:24_000])
    await wire.until(DELTA)
    for _ in range(2):
        lease = await store.end(wire.session_id, "an adapter's own")
    assert await usage_records(store) == [
        {
            "session": wire.session_id,
            "tenant": "default",
            "model": "test",
            "outcome": "other",
            "opened_at": str(lease.opened_at),
            "duration_seconds": f"{(lease.ended_at - lease.opened_at) / 1000:.3f}",
            "input_audio_seconds": "2.500",
            "output_audio_seconds": "2.500",
            "input_tokens": "0",
            "output_tokens": "0",
            "metadata": "{}",
        }
    ]


async def test_audio_in_an_item_is_billed_and_a_client_cannot_choose_the_outcome(site, store):
    wire = await site.open(await site.serving(Parrot()), **SAME_FORMATS)
    content = [{"type": "input_audio", "audio": base64.b64encode(SECOND).decode()}]
    item = {"type": "message", "role": "user", "content": content}
    await wire.send("conversation.item.create", item=item)
    await wire.send("session.close", reason="other")
    await wire.closed()
    (record,) = await usage_records(store)
    assert (record["input_audio_seconds"], record["outcome"]) == ("1.000", "client_close")


async def test_a_call_that_no_worker_took_is_found_by_its_metadata(site, store):
    await site.worker(Parrot(), slots=1)
    holder = await site.open(url := (await site.gateway(queue=0.2)).url)
    refused = await site.ask(url, metadata={"call": "42", "unchecked": [1]})
    assert (await refused.error())["code"] == "resource_exhausted"
    (found,) = (
        await directory.find(store, Filter(state="ended", metadata={"call": "42"}))
    ).sessions
    assert (found.reason, found.metadata) == ("resource_exhausted", {"call": "42"})
    with pytest.raises(StaylineError, match="no gateway or worker"):
        await directory.find(store, Filter(state="ended", worker="worker-1"))
    await holder.settle()


async def dump_redis(url):
    async with Redis.from_url(url) as client:
        await client.config_set("rdbcompression", "no")
        return b"".join([await client.dump(key) or b"" for key in await client.keys()])


@pytest.mark.parametrize("has_ended", [False, True])
async def test_a_purge_removes_all_call_content_from_redis(site, store, redis, has_ended):
    url = await site.serving(puppet := Puppet())
    wire = await site.open(url, instructions="PRIVATE", metadata={"phone": "PRIVATE"})
    await wire.say("PRIVATE")
    puppet.play("PRIVATE")
    await wire.until("response.output_text.delta")
    if has_ended:
        puppet.play(None)
        await wire.send("session.close", reason="PRIVATE")
        await wire.closed()
    assert b"PRIVATE" in await dump_redis(redis.url)
    purged, _ = await asyncio.gather(
        stayline("sessions", "close", "--purge", wire.session_id, "--redis", redis.url),
        wire.closed(),
    )
    assert purged.status == 0, purged
    assert wire.types[-2:] == ["response.done", "session.closed"]
    assert wire.numbers == list(range(1, len(wire.numbers) + 1))
    for key in await store.command("KEYS", f"*{wire.session_id}*"):
        assert key.endswith((b":lease", b":timeline", b":summary"))

    async def is_gone():
        return b"PRIVATE" not in await dump_redis(redis.url)

    await until(is_gone)
    assert (await (await site.resume(url, wire)).error())["code"] == "session_resume_expired"
    assert len(await usage_records(store)) == 1


async def test_a_lagging_client_still_gets_session_closed_after_a_purge(site, store):
    await site.worker(Echo())
    gateway = await site.gateway()
    wire = await site.open(gateway.url)
    (holder,) = gateway.broker.registry
    holder.offer = lambda copy: None
    await wire.append(b"aa")
    await until(lambda: store.command("XRANGE", store.shards[0].events(wire.session_id), 2, 2))
    await store.purge(wire.session_id, "operator_close")
    holder.catch_up()
    assert (await wire.until("session.closed"))["reason"] == "operator_close"


async def pages(store, wanted, **paging):
    found, after = [], None
    while True:
        sessions, after = await directory.find(store, wanted, after=after, **paging)
        found.append([session.id for session in sessions])
        if after is None:
            return found


async def test_listings_filter_and_page_over_shards(site, store):
    await store.sync_layout(messages.Layout(version=1, shards=3))
    await site.worker(Parrot(), slots=100)
    url = (await site.gateway()).url
    ids = [(await site.open(url, metadata={"n": str(n % 7)})).session_id for n in range(70)]
    chosen = Filter(metadata={"n": "3"}, model="test", worker="worker-1", tenant="default")
    assert [len(page) for page in await pages(store, chosen, limit=5)] == [5, 5]
    assert sorted(chain(*await pages(store, chosen, max_reads=9))) == sorted(ids[3::7])
    for other in ({"state": "queued"}, {"model": "x"}, {"tenant": "def"}, {"gateway": "worker-1"}):
        assert await pages(store, Filter(**other)) == [[]]
    await asyncio.gather(*(store.end(id, "operator_close") for id in ids[1:]))
    await outlast(store, 0.002)
    await store.end(ids[0], "operator_close")
    ended = list(chain(*await pages(store, Filter(state="ended"), limit=4)))
    assert (ended[0], sorted(ended)) == (ids[0], sorted(ids))
    assert len(*await pages(store, Filter(state="ended", metadata={"n": "3"}))) == 10
    with pytest.raises(StaylineError, match="not a cursor"):
        await directory.find(store, Filter(), after="1-0-0")
