"""Any adapter can send requests to a pool, and they survive what a call survives."""

import asyncio
from contextlib import aclosing
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec import Struct

from gateway.auth.keys import add_key
from stayline import Adapter, PoolAdapter, StaylineError, Text
from stayline.engine import pack, unpack
from tests.support.moves import drain, force_takeover
from tests.support.waiting import lease_where, outlast, until
from workers.adapters.echo import Echo


class User(Adapter):
    """Lets a test use pools as a call's adapter would."""

    async def on_open(self, context):
        self.session = context.session

    async def respond(self, context):
        yield Text("")


class Counting(PoolAdapter):
    """Answers `N` with the numbers up to N. After `N+`, it waits until it is cancelled."""

    def __init__(self, *, is_stuck=False):
        self.running, self.closed, self.is_stuck = 0, [], is_stuck

    async def on_open(self, context):
        context.session.state = 0

    async def handle(self, context):
        self.running += 1
        context.session.state += 1
        try:
            if self.is_stuck:
                await asyncio.Event().wait()
            if context.payload == b"requests":
                yield b"%d" % context.session.state
                return
            for number in range(int(context.payload.rstrip(b"+"))):
                yield b"%d" % number
                yield b""
            if context.payload.endswith(b"+"):
                await asyncio.Event().wait()
        finally:
            self.running -= 1

    async def export_cache(self, context):
        yield b"%d" % context.session.state

    async def import_cache(self, context):
        context.session.state = int(b"".join([part async for part in context.parts]))

    async def on_close(self, context):
        self.closed.append(context.reason)


class Hidden(Struct):
    states: np.ndarray


class Doubling(PoolAdapter):
    async def handle(self, context):
        yield pack(Hidden(2 * unpack(context.payload, Hidden).states))


@pytest.fixture
async def call(site, store):
    """Yields a call's wire, with its adapter's `session` and its `worker`."""
    worker = await site.worker(user := User())
    wire = await site.open(url := (await site.gateway()).url)
    await wire.settle()
    wire.session, wire.worker, wire.url = user.session, worker, url
    yield wire
    await store.end(wire.session_id, "test_over")

    async def are_freed():
        return not await pool_sessions(store)

    await until(are_freed)


async def pool_sessions(store):
    return [lease async for lease in store.sessions() if lease.dialect == "pool"]


async def outputs(pool, payload):
    return [output async for output in pool.request(payload)]


async def failure(pool, payload=b"1"):
    with pytest.raises(StaylineError) as raised:
        await outputs(pool, payload)
    return raised.value


async def take_over(site, worker):
    (lease,) = await pool_sessions(site.store)
    await force_takeover(site, worker, SimpleNamespace(session_id=lease.id))


async def test_outputs_stream_and_the_slot_is_freed_after_the_last_request(site, store, call):
    await site.worker(adapter := Counting(), model="count")
    pool = call.session.pool("count")
    both = await asyncio.gather(outputs(pool, b"3"), outputs(pool, b"2"))
    assert both == [[b"0", b"1", b"2"], [b"0", b"1"]]
    (lease,) = await pool_sessions(store)
    assert call.session_id in lease.session
    assert "ValueError" in (await failure(pool, b"many")).message
    async with aclosing(pool.request(b"1+")) as endless:
        assert await anext(endless) == b"0"
    await until(lambda: not adapter.running)
    await until(lambda: adapter.closed == ["client_close"])
    assert await outputs(pool, b"requests") == [b"1"]
    assert not await store.command("XLEN", store.shards[0].ended), "a pool session was billed"


async def test_a_payload_holds_tensors_up_to_a_limit(site, call):
    await site.worker(Doubling(), model="talker")
    pool, states = call.session.pool("talker"), np.arange(2**18, dtype=np.float32).reshape(-1, 64)
    (reply,) = await outputs(pool, pack(Hidden(states)))
    assert np.array_equal(unpack(reply, Hidden).states, 2 * states)
    assert (await failure(pool, bytes(32 * 2**20 + 1))).code == "payload_too_large"
    with pytest.raises(TypeError, match="must be bytes"):
        await outputs(pool, "text")


async def test_a_pool_that_is_absent_full_or_no_pool_gives_an_error_that_says_so(site, call):
    assert "never had a worker" in (await failure(call.session.pool("absent"))).message
    await site.worker(Echo(), model="echo")
    assert "not a stayline.PoolAdapter" in (await failure(call.session.pool("echo"))).message
    await site.worker(Counting(), model="count", slots=1)
    await outputs(call.session.pool("count", sticky=True), b"1")
    await site.worker(other := User(), model="other")
    await (await site.open(call.url, "other")).settle()
    error = await failure(other.session.pool("count", timeout=0.2))
    assert (error.code, error.retryable) == ("pool_unavailable", True)
    assert "'count' is full or has no serving worker: no slot came free in 0.2 s" in error.message


async def test_a_request_without_output_runs_on_the_next_worker(site, call):
    first = await site.worker(stuck := Counting(is_stuck=True), model="count")
    request = asyncio.create_task(outputs(call.session.pool("count"), b"2"))
    await until(lambda: stuck.running)
    await site.worker(Counting(), model="count")
    await take_over(site, first)
    assert await request == [b"0", b"1"]
    await until(lambda: stuck.closed == ["moved"])


async def test_a_request_with_output_is_interrupted_and_not_repeated(site, call):
    first = await site.worker(Counting(), model="count")
    pool = call.session.pool("count")
    request = pool.request(b"1+")
    assert await anext(request) == b"0"
    await site.worker(second := Counting(), model="count")
    await take_over(site, first)
    with pytest.raises(StaylineError, match="pool_interrupted"):
        await anext(request)
    assert await outputs(pool, b"requests") == [b"1"]
    assert not second.running


async def test_a_sticky_session_keeps_its_state_when_either_worker_is_drained(site, call):
    first = await site.worker(Counting(), model="count")
    assert await outputs(call.session.pool("count", sticky=True), b"requests") == [b"1"]
    await site.worker(Counting(), model="count")
    await drain(site, first, call)
    assert await outputs(call.session.pool("count"), b"requests") == [b"2"]
    await site.worker(user := User())
    await drain(site, call.worker, call)
    await call.settle()
    assert await outputs(user.session.pool("count"), b"requests") == [b"3"]


async def test_the_next_worker_of_a_call_cancels_its_requests_and_fences_the_last(
    site, store, call, monkeypatch
):
    await site.worker(adapter := Counting(), model="count")
    pool = call.session.pool("count", sticky=True)
    request = pool.request(b"1+")
    assert await anext(request) == b"0"
    await call.session.checkpoint()
    # As in a crash, the call's worker cleans nothing up.
    monkeypatch.setattr(call.session.pools, "close", lambda has_moved: asyncio.sleep(0))
    await site.worker(user := User())
    await force_takeover(site, call.worker, call)
    await until(lambda: not adapter.running)
    with pytest.raises(StaylineError, match="pool_interrupted"):
        await anext(request)
    (lease,) = await pool_sessions(store)
    await lease_where(store, lease.id, generation=2, term=1)
    assert await outputs(user.session.pool("count"), b"requests") == [b"2"]


async def test_only_a_tenant_whose_keys_name_a_pool_can_see_or_call_it(site, tmp_path):
    (keys := tmp_path / "keys.toml").write_text('[tenants.named]\nmodels = ["count"]\n')
    named, other = add_key(keys, "named"), add_key(keys, "other")
    await site.worker(Counting(), model="count")
    keyed, keyless = await site.gateway(keys=keys), await site.gateway()
    for url, key in ((keyed.url, other), (keyless.url, None)):
        assert "is a pool" in (await site.refusal(url, key, model="count")).error["message"]
        assert (await site.rest(url, "/v1/models", key))[1]["data"] == []
    wire = await site.ga(keyed.url, named, model="count")
    await wire.say("Hello")
    assert "not_callable" in str(await wire.until("response.done"))


async def test_pools_need_the_newest_layout(site):
    await site.use_layout(1)
    await site.worker(user := User())
    await (await site.open((await site.gateway()).url)).settle()
    assert (await failure(user.session.pool("count"))).code == "old_layout"


async def test_a_model_that_becomes_a_pool_is_refused_by_a_gateway_that_knew_it(site):
    earlier, url = await site.worker(Echo(), model="count"), (await site.gateway()).url
    await site.rest(url, "/v1/models")
    await drain(site, earlier, None)
    await site.worker(Counting(), model="count")
    assert (await site.refusal(url, model="count")).error["code"] == "model_not_allowed"


async def test_a_slow_pool_does_not_make_the_worker_that_waits_for_it_hung(site, store, call):
    class Slow(PoolAdapter):
        async def handle(self, context):
            await outlast(store, 0.8)
            yield b"Late"

    class Waiting(Adapter):
        async def respond(self, context):
            (late,) = await outputs(context.session.pool("slow"), b"")
            yield Text(late.decode())

    await site.worker(Slow(), model="slow")
    await site.worker(Waiting(), model="waiting", step_timeout=0.3)
    wire = await site.open(call.url, "waiting")
    await wire.say("Hello")
    assert (await wire.until("response.done"))["response"]["status"] == "completed"
    assert (await store.lease(wire.session_id)).term == 1


async def test_a_pool_keeps_its_own_sticky_session_when_it_is_drained(site, call):
    class Forwarding(PoolAdapter):
        async def handle(self, context):
            for output in await outputs(context.session.pool("count", sticky=True), b"requests"):
                yield output

    await site.worker(Counting(), model="count")
    first = await site.worker(Forwarding(), model="middle")
    pool = call.session.pool("middle", sticky=True)
    assert await outputs(pool, b"") == [b"1"]
    await site.worker(Forwarding(), model="middle")
    await drain(site, first, call)
    assert await outputs(pool, b"") == [b"2"]


async def test_an_error_in_on_open_reaches_the_requester(site, call):
    class Broken(Counting):
        async def on_open(self, context):
            raise StaylineError("no_voice", "That voice is not installed")

    await site.worker(Broken(), model="count")
    assert (await failure(call.session.pool("count"))).message == "That voice is not installed"
