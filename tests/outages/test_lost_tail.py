"""When Redis loses writes, their writer resends them, or the client gets `state_lost`."""

import asyncio
from types import SimpleNamespace

import pytest

from broker import join, open_store
from broker.logs.writes import Commit, write_all
from broker.monitoring.metrics import LOST_TAILS
from broker.schema import messages
from stayline import events
from tests.support.forgetting import forgetful_site
from tests.support.sound import noise
from tests.support.waiting import lease_where, outlast, until
from tests.support.wire import DELTA
from workers.adapters.echo import Echo


@pytest.fixture
async def site():
    async with forgetful_site() as site:
        yield site


async def talk(wire, seeds):
    for seed in seeds:
        await wire.append(noise(96, seed))
        await wire.until(DELTA)


def expected_audio(count):
    return b"".join(noise(96, seed) for seed in range(count))


async def start_call(site):
    """Return a call whose client has received 40 events, after which the replica gets no more."""
    gateway_proxy, worker_proxy = await site.redis.new_proxy(), await site.redis.new_proxy()
    worker = await site.worker(Echo(), worker_proxy.url)
    gateway = await site.gateway(gateway_proxy.url)
    wire = await site.open(gateway.url)
    frames = 0
    while wire.cursor < 40:
        await talk(wire, [frames])
        frames += 1
    await site.redis.stop_replicating()
    return SimpleNamespace(**locals())


@pytest.fixture
async def call(site):
    """A call whose client has received 50 events, of which the replica has only 40."""
    call = await start_call(site)
    await talk(call.wire, range(call.frames, call.frames + 10))
    call.frames += 10
    assert call.wire.cursor == 50
    return call


async def stored_events(site, wire):
    return (await site.store.page(wire.session_id, "events", 0)).entries


async def expect_state_lost(wire):
    before = len(wire.seen)
    assert await wire.closed() in (1000, 1008)
    (last,) = wire.seen[before:]
    assert (last.get("reason") or last["error"]["code"]) == "state_lost"
    assert "server_event_seq" not in last


async def release_lease(site, call, counter):
    lease = await site.store.lease(call.wire.session_id)
    await site.store.call(messages.LetGo(session=lease.id, fence=lease.fence(counter)))


async def test_live_writers_restore_the_same_events_and_the_call_continues(site, call):
    await site.redis.forget()
    await talk(call.wire, range(call.frames, call.frames + 15))
    assert call.wire.numbers == list(range(1, 66))
    assert call.wire.audio == expected_audio(call.frames + 15)
    assert await stored_events(site, call.wire) == [
        f for f in call.wire.frames if "server_event_seq" in f
    ]


async def test_lost_events_of_an_idle_call_are_restored(site, call):
    await site.redis.forget()
    await lease_where(site.store, call.wire.session_id, events_head=50)


async def test_a_worker_waits_for_the_gateway_to_restore_lost_commands(site, call):
    await site.redis.forget(gone=[call.gateway_proxy])
    await outlast(site.store, 0.5)
    assert (await site.store.lease(call.wire.session_id)).events_head == 40
    call.gateway_proxy.refusing = False
    await talk(call.wire, [call.frames])
    assert call.wire.audio == expected_audio(call.frames + 1)


async def test_a_lost_acknowledgement_is_resent(site, call):
    await call.wire.send("session.event_ack", server_event_seq=50)
    await lease_where(site.store, call.wire.session_id, events_acked=50)
    await site.redis.forget()
    await lease_where(site.store, call.wire.session_id, events_head=50, events_acked=50)


async def test_lost_input_still_counts_towards_the_backlog(site, call):
    registry = call.gateway.broker.registry
    (holder,) = registry._holders[call.wire.session_id]
    stored = (await site.store.lease(holder.session_id)).commands_bytes
    # Simulate a holder that reads the backlog before it has resent its lost writes.
    registry._holders.clear()
    await site.redis.forget(gone=[call.worker_proxy])
    await until(lambda: call.gateway.broker.ready)
    kept = (await site.store.lease(holder.session_id)).commands_bytes
    await holder.wait_under(stored)
    registry.add(holder)
    assert holder.backlog == stored - kept > 0


async def test_a_holder_restores_its_writes_before_it_leaves(site, call):
    (holder,) = call.gateway.broker.registry._holders[call.wire.session_id]
    head = (await site.store.lease(holder.session_id)).commands_head
    # Simulate a socket that closes before the feed has reconnected.
    call.gateway.broker.registry._holders.clear()
    await site.redis.forget()
    await until(lambda: call.gateway.broker.ready)
    assert (await site.store.lease(holder.session_id)).commands_head < head
    call.gateway.broker.registry.add(holder)
    await holder.let_go()
    await lease_where(site.store, holder.session_id, gateway=None, commands_head=head)


async def test_a_resume_past_the_last_stored_event_waits_for_the_worker_to_restore_it(site):
    worker_proxy = await site.redis.new_proxy()
    await site.worker(Echo(), worker_proxy.url)
    url = (await site.gateway()).url
    wire = await site.open(url)
    await talk(wire, [0])
    worker_proxy.stall()
    await wire.append(noise(96, 1), client_event_seq=1)
    await wire.until("session.input_ack")
    await site.redis.stop_replicating()
    worker_proxy.flow()
    await wire.until(DELTA)
    wire.drop()
    await site.redis.forget(gone=[worker_proxy])
    resumed = await site.resume(url, wire)
    await outlast(site.store, 0.5)
    assert (await site.store.lease(wire.session_id)).generation == 1
    worker_proxy.refusing = False
    await resumed.until("session.resumed")
    await talk(resumed, [2])
    assert wire.audio + resumed.audio == expected_audio(3)


async def test_a_call_ends_as_state_lost_when_a_new_worker_reuses_event_numbers(site, call):
    await site.redis.forget(gone=[call.worker_proxy])
    await release_lease(site, call, "term")
    await site.worker(Echo())
    await call.wire.append(noise(96, 99))
    await expect_state_lost(call.wire)
    await lease_where(site.store, call.wire.session_id, reason="state_lost")


async def test_a_gateway_that_reconnects_to_reused_event_numbers_reports_state_lost(site, call):
    await site.redis.forget(gone=[call.worker_proxy, call.gateway_proxy])
    await write_as_new_worker(site, call)
    call.gateway_proxy.refusing = False
    await expect_state_lost(call.wire)


async def test_a_resume_onto_reused_event_numbers_gets_state_lost(site, call):
    spare = await site.gateway()
    await site.redis.forget(gone=[call.worker_proxy, call.gateway_proxy])
    await write_as_new_worker(site, call)
    await expect_state_lost(await site.resume(spare.url, call.wire))
    await lease_where(site.store, call.wire.session_id, reason="state_lost")


async def test_a_gateway_started_after_the_failover_refuses_a_resume_onto_reused_numbers(
    site, call
):
    await site.redis.forget(gone=[call.worker_proxy, call.gateway_proxy])
    await write_as_new_worker(site, call)
    resumed = await site.resume((await site.gateway()).url, call.wire)
    assert (await resumed.error())["code"] in ("session_resume_conflict", "state_lost")


@pytest.mark.parametrize("was_in_flight", [False, True])
async def test_a_resume_gets_state_lost_when_a_replaced_worker_returns_and_reuses_its_numbers(
    site, was_in_flight
):
    call = await start_call(site)
    spare = await site.gateway()
    (claim,) = call.worker.broker.registry._holders[call.wire.session_id]

    def write_as_old_worker():
        for _ in range(20):
            claim.writer.emit(events.InputCleared())

    call.worker_proxy.refusing = True
    call.worker_proxy.stall()
    if was_in_flight:
        write_as_old_worker()
        await until(lambda: claim.writer._in_flight)
    await write_as_new_worker(site, call)
    while call.wire.cursor < 55:
        await call.wire.until("turn.event")
    await site.redis.forget(gone=[call.gateway_proxy])
    if not was_in_flight:
        await until(lambda: claim.writer._marks_unseen)
        await claim.flush()
        write_as_old_worker()
    await lease_where(site.store, call.wire.session_id, events_head=60)
    await expect_state_lost(await site.resume(spare.url, call.wire))


async def test_a_resume_works_after_the_socket_has_followed_a_reconnected_worker(site, call):
    call.worker_proxy.cut()
    await talk(call.wire, range(call.frames, call.frames + 2))
    call.wire.drop()
    resumed = await site.resume(call.gateway.url, call.wire)
    await talk(resumed, [call.frames + 2])
    assert call.wire.audio + resumed.audio == expected_audio(call.frames + 3)


async def write_as_new_worker(site, call):
    """Claim the session as another worker, and write different events as numbers 41 to 55."""
    await release_lease(site, call, "term")
    store, id = site.store, call.wire.session_id
    lease = await store.call(messages.Claim(session=id, worker="another", owner="new"))
    write = Commit(
        session=id,
        keys=store.shard(id).of_writer(id, "term"),
        fence=lease.fence("term"),
        reader=lease.gateway,
        first=41,
        entries=[f'{{"type":"turn.event","server_event_seq":{n}}}' for n in range(41, 56)],
        position=1,
        last_position=1,
        applied=0,
        progress=b"",
    )
    await write_all(store._link(write.keys[0]), "log/commit", store.shard(id), [write])
    await lease_where(store, id, events_head=55)


async def test_a_resume_gets_state_lost_when_the_closing_events_reused_its_numbers(site, call):
    spare = await site.gateway()
    await site.redis.forget(gone=[call.worker_proxy, call.gateway_proxy])
    call.wire.cursor = 41
    await site.store.end(call.wire.session_id, "operator_close")
    await expect_state_lost(await site.resume(spare.url, call.wire))


async def test_a_call_ends_as_state_lost_when_a_new_gateway_reuses_applied_command_numbers(
    site, call
):
    await site.redis.forget(gone=[call.worker_proxy, call.gateway_proxy])
    call.wire.cursor = 40
    resumed = await site.resume((await site.gateway()).url, call.wire)
    await resumed.until("session.resumed")
    for seed in range(15):
        await resumed.append(noise(96, 100 + seed), client_event_seq=seed + 1)
    await lease_where(site.store, resumed.session_id, client_seq=15)
    # The commit must be refused even if the worker has not read the lease yet.
    (claim,) = call.worker.broker.registry._holders[resumed.session_id]
    claim._reader.stop()
    call.worker_proxy.refusing = False
    assert (await resumed.until("session.closed"))["reason"] == "state_lost"
    assert not resumed.audio


async def test_a_call_ends_as_state_lost_when_redis_loses_its_last_resume(site, call):
    resumed = await site.resume(call.gateway.url, call.wire)
    await resumed.until("session.resumed")
    await site.redis.forget()
    await expect_state_lost(resumed)


async def test_a_call_ends_as_state_lost_when_lost_writes_are_older_than_the_window(site, call):
    (claim,) = call.worker.broker.registry._holders[call.wire.session_id]
    await until(lambda: not claim._services.buffers.non_empty)
    lost = LOST_TAILS.labels("state_lost")
    before = lost._value.get()
    await site.redis.forget()
    await expect_state_lost(call.wire)
    assert lost._value.get() > before


async def test_the_rewrite_buffer_does_not_age_while_redis_refuses_writes(site, call):
    await site.redis.primary.call("CONFIG", "SET", "min-replicas-to-write", 1)
    await outlast(site.store, 8)
    await site.redis.forget()
    await talk(call.wire, [call.frames])
    assert call.wire.audio == expected_audio(call.frames + 1)


async def test_an_empty_redis_ends_every_call_as_state_lost_and_new_calls_work(site, call):
    idle = await site.open(call.gateway.url)
    await site.redis.replica.call("FLUSHALL")
    await site.redis.forget()
    await asyncio.gather(expect_state_lost(call.wire), expect_state_lost(idle))
    await until(lambda: call.worker.broker.ready and call.gateway.broker.ready)
    await talk(await site.open(call.gateway.url), [0])
    await until(lambda: site.store.command("HEXISTS", "stayline:layout", "shards"))


async def test_a_new_fence_waits_briefly_for_a_replica(site):
    url = await site.serving(Echo())
    wire = await site.open(url)
    stats = await site.redis.primary.info()
    assert int(stats["cmdstat_wait"].split(",")[0].removeprefix("calls=")) >= 2
    # A replica that does not answer delays a resume only briefly.
    site.redis.replica.freeze()
    await (await site.resume(url, wire)).until("session.resumed")


@pytest.mark.parametrize("side", ["gateway", "worker"])
async def test_a_session_ends_if_redis_forgets_the_end_that_stopped_its_writer(site, side):
    url = (await site.redis.new_proxy()).url
    async with (
        open_store(url) as store,
        join(store, "worker", model="m") as worker,
        join(store, "gateway") as gateway,
    ):
        attachment = await gateway.open("m")
        claim = await worker.queue.claim(id := attachment.session_id)
        await site.redis.stop_replicating()
        await site.store.end(id, "operator_close")
        # Neither side is reading, so only a refused write tells it of the end.
        if side == "gateway":
            attachment.append("{}")
        else:
            claim.writer.emit(events.InputCleared())
        holder = attachment if side == "gateway" else claim
        await holder.flush()
        assert holder.writer.stopped
        await site.redis.forget()
        await lease_where(site.store, id, reason="state_lost")
        assert holder.loss.kind == "state_lost"
