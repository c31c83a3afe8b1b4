"""The guides' examples take an order, and the test bots hold a call on real local models."""

import asyncio
import json
from pathlib import Path

import pytest
import soxr
from aiohttp import web

from bench.turns import sounds
from bench.turns.texts import TUNING
from tests.support.adapters import FORMAT
from tests.support.models import SMALLEST_CHAT
from tests.support.sound import as_pcm16
from tests.support.waiting import until
from tests.workers.adapters.voice.calls import calling
from tests.workers.adapters.voice.test_real_servers import transformers_serve

pytestmark = [pytest.mark.download, pytest.mark.timeout(600)]

EXAMPLES = Path(__file__).parents[3] / "examples"
FILES = {"pipecat": "pipecat_bot.py", "livekit": "livekit_agent.py"}


async def test_the_example_takes_an_order_and_hangs_up(scene, stack, framework):
    gateway, _ = await asyncio.gather(stack.gateway(), scene.worker(EXAMPLES / FILES[framework]))
    async with scene.call(gateway) as caller:
        await caller.hears("Hello, which pizza would you like?")
        order = calling("add_pizza", topping="ham")
        scene.server.script["completions"].append([{"id": "chat", **each} for each in order])
        await caller.type("Ham")
        await until(lambda: "ham" in caller.answers[-1])
        await caller.hears(".")
        await caller.type("Use end_call")
        await until(lambda: caller.is_closed)
        assert caller.answers[2:] == ["Thank you. Goodbye!"]


def piper(body):
    samples = sounds.spoken(TUNING.voices[0], body["input"]) * 0.1
    data = as_pcm16(soxr.resample(samples, sounds.RATE, FORMAT.sample_rate).clip(-1, 1))
    return web.Response(body=data, content_type="audio/pcm", headers={"x-request-id": "1"})


@pytest.mark.manual
async def test_a_call_on_whisper_a_chat_model_and_piper_survives_a_kill(scene, stack):
    async def ask(question):
        count = len(caller.transcripts)
        caller.unsent += piper({"input": question}).body
        await until(lambda: caller.transcripts[count:], 120)
        answers = len(caller.answers)
        await until(lambda: caller.answers[answers:] and is_quiet(), 120)
        return caller.answers[-1]

    def is_quiet():
        return caller.answers and len(caller.all("response.created")) == len(
            caller.all("response.done")
        )

    whisper = "openai/whisper-base"
    async with transformers_serve(whisper) as stt, transformers_serve(SMALLEST_CHAT) as chat:
        for server in (stt, chat):
            await server.line_with("running on")
        models = [
            {"base_url": stt.url, "model": whisper},
            {"base_url": chat.url, "model": SMALLEST_CHAT},
        ]
        stack.environment["REAL_MODELS"] = json.dumps(models)
        scene.server.rules["speech"] = piper
        gateway, *_ = await asyncio.gather(stack.gateway(), scene.worker(), scene.worker())
        async with scene.call(gateway) as caller:
            await until(is_quiet, 120)
            assert "Paris" in await ask("What is the capital of France?")
            await (await scene.worker_of(caller)).kill()
            assert "Rome" in await ask("And what is the capital of Italy?")
            print(caller.answers, caller.transcripts)
            assert (len(caller.answers), caller.is_closed) == (3, False)
