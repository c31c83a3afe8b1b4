"""A worker moves between serving, draining, asleep and hung, and reports its state."""

import asyncio

from broker.fleet import members
from stayline import Text
from tests.support.adapters import Puppet
from tests.support.waiting import lease_where, outlast, until
from workers import handover
from workers.adapters.echo import Echo
from workers.adapters.parrot import Parrot


async def order(site, worker, action):
    given = await members.give_order(site.store, action, [worker.broker.process], 30)

    async def answer():
        return (await members.acks(site.store, given)).get(worker.broker.process)

    return await until(answer)


class Sleeper(Puppet):
    async def sleep(self, context):
        self.told["sleep"].append(len(self.told["close"]))
        return 1234

    async def wake(self, context):
        self.told["wake"].append(context)


async def test_sleep_hands_sessions_over_before_it_frees_the_device(site):
    worker = await site.worker(sleeper := Sleeper())
    wire = await site.open(url := (await site.gateway()).url)
    other = await site.worker(Parrot(), slots=1)
    ack = await order(site, worker, "sleep")
    assert (ack.ok, ack.freed_bytes, sleeper.told["sleep"]) == (True, 1234, [1])
    await lease_where(site.store, wire.session_id, worker=other.broker.process)
    waiting = await site.ask(url)
    assert (await order(site, worker, "sleep")).detail == "was asleep"
    assert len(sleeper.told["open"]) == 1
    assert (await order(site, worker, "wake")).ok
    await waiting.until("session.updated")
    assert (await order(site, worker, "wake")).detail == "was awake"
    assert (len(sleeper.told["sleep"]), len(sleeper.told["wake"])) == (1, 1)


async def test_a_model_that_cannot_wake_stays_out_of_service(site):
    class CannotWake(Sleeper):
        async def wake(self, context):
            raise MemoryError("the device is taken")

    worker = await site.worker(CannotWake())
    await order(site, worker, "sleep")
    ack = await order(site, worker, "wake")
    assert (ack.ok, worker.service.state) == (False, "asleep")
    assert "the device is taken" in ack.detail


async def test_a_repeated_order_runs_once_and_an_expired_order_never_runs(site):
    worker, store = await site.worker(sleeper := Sleeper()), site.store
    orders = store.shards[0].orders(worker.broker.process)
    await store.command("ZADD", orders, 1, '{"id":"expired","action":"drain"}')
    await store.command("ZADD", orders, 2**50, "garbage")
    for _ in range(2):
        await store.command("ZADD", orders, 2**50, '{"id":"twice","action":"sleep"}')
        await until(lambda: sleeper.told["sleep"])
        await order(site, worker, "wake")
    assert (len(sleeper.told["sleep"]), worker.service.state) == (1, "serving")


async def test_a_drain_with_no_other_worker_keeps_serving_and_claims_nothing(site):
    worker = await site.worker(Parrot(), drain_timeout=60)
    url, short_queue_url = (await site.gateway()).url, (await site.gateway(queue=0.5)).url
    leaving, staying = await site.open(url), await site.open(url)
    assert "no worker has room" in (await order(site, worker, "drain")).detail
    await leaving.send("session.close")
    await leaving.closed()
    assert (await (await site.ask(short_queue_url)).error())["code"] == "resource_exhausted"
    await staying.settle()
    assert (await site.store.lease(staying.session_id)).term == 1
    await site.worker(Parrot())
    await worker.gone.wait()
    await staying.settle()


async def test_a_drain_does_not_end_while_a_move_still_uses_redis(site, monkeypatch):
    async def hanging_read(session_id):
        reads.append(asyncio.current_task())
        await asyncio.Event().wait()

    monkeypatch.setattr(handover, "_CLAIM_TIMEOUT", 3600)
    monkeypatch.setattr(handover, "_FINAL_TIMEOUT", 0.2)
    worker, reads = await site.worker(Parrot()), []
    wire = await site.open((await site.gateway()).url)
    await site.worker(Parrot())
    monkeypatch.setattr(worker.broker.store, "lease", hanging_read)
    worker.service.drain(60)
    await until(lambda: reads)
    worker.service.drain(0)
    await worker.service.drained.wait()
    assert reads[0].done()
    await wire.settle()


async def test_drains_never_make_a_session_a_suspect(site):
    worker = await site.worker(Parrot())
    wire = await site.open((await site.gateway()).url)
    for _ in range(4):
        worker, old = await site.worker(Parrot()), worker
        old.service.drain()
        await old.gone.wait()
    lease = await site.store.lease(wire.session_id)
    assert (lease.term, lease.crashes, lease.probation_ms) == (5, 0, None)


class Hanging(Parrot):
    def __init__(self):
        self.recovered = asyncio.Event()

    async def respond(self, context):
        if context.history[-1].text == "hang":
            await self.recovered.wait()
        yield Text("done")


async def test_a_hung_worker_releases_its_sessions_and_recovers_when_the_step_returns(site):
    worker = await site.worker(hanging := Hanging(), step_timeout=0.3)
    url = (await site.gateway()).url
    culprit, neighbour = await site.open(url), await site.open(url)
    await site.worker(Parrot())
    await culprit.say("hang")
    await culprit.until("response.done")
    await lease_where(site.store, neighbour.session_id, term=2)
    assert (culprit.text, worker.service.healthy, worker.service.state) == ("hang", False, "hung")
    hanging.recovered.set()
    await until(lambda: worker.service.state == "serving")


async def test_a_session_that_hangs_two_workers_is_ended(site):
    workers = [await site.worker(Hanging(), step_timeout=0.3) for _ in range(3)]
    wire = await site.open((await site.gateway()).url)
    await wire.say("hang")
    assert (await wire.until("session.closed"))["reason"] == "crash_loop"
    assert sorted(worker.service.state for worker in workers) == ["hung", "hung", "serving"]


async def test_waiting_for_the_caller_does_not_count_as_a_hang(site):
    worker = await site.worker(Echo(), step_timeout=0.2)
    wire = await site.open((await site.gateway()).url)
    await wire.append(b"aa")
    await outlast(site.store, 0.6)
    assert worker.service.healthy
    assert (await site.store.lease(wire.session_id)).term == 1


async def test_a_hang_is_detected_without_blame_when_callers_interrupt_early(site):
    worker = await site.worker(Hanging(), step_timeout=1)
    wire = await site.open((await site.gateway()).url)
    while worker.service.healthy:
        await wire.say("hang")
        await outlast(site.store, 0.2)
    await lease_where(site.store, wire.session_id, state="queued")
    lease = site.store.shards[0].lease(wire.session_id)
    assert not await site.store.command("HEXISTS", lease, "hung_at")


async def test_sleep_waits_for_every_close_and_reports_sessions_left_queued(site, monkeypatch):
    class SlowToClose(Sleeper):
        async def on_close(self, context):
            await asyncio.sleep(0.3)
            await super().on_close(context)

    monkeypatch.setattr("workers.handover._FINAL_TIMEOUT", 0.2)
    worker = await site.worker(sleeper := SlowToClose(), drain_timeout=0)
    await site.open((await site.gateway()).url)
    assert "left 1 without a worker" in (await order(site, worker, "sleep")).detail
    assert sleeper.told["sleep"] == [1]


async def test_a_failed_sleep_can_be_retried_and_a_hung_sleep_is_detected(site):
    class CannotSleep(Puppet):
        async def sleep(self, context):
            raise await self.script.get()

    worker = await site.worker(adapter := CannotSleep(), step_timeout=0.3)
    adapter.play(OSError("busy"))
    assert not (await order(site, worker, "sleep")).ok
    await members.give_order(site.store, "sleep", [worker.broker.process], 30)
    await until(lambda: not worker.service.healthy)


async def test_no_sessions_are_reserved_for_a_worker_that_polls_but_never_claims(site):
    stuck, _ = await site.worker(Parrot()), await site.worker(Parrot())
    url = (await site.gateway(queue=20)).url

    async def never(session_id):
        await asyncio.sleep(0.01)

    stuck.broker.queue.claim = never
    await asyncio.gather(*(site.open(url) for _ in range(6)))
