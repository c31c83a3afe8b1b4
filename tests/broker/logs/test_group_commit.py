"""A batch stays within its size limit, and one bad write does not hold up the others."""

import asyncio
import time
from types import SimpleNamespace

import pytest

from broker import join
from broker.fleet.overload import OverloadGuard
from broker.logs import group_commit
from broker.logs.event_writer import CommitState
from broker.schema.log_messages import Checkpoint
from stayline import events
from tests.support.waiting import lease_where, until


@pytest.fixture
async def claims(store):
    async with join(store, "worker", model="m") as worker, join(store, "gateway") as gateway:
        ids = [(await gateway.open("m")).session_id for _ in range(6)]
        yield [await worker.queue.claim(session_id) for session_id in ids]
        for session_id in ids:
            await store.end(session_id, "test_over")


@pytest.mark.parametrize("field", ["changed", "session"])
async def test_a_whole_checkpoint_counts_towards_the_batch_limit(claims, field, monkeypatch):
    async def write_all(link, script, shard, writes, queued_at):
        batches.append(len(writes))
        return await really_write_all(link, script, shard, writes, queued_at)

    batches, really_write_all, large = [], group_commit.write_all, "x" * 150_000
    monkeypatch.setattr(group_commit, "write_all", write_all)
    checkpoint = Checkpoint(changed={}, removed=[], trim_through=0, deleted=[])
    setattr(checkpoint, field, large if field == "session" else {"closing_events": large})
    for claim in claims:
        claim.writer.commit_state = lambda: CommitState(0, checkpoint=checkpoint)
        claim.writer.commit_soon()
    await asyncio.gather(*(claim.flush() for claim in claims))
    assert batches == [2, 2, 2]


@pytest.fixture
def endless_pacing(monkeypatch):
    """Make a paced batch wait for an hour, so that only an unpaced or urgent batch is sent."""
    monkeypatch.setitem(group_commit._INTERVALS, "log/commit", 3600)
    monkeypatch.setattr(group_commit, "_BUSY_WINDOW", 0)


async def write_once(claims):
    for claim in claims:
        claim.writer.emit(events.InputCleared())
    await asyncio.gather(*(claim.flush() for claim in claims))


async def test_a_lone_call_does_not_wait_for_other_writes(store, claims, endless_pacing):
    for _ in range(20):
        await write_once(claims[:1])
    assert (await store.lease(claims[0].session_id)).events_head == 20


async def test_writes_of_a_busy_process_wait_unless_one_is_urgent(
    store, claims, endless_pacing, monkeypatch
):
    monkeypatch.setattr(group_commit, "_BUSY_SESSIONS", len(claims))
    for _ in range(2):
        await write_once(claims)
    waiting, urgent = claims[:2]
    waiting.writer.emit(events.InputCleared())
    for _ in range(5):
        assert (await store.lease(waiting.session_id)).events_head == 2
    urgent.writer.commit_now()
    await lease_where(store, waiting.session_id, events_head=3)


async def running_call(worker, gateway, is_turn_based):
    attachment = await gateway.open("m")
    await worker.queue.claim(attachment.session_id, is_turn_based=is_turn_based)
    attachment.listen(lambda first, events: None, lambda loss: None)
    attachment.catch_up()
    await until(lambda: attachment.lease.worker)
    for _ in range(2):
        attachment.append("{}")
        await attachment.flush()
    return attachment


@pytest.mark.parametrize("is_turn_based", [True, False])
async def test_only_input_for_a_turn_based_model_waits_longer(store, monkeypatch, is_turn_based):
    monkeypatch.setattr(group_commit, "_TURN_BASED_INTERVAL", 3600)
    monkeypatch.setattr(group_commit, "_BUSY_WINDOW", 0)
    monkeypatch.setattr(group_commit, "_BUSY_SESSIONS", 1)
    async with join(store, "worker", model="m") as worker, join(store, "gateway") as gateway:
        attachment = await running_call(worker, gateway, is_turn_based)
        id = attachment.session_id
        attachment.append("{}", activity="append")
        if is_turn_based:
            for _ in range(100):
                assert (await store.lease(id)).commands_head == 2
            attachment.append("{}", activity="signal")
        await lease_where(store, id, commands_head=3 + is_turn_based)
        await store.end(id, "test_over")


async def test_the_wait_for_a_batch_to_fill_is_not_reported_as_lag(store, monkeypatch):
    skipped, delays = 0, []
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + skipped)
    monkeypatch.setattr(group_commit, "time", clock)
    monkeypatch.setattr(group_commit, "_TURN_BASED_INTERVAL", 3600)
    monkeypatch.setattr(group_commit, "_MAX_TURN_BASED_WRITERS", 2)
    monkeypatch.setattr(group_commit, "_BUSY_WINDOW", 0)
    monkeypatch.setattr(group_commit, "_BUSY_SESSIONS", 1)
    monkeypatch.setattr(OverloadGuard, "note_writes", lambda _, calls, delay: delays.append(delay))
    async with join(store, "worker", model="m") as worker, join(store, "gateway") as gateway:
        calls = [await running_call(worker, gateway, is_turn_based=True) for _ in range(3)]
        for attachment in calls[:2]:
            attachment.append("{}", activity="append")
        skipped = 1800
        calls[2].append("{}", activity="append")
        delays.clear()
        await until(lambda: delays)
        assert delays[0] < skipped / 2
        for attachment in calls:
            await store.end(attachment.session_id, "test_over")


async def test_a_write_that_cannot_be_encoded_ends_only_its_own_session(store, claims):
    bad = claims[2]
    checkpoint = Checkpoint(changed={"half": "\ud83d"}, removed=[], trim_through=0, deleted=[])
    bad.writer.commit_state = lambda: CommitState(0, checkpoint=checkpoint)
    for claim in claims:
        claim.writer.emit(events.InputCleared())
    await lease_where(store, bad.session_id, reason="internal_error")
    for claim in claims[:2] + claims[3:]:
        await lease_where(store, claim.session_id, events_head=1, state="active")


async def test_no_session_ends_while_redis_refuses_every_write(store, claims, monkeypatch):
    async def write_all(link, script, shard, writes, queued_at=None):
        attempts.extend(writes)
        return await really_write_all(link, script, shard, writes, queued_at)

    attempts, really_write_all = [], group_commit.write_all
    monkeypatch.setattr(group_commit, "write_all", write_all)
    await store.command("ACL", "SETUSER", "default", "-evalsha")
    claims[0].writer.emit(events.InputCleared())
    await until(lambda: len(attempts) > 5)
    await store.command("ACL", "SETUSER", "default", "+evalsha")
    await lease_where(store, claims[0].session_id, events_head=1, state="active")


async def test_a_replay_after_a_takeover_never_lowers_commands_applied(store, claims):
    claim = claims[0]
    await store.command("HSET", claim.shard.lease(claim.session_id), "commands_head", 9)
    for applied in (9, 4):
        claim.writer.commit_state = lambda applied=applied: CommitState(applied)
        claim.writer.commit_soon()
        await claim.flush()
        assert (await store.lease(claim.session_id)).commands_applied == 9
