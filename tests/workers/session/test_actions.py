"""An adapter can act first: it greets, reports speech, records items and hangs up."""

import asyncio
import time

import pytest

from stayline import Audio, FunctionCall, Item, StaylineError
from tests.support.adapters import FORMAT, Puppet
from tests.support.moves import begin, drain, force_takeover
from tests.support.sound import quiet, sentence
from tests.support.waiting import lease_where, until
from tests.support.wire import DELTA


class Greeter(Puppet):
    def __init__(self):
        super().__init__(continues_responses=True)

    async def on_open(self, context):
        await super().on_open(context)
        context.session.create_response(text="Hello", once="greeting")


def session_of(adapter):
    return adapter.told["open"][-1].session


async def responding(adapter, count=1):
    return (await until(lambda: adapter.told["respond"][count - 1 :]))[0]


@pytest.mark.parametrize("moment", ["before", "during", "after"])
async def test_a_greeting_is_said_once_through_a_takeover(site, moment):
    worker = await site.worker(old := Greeter())
    wire = await site.ga((await site.gateway()).url)
    if moment != "before":
        old.play("Hel")
        await wire.until("response.output_text.delta")
    if moment == "after":
        old.play("lo", None)
        await wire.until("response.done")
    await force_takeover(site, worker, wire)
    await site.worker(new := Greeter())
    if moment != "after":
        context = await responding(new)
        new.play(context.text.removeprefix(context.progress.text), None)
        await wire.until("response.done")
    await wire.settle()
    await wire.settle()
    assert (wire.text, len(wire.all("response.created"))) == ("Hello", 1)


async def test_a_greeting_uses_the_format_of_the_clients_first_update(site, monkeypatch):
    monkeypatch.setattr("workers.session.command_loop._WAIT_FOR_SETTINGS", 60)
    wire = await site.ga(await site.serving(greeter := Greeter()))
    greeter.play(Audio(quiet(0.1), FORMAT), None)
    await wire.update(audio={"output": {"format": {"type": "audio/pcmu"}}})
    await wire.until("response.done")
    assert {event["format"] for event in wire.all(DELTA)} == {"g711_ulaw"}


async def test_a_request_waits_for_the_caller_and_a_plain_one_yields_to_the_callers_answer(site):
    wire = await site.ga(await site.serving(puppet := Puppet()))
    await wire.stream(sentence(silence=0)[: FORMAT.byte_count(2)])
    await wire.until("input_audio_buffer.speech_started")
    session_of(puppet).create_response()
    session_of(puppet).create_response(instructions="Ask for feedback")
    await wire.settle()
    assert "response.created" not in wire.types
    await wire.stream(quiet(1))
    puppet.play(None, None)
    assert (await responding(puppet, 2)).instructions == "Ask for feedback"
    await wire.until("response.done")
    await wire.until("response.done")
    await wire.settle()
    assert len(wire.all("response.created")) == 2


async def test_an_adapter_reports_a_turn_and_stops_its_own_answer(site):
    wire = await site.ga(await site.serving(puppet := Puppet(handles_overlap=True)))
    await wire.update(audio={"input": {"transcription": {}}})
    await wire.append(quiet(0.5))
    await wire.send("response.create")
    session = (await responding(puppet)).session
    session.speech_started()
    session.cancel_response()
    session.speech_stopped("Wait")
    heard = await wire.until("conversation.item.input_audio_transcription.completed")
    assert [type.rpartition(".")[2] for type in wire.types[-7:-1]] == [
        *("speech_started", "done", "speech_stopped", "committed", "added", "done")
    ]
    assert (heard["transcript"], session.conversation[-1].text) == ("Wait", "Wait")
    await until(lambda: puppet.told["interrupt"])


async def test_an_adapters_tool_call_is_stored_and_is_shown_only_to_backends(site):
    worker, wire = await begin(site, old := Puppet())
    backend = await site.backend((await site.gateway()).url, wire)
    call = Item(id="call", role="assistant", modality="text", call=FunctionCall("book", "{}", "id"))
    for item in (call, call, Item(id="said", role="assistant", modality="text", text="Booking")):
        session_of(old).add_item(item)
    await session_of(old).checkpoint()
    await force_takeover(site, worker, wire)
    with pytest.raises(StaylineError, match="left this worker"):
        await session_of(old).checkpoint()
    await site.worker(new := Puppet())
    await wire.settle()
    assert [(item.id, item.from_adapter) for item in session_of(new).conversation] == [
        *(("call", True), ("said", True))
    ]
    (added,) = wire.all("conversation.item.added")
    assert (added["item"]["id"], added["previous_item_id"]) == ("said", None)
    output = {"type": "function_call_output", "call_id": "id", "output": "Forged"}
    await backend.send("conversation.item.create", item=output)
    assert (await backend.error())["code"] == "invalid_tool_call_id"
    assert [event["item"]["id"] for event in backend.all("conversation.item.done")] == [
        "call",
        "said",
    ]


async def test_a_checkpoint_holds_a_fresh_snapshot_and_works_inside_a_hook(site):
    class Counter(Puppet):
        count = 0

        async def on_open(self, context):
            await context.session.checkpoint()
            await super().on_open(context)

        async def snapshot(self, context):
            return b"%d" % self.count

        async def restore(self, context):
            self.told["restore"].append(context.snapshot)

    worker, wire = await begin(site, old := Counter())
    await wire.settle()
    old.count = 7
    await session_of(old).checkpoint()
    await force_takeover(site, worker, wire)
    await site.worker(new := Counter())
    assert await until(lambda: new.told["restore"]) == [b"7"]


@pytest.mark.parametrize("move", [None, force_takeover, drain])
async def test_a_goodbye_is_heard_in_full_before_an_ordinary_close(site, move):
    worker = await site.worker(puppet := Puppet(continues_responses=True))
    wire = await site.ga((await site.gateway()).url)
    await wire.settle()
    session_of(puppet).create_response(text="Bye now")
    session_of(puppet).hang_up("booked")
    began = time.time()
    puppet.play(Audio(quiet(0.5), FORMAT, "Bye"))
    await wire.until(DELTA)
    if move:
        await site.worker(puppet := Puppet(continues_responses=True))
        await move(site, worker, wire)
    await wire.stream(sentence())
    puppet.play(Audio(quiet(0.5), FORMAT, " now"), None)
    assert (await wire.until("response.done"))["response"]["status"] == "completed"
    message = await wire.socket.receive()
    assert (message.data, message.extra, len(wire.audio)) == (1000, "booked", FORMAT.byte_count(1))
    assert "input_audio_buffer.speech_started" not in wire.types
    lease = await lease_where(site.store, wire.session_id, reason="booked")
    assert lease.ended_at / 1000 - began >= 1
    totals = site.store.shard(lease.id).totals
    assert await site.store.command("HGET", totals, "hangup:test") == b"1"


async def test_a_proactive_adapter_can_hang_up_and_a_duplex_caller_gets_the_reason(site):
    class Listening(Puppet):
        async def respond(self, context):
            async for _ in context.input:
                context.session.hang_up()
            yield Audio(quiet(0.1), FORMAT)

    _, wire = await begin(site, Listening(proactive=True))
    for _ in range(3):
        await wire.append(quiet(0.02))
    assert (await wire.until("session.closed"))["reason"] == "agent_hangup"
    assert len(wire.all("response.created")) == len(wire.all(DELTA)) == 1


async def test_a_goodbye_that_never_ends_does_not_keep_the_call_open(site, monkeypatch):
    monkeypatch.setattr("workers.dialogue.adapter_actions._MAX_GOODBYE_SECONDS", 0.1)
    _, wire = await begin(site, puppet := Puppet())
    await wire.say("Go")
    (await responding(puppet)).session.hang_up()
    assert (await wire.until("response.done"))["response"]["status"] == "incomplete"
    await wire.until("session.closed")


async def test_a_bad_action_raises_in_the_adapter_and_changes_nothing(site):
    _, wire = await begin(site, puppet := Puppet())
    session = session_of(puppet)
    bad_actions = [
        lambda: session.hang_up("no spaces"),
        lambda: session.create_response(text=3),
        lambda: session.create_response(text="\ud800"),
        lambda: session.add_item(Item(id="a", role="tool", modality="text")),
        lambda: session.add_item(Item(id="a", role="user", modality="text", text="x" * 2**19)),
        session.speech_started,
    ]
    for action in bad_actions:
        with pytest.raises((TypeError, ValueError, StaylineError)):
            action()
    with pytest.raises(RuntimeError):
        await asyncio.to_thread(session.hang_up)
    await wire.settle()
    assert wire.types == ["session.created", "session.updated", "turn.event"]


async def test_an_adapter_that_detects_turns_gets_only_the_current_turn_again(site):
    def seconds_heard(adapter):
        inputs = adapter.told["input"]
        return round(sum(each.seconds for each in inputs if isinstance(each, Audio)), 1)

    old, new = (Puppet(handles_overlap=True, detects_turns=True) for _ in range(2))
    worker, wire = await site.worker(old), await site.ga((await site.gateway()).url)
    # This is more than the input buffer holds.
    await wire.stream(quiet(310), FORMAT.byte_count(1))
    await until(lambda: seconds_heard(old) == 310)
    session_of(old).speech_started()
    await wire.stream(quiet(5), FORMAT.byte_count(1))
    await wire.settle()
    await force_takeover(site, worker, wire)
    await site.worker(new)
    await wire.settle()
    assert (seconds_heard(new), wire.all("error")) == (8, [])


async def test_reported_words_reach_a_committed_item_or_a_turn_without_audio(site):
    puppet = Puppet(handles_overlap=True, detects_turns=True)
    wire = await site.ga(await site.serving(puppet))
    await wire.append(quiet(0.5))
    await wire.send("input_audio_buffer.commit")
    await wire.until("input_audio_buffer.committed")
    (session := session_of(puppet)).speech_stopped("One")
    session.speech_started()
    session.speech_stopped("Two")
    assert [item.text for item in session.conversation] == ["One", "Two"]
