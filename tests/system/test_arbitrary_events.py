"""Random events and chunks never break P5, or change a neighbouring call's audio (P6)."""

import asyncio
import base64
import json
import random

import aiohttp
import pytest

from broker.schema import messages
from tests.support import chatty
from tests.support.sound import noise, quiet, sentence
from tests.support.wire import DELTA, Wires

SOUNDS = [
    base64.b64encode(data).decode() for data in (sentence()[24_000:36_000], quiet(0.6), b"aa")
]
JUNK = [
    None,
    True,
    -1,
    0,
    2**63,
    10**40,
    1e308,
    0.5,
    "",
    "root",
    "x" * 200,
    "\0\u202e",
    [],
    {},
    [[]],
    "\ud83d",
    "AAAA" * 300_000,
]


def valid_event(rng, wire):
    def known(field):
        return rng.choice([e[field] for e in wire.seen[-40:] if e.get(field)] + ["a", "b"])

    detection = {
        "type": rng.choice(["server_vad", "semantic_vad"]),
        "silence_duration_ms": rng.choice([0, 200]),
        "prefix_padding_ms": rng.choice([0, 300]),
        "interrupt_response": rng.random() < 0.7,
    }
    detection = rng.choice([detection, detection, None])
    format = {"type": rng.choice(["audio/pcm", "audio/pcm", "audio/pcmu"])}
    response_fields = {
        "instructions": "Be brief",
        "tools": [{"type": "function", "name": "f", "parameters": {}}][: rng.randrange(2)],
        "tool_choice": rng.choice(["auto", {"type": "function", "name": "f"}]),
        "max_output_tokens": rng.choice([1, "inf"]),
        "metadata": {"k": "v"},
        rng.choice(["modalities", "output_modalities"]): [rng.choice(["audio", "text"])],
    }
    input = {"turn_detection": detection, "format": format, "transcription": {"model": "w"}}
    session = response_fields | {"turn_detection": detection, "audio": {"input": input}}
    part = rng.choice(
        [{"type": "input_text", "text": "hi"}, {"type": "input_audio", "audio": SOUNDS[2]}]
    )
    item = {
        "id": rng.choice([None, None, known("item_id")]),
        "type": rng.choice(["message", "message", "function_call", "function_call_output"]),
        "role": rng.choice(["user", "assistant", "system"]),
        "content": [part],
        **dict.fromkeys(("name", "arguments", "call_id", "output"), "x"),
    }
    after = rng.choice([None, "root", known("item_id")])
    type, fields = rng.choice(
        [
            *[("input_audio_buffer.append", {"audio": sound}) for sound in SOUNDS * 2],
            ("session.update", {"session": session}),
            ("input_audio_buffer.commit", {"response_create": rng.random() < 0.7}),
            ("input_audio_buffer.clear", {}),
            ("conversation.item.create", {"item": item, "previous_item_id": after}),
            ("conversation.item.retrieve", {"item_id": known("item_id")}),
            ("conversation.item.delete", {"item_id": known("item_id")}),
            ("conversation.item.truncate", {"item_id": known("item_id"), "audio_end_ms": 10}),
            ("response.create", {"response": response_fields}),
            ("response.create", {}),
            ("response.cancel", {"response_id": rng.choice([None, known("response_id")])}),
            ("output_audio_buffer.clear", {}),
            ("barge_in", {}),
            ("playback.ack", {"played_ms": 15, "item_id": known("item_id")}),
            ("session.heartbeat", {}),
            ("session.event_ack", {"server_event_seq": wire.cursor}),
        ]
    )
    return {"type": type, "event_id": "e", **fields}


def corrupted(rng, value):
    """Return a copy in which one value, at any depth, is replaced with junk or removed."""
    if not value or not isinstance(value, dict | list) or rng.random() < 0.15:
        return rng.choice(JUNK)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value = value.copy()
    value[key] = corrupted(rng, value[key])
    if rng.random() < 0.1:
        del value[key]
    return value


async def fuzz_session(site, store, url, model, dialect, seed):
    rng = random.Random(seed)
    wire = await (site.ga(url, model=model) if dialect == "ga" else site.open(url, model))
    reading = asyncio.create_task(wire.closed())
    for _ in range(150):
        event, roll = valid_event(rng, wire), rng.random()
        text = json.dumps(corrupted(rng, event) if roll < 0.3 else event)
        await wire.socket.send_str(text[: rng.randrange(len(text))] if roll < 0.03 else text)
        await asyncio.sleep(rng.choice([0, 0, 0.005]))
        if roll > 0.98 and (lease := await store.lease(wire.session_id)).worker:
            await store.attempt(messages.LetGo(session=lease.id, fence=lease.fence("term")))
    await wire.send("session.close")
    await reading
    check(wire, seed)


def check(wire, seed):
    assert wire.numbers == list(range(1, wire.cursor + 1)), seed
    assert wire.all("session.closed") == [wire.seen[-1]], seed
    assert wire.seen[-1]["reason"] == "client_close", seed
    running, created = None, 0
    for event in wire.seen:
        if event["type"] == "response.created":
            assert running is None, seed
            running, created = event["response_id"], created + 1
        elif event["type"].startswith("response.") and event["type"] != "response.listen":
            assert event["response_id"] == running, (seed, event)
            running = None if event["type"] == "response.done" else running
    assert (running, created > 0) == (None, True), seed


async def exact_call(wires, url, model, others_done):
    """Stream noise during the other calls, and check that all of it is echoed exactly."""
    wire, sent = await wires.open(url, model, instructions="exact"), b""
    while not others_done.done():
        sent += (frame := noise(960, len(sent)))
        await wire.append(frame)
        await wire.until(DELTA)
        await asyncio.wait([others_done], timeout=0.02)
    await wire.commit()
    assert (await wire.until("response.done"))["response"]["status"] == "completed"
    assert wire.audio == sent
    return wire


@pytest.mark.parametrize("adapter", ["Chatty", "Eager", "Erratic"])
async def test_arbitrary_events_and_chunks_leave_a_neighbouring_call_exact(stack, store, adapter):
    async def fuzz_all():
        for first in range(0, 24, 8):
            await asyncio.gather(
                *(
                    fuzz_session(Wires(http), store, gateway.url, model, dialect, seed)
                    for dialect in ("ga", "duplex")
                    for seed in range(first, first + 8)
                )
            )

    # Erratic also serves the neighbour. With other adapters, only the gateway is shared.
    model, is_erratic = adapter.lower(), adapter == "Erratic"
    nodes = gateway, *_ = await asyncio.gather(
        stack.gateway(),
        stack.worker(f"{chatty.__file__}:{adapter}", "--slots=32", "--vad=light"),
        *([] if is_erratic else [stack.worker("echo")]),
    )
    async with aiohttp.ClientSession() as http:
        fuzzing = asyncio.create_task(fuzz_all())
        wire = await exact_call(Wires(http), gateway.url, model if is_erratic else "echo", fuzzing)
        await fuzzing
        lease = await store.lease(wire.session_id)
        assert (lease.generation, lease.term) == (1, 1)
        await store.end(wire.session_id, "test_over")
    for node in nodes:
        assert node.process.running
        problems = {
            line["event"] for line in map(json.loads, node.process.lines) if line["level"] != "info"
        }
        # Tests download no end-of-turn model.
        problems.discard("semantic_vad has no model, so a fixed silence ends turns")
        assert problems <= {"settings ignored", *(["adapter failed"] if is_erratic else [])}
