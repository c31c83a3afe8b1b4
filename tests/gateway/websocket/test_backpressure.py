"""A full queue applies backpressure, and one slow session does not delay another (P6)."""

import asyncio

from gateway.session.backpressure import MAX_BACKLOG
from stayline import AudioFormat, connect, events
from tests.support.adapters import Firehose, Puppet
from tests.support.sound import noise
from tests.support.waiting import lease_where, outlast, until
from workers.adapters.echo import Echo
from workers.session.responder import MAX_UNACKNOWLEDGED

MIB = 2**20


class Blocked(Puppet):
    def __init__(self):
        super().__init__()
        self.unblocked = asyncio.Event()

    async def on_input(self, context):
        await self.unblocked.wait()
        await super().on_input(context)


async def stored(site, wire, field, least):
    async def reached():
        return getattr(await site.store.lease(wire.session_id), field) >= least

    await until(reached)


async def test_a_client_that_stops_reading_pauses_only_its_own_response(site):
    url = await site.serving(firehose := Firehose(), ping_interval=60)
    await site.worker(Echo(), model="echo")
    not_reading, neighbour = await site.open(url), await site.open(url, "echo")
    await not_reading.say("go")
    await stored(site, not_reading, "events_bytes", MAX_UNACKNOWLEDGED)
    for seed in range(50):
        await neighbour.append(noise(960, seed))
        await neighbour.until("response.output_audio.delta")
    assert neighbour.audio == b"".join(noise(960, seed) for seed in range(50))
    assert firehose.yielded * 4 / 3 < MAX_UNACKNOWLEDGED + MIB
    await not_reading.send("barge_in")
    await until(lambda: not firehose.running)
    assert (await not_reading.until("response.done"))["response"]["status"] == "cancelled"
    assert len(not_reading.audio) == firehose.yielded


async def test_an_ack_lets_a_paused_response_continue(site):
    wire = await site.open(await site.serving(Firehose()))
    await wire.say("go")
    while sum(map(len, wire.frames)) < MAX_UNACKNOWLEDGED:
        await wire.next()
    await wire.send("session.event_ack", server_event_seq=wire.cursor)
    await stored(site, wire, "events_bytes", 2 * MAX_UNACKNOWLEDGED)


async def flood(wire, count):
    for seed in range(count):
        await wire.append(noise(MIB, seed))
        await wire.send("input_audio_buffer.clear")


async def test_input_waits_for_a_slow_model_and_none_is_dropped(site):
    wire = await site.open(await site.serving(blocked := Blocked()))
    flooding = asyncio.create_task(flood(wire, 30))
    await stored(site, wire, "commands_bytes", MAX_BACKLOG)
    blocked.unblocked.set()
    await flooding
    await wire.settle()
    heard = b"".join(audio.data for audio in blocked.told["input"])
    assert heard == b"".join(noise(MIB, n) for n in range(30))


async def test_a_duplicate_does_not_release_withheld_acks(site):
    wire = await site.open(await site.serving(Blocked()))
    for number in range(1, 10):
        await wire.append(noise(MIB, number), client_event_seq=number)
    await lease_where(site.store, wire.session_id, client_seq=9)
    await outlast(site.store, 0.5)
    await wire.send("session.heartbeat")
    await wire.until("session.heartbeat_ack")
    await wire.append(b"aa", client_event_seq=1)
    await outlast(site.store, 0.5)
    await wire.send("session.heartbeat")
    await wire.until("session.heartbeat_ack")
    assert 0 < max(ack["client_event_seq"] for ack in wire.all("session.input_ack")) < 9


async def test_a_model_that_never_catches_up_ends_the_session(site):
    wire = await site.open(await site.serving(Blocked(), backpressure_timeout=1))
    flooding = asyncio.create_task(flood(wire, 30))
    lease = await lease_where(site.store, wire.session_id, reason="input_backpressure")
    assert lease.commands_bytes < MAX_BACKLOG + 2 * MIB
    flooding.cancel()
    await asyncio.gather(flooding, return_exceptions=True)


async def test_cancel_and_close_work_while_the_adapter_is_blocked(site):
    wire = await site.open(await site.serving(blocked := Blocked(), close=0.3))
    await wire.send("response.create")
    await until(lambda: blocked.running)
    await wire.append(b"aa")
    await wire.send("response.cancel")
    assert (await wire.until("response.done"))["response"]["status"] == "cancelled"
    await wire.send("session.close")
    await wire.until("session.closed")
    await until(lambda: blocked.told["close"])


async def test_filling_both_directions_does_not_deadlock(site):
    url, narrow = await site.serving(Echo()), AudioFormat("pcm16", 8000)
    async with connect(url, model="test", input_format=narrow) as call:

        async def speak():
            for _ in range(400):
                await call.append_audio(bytes(64_000))
            await call.commit()

        speaking, received = asyncio.create_task(speak()), 0
        while not isinstance(event := await anext(call), events.ResponseDone):
            received += len(event.delta) if isinstance(event, events.AudioDelta) else 0
        await speaking
    assert received == 3 * 400 * 64_000
