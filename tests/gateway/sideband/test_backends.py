"""A backend joins a live call on any gateway, sees its events, and steers it."""

import asyncio
from types import SimpleNamespace

import pytest
from openai import AsyncOpenAI, NotFoundError

from gateway.auth.keys import add_key
from stayline import Audio, FunctionCall
from tests.support.adapters import FORMAT, Listener, Puppet
from tests.support.moves import force_takeover
from tests.support.sound import noise, sentence
from tests.support.waiting import until
from tests.support.wire import DELTA

CALLED = "response.function_call_arguments.done"
UNKNOWN_ID = f"sess_0_{'0' * 24}"


@pytest.fixture
async def call(site):
    """A GA call on one gateway. `url` is another gateway, for backends."""
    worker = await site.worker(model := Puppet(out_of_band=True))
    caller = await site.ga((await site.gateway()).url)
    await caller.settle()
    return SimpleNamespace(
        model=model, worker=worker, caller=caller, url=(await site.gateway()).url
    )


def sdk(url, key="unused"):
    return AsyncOpenAI(base_url=f"{url.replace('ws', 'http')}/v1", api_key=key, max_retries=0)


async def answer(backend, call_id, **fields):
    item = {"type": "function_call_output", "call_id": call_id, "output": "12:00"}
    await backend.send("conversation.item.create", item=item, **fields)


async def test_the_openai_sdk_updates_the_session_answers_a_tool_and_hangs_up(call):
    caller, model = call.caller, call.model
    async with sdk(call.url) as client:
        async with client.realtime.connect(call_id=caller.session_id) as backend:

            async def receive(type):
                return await anext(event async for event in backend if event.type == type)

            assert (await receive("session.created")).session.id == caller.session_id
            await backend.session.update(session={"type": "realtime", "instructions": "Be kind"})
            assert (await caller.until("session.updated"))["session"]["instructions"] == "Be kind"
            await caller.say("Time?")
            model.play(FunctionCall("clock"), None)
            output = {"call_id": (await receive(CALLED)).call_id, "output": "12:00"}
            await receive("response.done")
            await backend.conversation.item.create(item={"type": "function_call_output", **output})
            await backend.response.create()
            await receive("response.created")
            await backend.response.cancel()
            assert (await receive("response.done")).response.status == "cancelled"
            assert [item.text for item in model.told["respond"][1].history] == [
                "Time?",
                "",
                "12:00",
            ]
            await client.realtime.calls.hangup(caller.session_id)
            assert [event async for event in backend] == []
        await client.realtime.calls.hangup(caller.session_id)
        with pytest.raises(NotFoundError):
            await client.realtime.calls.hangup(UNKNOWN_ID)
    while (message := await caller.socket.receive()).type.name == "TEXT":
        assert message.json()["type"] != "error"
    assert (message.data, message.extra) == (1000, "backend_hangup")


async def test_audio_goes_only_to_a_backend_that_asks(site, call):
    quiet = await site.backend(call.url, call.caller)
    listening = await site.backend(call.url, call.caller, audio="1")
    await call.caller.say("Go")
    call.model.play(Audio(sound := noise(4800), FORMAT, "Hello"), None)
    for wire in (call.caller, quiet, listening):
        await wire.until("response.done")
    assert (call.caller.audio, listening.audio, quiet.audio) == (sound, sound, b"")
    assert "response.output_audio_transcript.delta" in quiet.types


async def test_a_backend_speaks_ga_and_gets_transcripts_whatever_the_caller_does(site):
    url = await site.serving(listener := Listener())
    duplex = await site.open(url, input_audio_format="pcm_f32le")
    ga = await site.ga(url)
    for caller in (duplex, ga):
        backend = await site.backend(url, caller)
        listener.hear("Hello", None)
        await caller.append(bytes(960))
        await caller.send("input_audio_buffer.commit")
        done = await backend.until("conversation.item.input_audio_transcription.completed")
        assert done["transcript"] == "Hello"
    await ga.settle()
    assert not any("transcription" in type for type in ga.types)


async def test_errors_and_replies_go_only_to_the_sender(site, call):
    first, second = [await site.backend(call.url, call.caller) for _ in range(2)]
    await call.caller.say("Hi", respond=False)
    item_id = (await first.until("conversation.item.done"))["item"]["id"]
    await first.send("conversation.item.retrieve", item_id=item_id)
    await first.until("conversation.item.retrieved")
    await first.socket.send_str("{")
    assert (await first.error())["code"] == "invalid_json"
    await first.socket.send_bytes(b"\xff")
    assert (await first.error())["code"] == "invalid_json"
    await first.send("session.update", session={"instructions": "x" * 2**20})
    assert (await first.error())["code"] == "event_too_large"
    await first.append(bytes(960), event_id="mine")
    assert {"code": "forbidden", "event_id": "mine"}.items() <= (await first.error()).items()
    formats = {"output": {"format": {"type": "audio/pcmu"}}}
    assert (await first.update(instructions="New", audio=formats))["instructions"] == "New"
    assert (await first.error())["code"] == "setting_locked"
    for other in (second, call.caller):
        session = (await other.until("session.updated"))["session"]
        assert session["audio"]["output"]["format"]["type"] == "audio/pcm"
        assert "conversation.item.retrieved" not in other.types
    await call.caller.send("response.cancel")
    await call.caller.error()
    await second.settle()


async def test_a_late_backend_learns_of_open_calls_and_each_call_takes_one_output(site, call):
    await call.caller.say("Go")
    call.model.play(FunctionCall("a", call_id="answered"), FunctionCall("b", call_id="old"), None)
    await call.caller.until("response.done")
    await answer(call.caller, "answered")
    await call.caller.send("response.create")
    call.model.play(FunctionCall("c", call_id="new"))
    await call.caller.until(CALLED)
    backend = await site.backend(call.url, call.caller)
    await backend.settle()
    assert [event["call_id"] for event in backend.all(CALLED)] == ["old", "new"]
    call.model.play(None)
    await backend.until("response.done")
    outputs = [event["response"]["output"] for event in backend.all("response.done")]
    assert [[item["call_id"] for item in output] for output in outputs] == [["old"], ["new"]]
    for _ in range(2):
        await answer(backend, "old")
    assert (await backend.error())["code"] == "invalid_tool_call_id"
    assert backend.all("conversation.item.done")[-1]["item"]["output"] == "12:00"


async def test_a_backends_command_follows_what_the_caller_had_sent(site):
    class Slow(Puppet):
        async def on_input(self, context):
            await goes_on.wait()

    goes_on = asyncio.Event()
    url = await site.serving(model := Slow())
    backend = await site.backend(url, caller := await site.open(url))
    for number, text in enumerate("abc", 1):
        item = {"type": "message", "role": "user", "content": [{"type": "text", "text": text}]}
        await caller.send("conversation.item.create", item=item, client_event_seq=number)
    while (await caller.until("session.input_ack"))["client_event_seq"] < 3:
        pass
    await backend.send("response.create")
    key = site.store.shard(caller.session_id).backend_commands(caller.session_id)
    await until(lambda: site.store.command("XLEN", key))
    goes_on.set()
    (context,) = await until(lambda: model.told["respond"])
    assert [item.text for item in context.history] == ["a", "b", "c"]


async def test_commands_that_precede_a_close_take_effect(site, call):
    backend = await site.backend(call.url, call.caller)
    for number in range(40):
        await backend.say(str(number), respond=False)
    await backend.socket.close()
    for number in range(40):
        item = (await call.caller.until("conversation.item.done"))["item"]
        assert item["content"][0]["text"] == str(number)
    shard, id = site.store.shard(call.caller.session_id), call.caller.session_id

    async def is_forgotten():
        return not await site.store.command("HEXISTS", shard.checkpoint(id), "backends")

    await until(is_forgotten)


async def test_a_backend_works_while_the_caller_is_away_and_across_a_takeover(site, call):
    backend = await site.backend(call.url, call.caller)
    call.caller.drop()
    await backend.update(instructions="One")
    await force_takeover(site, call.worker, call.caller)
    await backend.say("Typed")
    await site.worker(model := Puppet())
    model.play("Answer", None)
    await backend.until("response.done")
    assert (backend.text, model.told["respond"][0].instructions) == ("Answer", "One")
    assert backend.numbers == sorted(set(backend.numbers))


async def test_a_backend_is_not_bound_by_the_callers_secret(site):
    url = await site.serving(Puppet())
    body = {"session": {"instructions": "Locked"}}
    _, secret = await site.rest(url, "/v1/realtime/client_secrets", json=body)
    caller = await site.ga(url, secret["value"])
    assert (await (await site.backend(url, caller)).update(instructions="New"))[
        "instructions"
    ] == "New"
    refusal = await site.refusal(url, secret["value"], call_id=caller.session_id)
    assert (refusal.status, refusal.error["code"]) == (403, "forbidden")
    path = f"/v1/realtime/calls/{caller.session_id}/hangup"
    assert (await site.rest(url, path, secret["value"], data=b""))[0] == 403


async def test_an_unknown_call_and_another_tenants_are_refused_alike(site, tmp_path):
    ours, theirs = (add_key(file := tmp_path / "keys.toml", name) for name in ("ours", "theirs"))
    url = await site.serving(Puppet(), keys=file)
    caller, ended = await site.ga(url, ours), await site.ga(url, ours)
    await site.store.end(ended.session_id, "test_over")
    tries = [(theirs, caller.session_id), (ours, UNKNOWN_ID), (ours, "é:{1}"), (ours, "")]
    joins = [
        await site.refusal(url, key, call_id=id) for key, id in (*tries, (ours, ended.session_id))
    ]
    hang_ups = [
        await site.rest(url, f"/v1/realtime/calls/{id}/hangup", key, data=b"")
        for key, id in tries[:3]
    ]
    replies = [*((join.status, {"error": join.error}) for join in joins), *hang_ups]
    assert replies == [replies[0]] * 8
    assert (replies[0][0], joins[0].error["code"]) == (404, "call_not_found")
    await caller.settle()


async def test_a_session_has_at_most_eight_backends(site, call):
    backends = [await site.backend(call.url, call.caller) for _ in range(8)]
    assert (await site.refusal(call.url, call_id=call.caller.session_id)).status == 429
    await backends[0].socket.close()
    await (await site.backend(call.url, call.caller)).settle()


async def test_the_sideband_needs_the_newest_layout(site):
    await site.use_layout(1)
    caller = await site.ga(url := await site.serving(Puppet()))
    refusal = await site.refusal(url, call_id=caller.session_id)
    assert (refusal.status, "layout upgrade" in refusal.error["message"]) == (409, True)


async def test_a_backend_can_turn_detection_off_while_the_caller_speaks(site, call):
    backend = await site.backend(call.url, call.caller)
    speaking = asyncio.create_task(call.caller.stream(sentence() * 3))
    await backend.until("input_audio_buffer.speech_started")
    await backend.update(audio={"input": {"turn_detection": None}})
    await speaking
    await call.caller.say("Still there?", respond=False)
    while (await call.caller.until("conversation.item.done"))["item"]["content"][0].get(
        "text"
    ) is None:
        pass
    assert DELTA not in call.caller.types
