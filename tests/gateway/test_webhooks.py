"""Each session's start and end are posted at least once, with its transcript and its usage."""

import asyncio
import json

import pytest

from broker.records import webhook_queue
from broker.records.transcript import read_transcript
from stayline import Audio, FunctionCall, Usage
from tests.support.adapters import FORMAT, Puppet
from tests.support.command import metric, stayline
from tests.support.moves import force_takeover
from tests.support.sound import quiet
from tests.support.waiting import until
from tests.support.webhooks import SECRET, webhook_receiver
from tests.support.wire import DELTA, Wires


@pytest.fixture
async def receiver():
    async with webhook_receiver() as receiver:
        yield receiver


async def usage_records(store):
    entries = await store.command("XRANGE", store.shards[0].ended, "-", "+")
    return [dict(zip(*[map(bytes.decode, fields)] * 2, strict=True)) for _, fields in entries]


async def until_delivered(store):
    async def is_empty():
        return not (await webhook_queue.backlog(store)).waiting

    await until(is_empty)


async def test_the_record_holds_what_was_said_and_used_across_a_takeover(site, redis, receiver):
    worker = await site.worker(old := Puppet())
    wire = await site.open((await site.gateway(**receiver.settings)).url, metadata={"from": "+1 é"})
    call = {
        "call_id": wire.session_id,
        "tenant": "default",
        "model": "test",
        "metadata": {"from": "+1 é"},
    }
    assert await receiver.data_of("session.started") == call
    await wire.say("Hi \x1b[2J")
    words = (Audio(quiet(1), FORMAT, word) for word in ("One ", "two"))
    old.play(*words, FunctionCall("book", "{}", "id"), Usage(input_tokens=5, output_tokens=2), None)
    answer = (await wire.until("response.done"))["response"]["output"][0]
    await wire.send("conversation.item.truncate", item_id=answer["id"], audio_end_ms=1000)
    await wire.send("conversation.item.delete", item_id=answer["id"])
    await wire.settle()
    await force_takeover(site, worker, wire)
    await site.worker(new := Puppet())
    output = {"type": "function_call_output", "call_id": "id", "output": "Booked"}
    await wire.send("conversation.item.create", item=output)
    await wire.send("response.create")
    new.play(Usage(input_tokens=10, output_tokens=1), Audio(quiet(1), FORMAT, "All"))
    await wire.until(DELTA)
    await site.store.end(wire.session_id, "operator_close")
    ended = await receiver.data_of("session.ended")
    assert ended["transcript"] == [
        {"role": "user", "text": "Hi \x1b[2J"},
        {"role": "assistant", "text": "One", "generated": "One two"},
        {"role": "assistant", "text": "", "call_id": "id", "name": "book", "arguments": "{}"},
        {"role": "tool", "text": "Booked", "call_id": "id"},
        {"role": "assistant", "text": "All", "incomplete": True},
    ]
    assert (call | {"reason": "operator_close"}).items() <= ended.items()
    usage = {"input_tokens": 15, "output_tokens": 3, "total_tokens": 18, "output_audio_seconds": 3}
    assert usage.items() <= ended["usage"].items()
    assert ended["seconds"] > 0
    (record,) = await usage_records(site.store)
    assert (record["input_tokens"], json.loads(record["metadata"])) == ("15", call["metadata"])
    await until_delivered(site.store)
    assert [event["type"] for event in receiver.events] == ["session.started", "session.ended"]
    command = ("sessions", "transcript", wire.session_id, "--redis", redis.url)
    text, as_json = await asyncio.gather(stayline(*command), stayline(*command, "--json"))
    assert json.loads(as_json.out) == ended["transcript"]
    assert text.out.splitlines()[:3] == [
        *("user:      Hi \\x1b[2J", "assistant: One [cut short]", "assistant: book({})")
    ]


async def test_a_failing_receiver_gets_the_same_event_again_and_a_purge_empties_it(site, receiver):
    receiver.status = 500
    url = await site.serving(Puppet(), **receiver.settings)
    wire = await site.open(url, metadata={"name": "PRIVATE"})
    await wire.say("PRIVATE", respond=False)
    await wire.send("session.close", reason="PRIVATE")
    await until(lambda: "PRIVATE" in str([e["data"].get("transcript") for e in receiver.attempts]))
    assert (await webhook_queue.backlog(site.store)).waiting == 2
    await site.store.purge(wire.session_id, "operator_close")
    receiver.status = 200
    await until_delivered(site.store)
    assert {event["id"] for event in receiver.attempts} == {
        event["id"] for event in receiver.events
    }
    assert (await receiver.data_of("session.ended"))["reason"] == "client_close"
    assert "PRIVATE" not in str(receiver.events) + str(await usage_records(site.store))
    assert await read_transcript(site.store, wire.session_id) is None


async def test_a_receiver_that_hangs_delays_no_call(site, receiver):
    async def hang():
        await released.wait()
        return 200

    released, receiver.status = asyncio.Event(), hang
    url = await site.serving(Puppet(), **receiver.settings)
    for _ in range(12):
        wire = await site.open(url)
        await wire.send("session.close")
        await wire.until("session.closed")
    await until(lambda: len(receiver.attempts) == 16)
    released.set()
    await until(lambda: len(receiver.events) == 24)


async def test_the_oldest_webhooks_are_dropped_at_the_limits_and_are_counted(site, receiver):
    receiver.status, store, shard = 500, site.store, site.store.shards[0]
    url = await site.serving(Puppet(), **receiver.settings)
    fields = (
        "type",
        "session.started",
        "session",
        f"sess_0_{'0' * 24}",
        "tenant",
        "t",
        "model",
        "m",
    )
    old = await store.command("XADD", shard.webhooks, "1-0", "at", 1, *fields)
    await store.command("ZADD", shard.webhook_schedule, 0, old)

    async def dropped(count):
        return (await webhook_queue.backlog(store)).dropped == count

    await until(lambda: dropped(1))
    add = "redis.call('ZADD', KEYS[2], 'inf', redis.call('XADD', KEYS[1], '*', 'a', 1))"
    fill = f"for n = 1, 100000 do {add} end"
    await store.command(
        "EVAL", fill, 2, shard.webhooks, shard.webhook_schedule, beside=shard.webhooks
    )
    await site.open(url)
    await until(lambda: dropped(2))
    assert (await webhook_queue.backlog(store)).waiting == 100_000


async def test_nothing_is_kept_without_a_flag_and_a_transcript_has_limits(site, redis, monkeypatch):
    monkeypatch.setattr("workers.session.transcript_writer._MAX_BYTES", 2000)
    await site.worker(Puppet())
    plain = await site.open((await site.gateway()).url)
    kept = await site.open((await site.gateway(transcript_ttl=40)).url)
    for wire in (plain, kept):
        for _ in range(20):
            await wire.say("Hello", respond=False)
        await wire.send("session.close")
        await wire.until("session.closed")
    lines = (await read_transcript(site.store, kept.session_id)).lines
    assert (len(lines), "limit" in lines[-1].text) == (8, True)
    key = site.store.shards[0].transcript(kept.session_id)
    assert 0 < await site.store.command("TTL", key) <= 40
    assert not await site.store.command("EXISTS", site.store.shards[0].webhooks)
    result = await stayline("sessions", "transcript", plain.session_id, "--redis", redis.url)
    assert "--transcript-ttl" in result.failure()


async def test_the_end_is_posted_after_the_calls_gateway_and_worker_have_both_died(
    stack, site, receiver
):
    stack.environment["STAYLINE_WEBHOOK_SECRET"] = SECRET
    flags = (f"--webhook-url={receiver.url}", "--disconnect-grace=0.5", "--liveness-timeout=1")
    gateway, worker = await asyncio.gather(stack.gateway(*flags), stack.worker("parrot"))
    wire = await Wires(site.http).open(gateway.url, "parrot")
    await wire.say("Hello")
    await wire.until("response.done")
    await until_delivered(site.store)
    assert await metric(gateway, "stayline_gateway_webhooks_total", outcome="delivered") == 1
    assert await metric(gateway, "stayline_fleet_webhooks") == 0
    await asyncio.gather(gateway.process.kill(), worker.process.kill())
    await stack.gateway(*flags)
    ended = await receiver.data_of("session.ended")
    assert [item["text"] for item in ended["transcript"]] == ["Hello", "Hello"]
    assert ended["reason"] == "disconnect_grace_expired"


async def test_a_bad_set_up_is_named_at_start(site, redis):
    await site.use_layout(1)
    gateway = ("gateway", "--redis", redis.url, "--port=0", "--admin-port=0")
    url = "--webhook-url=http://127.0.0.1:1/"
    results = await asyncio.gather(
        stayline(*gateway, url),
        stayline(*gateway, url, STAYLINE_WEBHOOK_SECRET=f"{SECRET}\r\n"),
        stayline(*gateway, "--webhook-url=example.com/?key=PRIVATE"),
    )
    causes = ("STAYLINE_WEBHOOK_SECRET", "layout upgrade", "https://")
    assert [cause in r.failure() for cause, r in zip(causes, results, strict=True)] == [True] * 3
    assert "PRIVATE" not in results[2].err
