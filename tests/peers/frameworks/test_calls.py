"""A Pipecat bot's or a LiveKit agent's turns are ordinary events, for callers and backends."""

import asyncio
import base64
import json

import pytest

from tests.peers.frameworks.scene import GOODBYE, GREETING, OPTIONS, SPEECH, STORY, speech
from tests.support.command import run, until_admin
from tests.support.openai_server import STALL, refusal
from tests.support.waiting import lease_where, until
from tests.support.webhooks import SECRET, webhook_receiver

pytestmark = [pytest.mark.download, pytest.mark.timeout(600)]


async def check_a_spoken_call(scene, gateway, receiver):
    async with scene.call(gateway) as caller:
        await caller.hears(GREETING)
        caller.speak("Story")
        await until(lambda: "fox" in caller.answers[-1])
        caller.speak("Use book")
        await caller.hears("Done: Booking 1.")
        statuses = [
            event["response"].get("status_details") for event in caller.all("response.done")
        ]
        assert [why and why["reason"] for why in statuses] == [None, "turn_detected", None]
        cut = caller.answers[1]
        assert STORY.startswith(cut)
        assert not [text for _, text in scene.prompt() if "spring" in text]
        await caller.type("Use end_call")
        await until(lambda: caller.is_closed)
    assert caller.answers == [GREETING, cut, "Done: Booking 1.", GOODBYE]
    edges = [e["type"].rpartition("_")[2] for e in caller.events if "speech_" in e["type"]]
    assert (edges, caller.transcripts) == (["started", "stopped"] * 2, ["Story", "Use book"])
    assert "function_call" not in json.dumps(caller.events)
    ended = await receiver.data_of("session.ended")
    assert [item.get("name") or item["text"].strip('" ') for item in ended["transcript"]][:7] == [
        *(GREETING, "Story", cut, "Use book", "book", "Booking 1", "Done: Booking 1."),
    ]
    assert (ended["reason"], ended["usage"]["output_tokens"] >= 9) == ("agent_hangup", True)


async def check_a_typed_call_with_a_backend(scene, gateway):
    spoken = len(scene.server.asked["speech"])
    async with scene.call(gateway, has_microphone=False, output_modalities=["text"]) as caller:
        await caller.hears(GREETING)
        await caller.type("One")
        await caller.hears("You said One.")
        async with caller.client.realtime.connect(call_id=caller.id) as backend:
            content = [{"type": "input_text", "text": "Closing soon"}]
            item = {"type": "message", "role": "system", "content": content}
            await backend.conversation.item.create(item=item)
            await backend.response.create()
            await caller.hears("You said Closing soon.")
        scene.server.script["completions"].append(refusal("A secret of the provider"))
        await caller.type("Two")
        failed = (await caller.until("response.done", 4))["response"]
        assert (failed["status"], "secret" in json.dumps(failed)) == ("failed", False)
        await caller.type("Three")
        await caller.hears("You said Three.")
        assert len(caller.all("response.done")) == 5
        assert (len(scene.server.asked["speech"]), caller.audio_seconds) == (spoken, 0)
        await caller.client.realtime.calls.hangup(caller.id)
        await until(lambda: caller.id in scene.notes("ended"))


async def check_push_to_talk_and_a_cancelled_answer(scene, gateway):
    async with scene.call(gateway, has_microphone=False) as caller:
        await caller.hears(GREETING)
        scene.transcript, buffer = "Story", caller.connection.input_audio_buffer
        await buffer.append(audio=base64.b64encode(SPEECH).decode())
        await buffer.commit()
        await caller.connection.response.create()
        await until(lambda: "fox" in caller.answers[-1])
        await caller.connection.response.cancel()
        await caller.until("response.done", 2)
        await caller.type("Next")
        await caller.hears("You said Next.")
        assert (len(caller.all("response.done")), caller.transcripts) == (3, ["Story"])
        assert len(caller.all("input_audio_buffer.committed")) == 1
        assert not [text for _, text in scene.prompt() if "spring" in text]


async def check_an_early_message_and_answers_without_speech(scene, gateway, worker):
    async with scene.call(gateway, has_microphone=False, instructions="Be rude") as caller:
        await caller.type("Early")
        await caller.hears("You said Early.")
        await worker.process.line_with('"fields": ["instructions"]')
        count, rules = len(caller.all("response.done")), scene.server.rules
        rules["speech"], spoken = (lambda body: STALL), len(scene.server.asked["speech"])
        await caller.type("Slow")
        await until(lambda: scene.server.asked["speech"][spoken:])
        await caller.connection.response.cancel()
        await caller.until("response.done", count + 1)
        rules["speech"] = speech
        await caller.type("Next")
        await caller.hears("You said Next.")
        rules["speech"] = lambda body: refusal("No voice")
        await caller.type("Broken")
        assert (await caller.until("response.done", count + 3))["response"]["status"] == "failed"
        rules["speech"] = speech
        assert caller.answers[-2:] == ["You said Early.", "You said Next."]


async def check_a_failing_bot_ends_only_its_own_call(scene, gateway, worker):
    async with scene.call(gateway) as neighbour:
        await neighbour.hears(GREETING)
        async with scene.call(gateway, metadata={"failure": "No database"}) as caller:
            await lease_where(scene.store, caller.id, reason="engine_error")
        async with scene.call(gateway) as caller:
            await caller.type("Use quit")
            await lease_where(scene.store, caller.id, reason="engine_error")
        assert sum("No database" in line for line in worker.process.lines) == 2
        totals = scene.store.shard(caller.id).totals
        assert await scene.store.command("HGET", totals, "engine_error:bot") == b"2"
        await neighbour.type("Still there")
        await neighbour.hears("You said Still there.")


async def test_calls_of_every_kind_on_one_worker(scene, stack):
    async with webhook_receiver() as receiver:
        stack.environment["STAYLINE_WEBHOOK_SECRET"] = SECRET
        gateway, worker = await asyncio.gather(
            stack.gateway(f"--webhook-url={receiver.url}"), scene.worker()
        )
        await check_a_spoken_call(scene, gateway, receiver)
        await check_a_typed_call_with_a_backend(scene, gateway)
        await check_push_to_talk_and_a_cancelled_answer(scene, gateway)
        await check_an_early_message_and_answers_without_speech(scene, gateway, worker)
        await check_a_failing_bot_ends_only_its_own_call(scene, gateway, worker)
    await until_admin(worker, "/readyz", (200, "ok"))
    assert not [line for line in worker.process.lines if "Still there" in line]


@pytest.mark.parametrize("calls", [10, pytest.param(200, marks=pytest.mark.manual)])
async def test_calls_leave_nothing_behind(scene, stack, calls):
    async def short_call(text):
        async with scene.call(gateway) as caller:
            await until(lambda: caller.answers)
            await caller.connection.response.cancel()
            await caller.until("response.done")
            await caller.type(text)
            await until(lambda: text in json.dumps(scene.prompt()) and caller.answers[1:])
            await caller.client.realtime.calls.hangup(caller.id)
        left = f'"session": "{caller.id}", "term": 1, "reason"'
        await until(lambda: caller.id in scene.notes("ended") and left in str(worker.process.lines))

    async def resources():
        await short_call("Use count_resources")
        message = scene.messages()[-1]["content"]
        counts = json.loads(message)
        return json.loads(counts) if isinstance(counts, str) else counts

    gateway, worker = await asyncio.gather(stack.gateway(), scene.worker())
    for _ in range(3):
        before = await resources()
    for _ in range(calls):
        await short_call("Hello")
    after = await resources()
    print(before, after)
    # One bot has dozens of tasks and thousands of objects. The margins are for the counting call.
    growth = {name: after[name] - before[name] for name in before}
    margins = {"tasks": 5, "threads": 2, "files": 5, "objects": 3000}
    assert {name: growth[name] for name in margins if growth[name] > margins[name]} == {}


@pytest.mark.parametrize(
    ("source", "named"),
    [("import missing_package", "missing_package"), ("def main(): ...", "needs")],
)
async def test_a_bad_file_is_named_before_the_worker_is_ready(
    framework, python_with, tmp_path, source, named
):
    (file := tmp_path / "mine.py").write_text(source)
    flags = (
        f"--adapter={framework}",
        f"-o{OPTIONS[framework]}={file}",
        "--redis=redis://127.0.0.1:1",
        "--admin-port=0",
    )
    result = await run(python_with(framework), "-m", "stayline_cli", "worker", *flags)
    assert str(file) in result.failure()
    assert named in result.failure()
