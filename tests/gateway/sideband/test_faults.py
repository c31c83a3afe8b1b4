"""A backend resumes like a caller, and nothing that happens to it holds the call up."""

import pytest

from gateway.metrics import BACKENDS
from stayline import Audio
from tests.support.adapters import FORMAT, Puppet
from tests.support.forgetting import forgetful_site
from tests.support.moves import force_takeover
from tests.support.waiting import until
from tests.support.wire import DELTA


def resume_query(wire):
    return {"resume_token": wire.token, "last_received_server_event_seq": wire.cursor}


async def add(backend, number):
    item = {"type": "message", "role": "user", "content": [{"type": "text", "text": str(number)}]}
    await backend.send("conversation.item.create", item=item, client_event_seq=number)


def added(wire):
    return [
        int(event["item"]["content"][0]["text"]) for event in wire.all("conversation.item.done")
    ]


async def until_added(wire, count):
    while len(added(wire)) < count:
        await wire.until("conversation.item.done")


async def test_a_resume_repeats_no_command_and_misses_no_event(site):
    worker = await site.worker(Puppet())
    first, second = await site.gateway(), await site.gateway()
    old = await site.backend(first.url, caller := await site.ga(first.url))
    await add(old, 1)
    await until_added(old, 1)
    await force_takeover(site, worker, caller)
    await add(old, 2)
    key = site.store.shard(caller.session_id).backend_commands(caller.session_id)

    async def is_stored():
        return (
            b'"2"' in (await site.store.command("XRANGE", key, "-", "+") or [[0, [b""]]])[-1][1][-1]
        )

    await until(is_stored)
    await site.worker(Puppet())
    new = await site.backend(second.url, caller, **resume_query(old))
    assert (new.types, new.seen[0]["last_received_client_event_seq"]) == (["session.resumed"], 2)
    for number in (2, 3):
        await add(new, number)
    await until_added(new, 2)
    await caller.settle()
    assert (added(new), added(caller)) == ([2, 3], [1, 2, 3])
    await add(old, 3)
    assert (await old.closed(), old.types[-1]) == (1000, "session.replaced")
    await caller.settle()
    assert added(caller) == [1, 2, 3]


async def test_a_wrong_token_and_an_expired_backend_are_refused(site):
    url = await site.serving(Puppet(), disconnect_grace=0.2)
    backend = await site.backend(url, caller := await site.ga(url))
    wrong = resume_query(backend) | {"resume_token": f"{backend.token}x"}
    assert (await site.refusal(url, call_id=caller.session_id, **wrong)).status == 401
    backend.drop()

    async def has_expired():
        return (await site.refusal(url, call_id=caller.session_id, **wrong)).status == 410

    await until(has_expired)
    await caller.settle()


async def test_a_backend_that_stops_reading_does_not_hold_the_callers_audio(site):
    url = await site.serving(model := Puppet())
    caller = await site.open(url)
    stuck = await site.backend(url, caller, audio="1")
    stuck.socket._response.connection.transport.pause_reading()
    await caller.say("Go")
    for _ in range(120):
        model.play(Audio(bytes(2**18), FORMAT))
        await caller.until(DELTA)
        await caller.send("session.event_ack", server_event_seq=caller.cursor)
    key = site.store.shard(caller.session_id).backend_events(caller.session_id)
    assert await site.store.command("XLEN", key) < 50
    stuck.socket._response.connection.transport.resume_reading()
    assert (await stuck.error())["code"] == "journal_gap"
    assert await stuck.closed() == 1008
    await (await site.backend(url, caller)).settle()


async def test_acknowledged_events_are_trimmed(site):
    url = await site.serving(Puppet())
    backend = await site.backend(url, caller := await site.ga(url))
    await caller.settle()
    await backend.update(instructions="Last")
    while backend.seen[-1]["session"]["instructions"] != "Last":
        await backend.next()
    await backend.send("session.event_ack", server_event_seq=backend.cursor)
    key = site.store.shard(caller.session_id).backend_events(caller.session_id)

    async def is_empty():
        return not await site.store.command("XLEN", key)

    await until(is_empty)
    query = resume_query(backend) | {"last_received_server_event_seq": 0}
    assert (await site.refusal(url, call_id=caller.session_id, **query)).status == 410


async def test_a_drain_moves_a_backend_that_can_resume(site):
    await site.worker(Puppet())
    old, new = await site.gateway(), await site.gateway()
    backend = await site.backend(old.url, caller := await site.ga(new.url))
    await add(backend, 1)
    await backend.until("session.input_ack")
    old.service.drain()
    assert await backend.closed() == 1012
    await old.gone.wait()
    await (await site.backend(new.url, caller, **resume_query(backend))).settle()


@pytest.mark.parametrize("is_applied", [False, True], ids=["waiting", "applied"])
async def test_a_command_that_redis_loses_takes_effect_once(is_applied):
    async with forgetful_site() as site:
        worker = await site.worker(Puppet())
        url = (await site.gateway()).url
        backend = await site.backend(url, caller := await site.open(url))
        await add(backend, 1)
        await until_added(caller, 1)
        if not is_applied:
            await force_takeover(site, worker, caller)
        await site.redis.stop_replicating()
        await add(backend, 2)
        if is_applied:
            await until_added(backend, 2)
        else:
            key = site.store.shard(caller.session_id).backends(caller.session_id)

            async def is_stored():
                return b'"head":2' in (await site.store.command("HGETALL", key))[1]

            await until(is_stored)
        await site.redis.forget()
        await add(backend, 3)
        if not is_applied:
            await site.worker(Puppet())
        await until_added(backend, 3)
        await caller.settle()
        assert added(backend) == added(caller) == [1, 2, 3]


async def test_a_command_that_redis_lost_after_it_was_applied_is_not_applied_again(site):
    async def set_instructions(backend, number):
        session = {"type": "realtime", "instructions": str(number)}
        await backend.send("session.update", session=session, client_event_seq=number)
        while (await backend.until("session.input_ack"))["client_event_seq"] < number:
            pass

    caller = await site.ga(url := await site.serving(Puppet()))
    backend, key = await site.backend(url, caller), site.store.shard(caller.session_id).backends
    await set_instructions(backend, 1)
    earlier = await site.store.command("HGETALL", key(caller.session_id))
    await set_instructions(backend, 2)
    backend.drop()
    await until(lambda: not BACKENDS._value.get())
    await site.store.command("HSET", key(caller.session_id), *earlier)
    resumed = await site.backend(url, caller, **resume_query(backend))
    for number in (2, 3):
        await set_instructions(resumed, number)
    updates = [(await caller.until("session.updated"))["session"] for _ in range(3)]
    assert [session["instructions"] for session in updates] == ["1", "2", "3"]


async def test_events_for_a_backend_expire_even_if_redis_has_lost_its_join(site, store):
    caller = await site.ga(url := await site.serving(Puppet()))
    await site.backend(url, caller)
    shard, id = store.shard(caller.session_id), caller.session_id
    await caller.say("Hello", respond=False)
    await until(lambda: store.command("EXISTS", shard.backend_events(id)))
    await store.command("HDEL", shard.lease(id), "has_backends")
    await store.command("DEL", shard.backends(id))
    await store.end(id, "test_over")
    assert await store.command("PTTL", shard.backend_events(id)) > 0
