"""The examples run, and the docs quote them exactly."""

import asyncio
import base64
import re
import sys
import time
from pathlib import Path

import aiohttp
import pytest

from gateway.auth.keys import add_key
from stayline import Audio, AudioFormat
from stayline_cli.local.child import Child
from stayline_cli.local.redis import free_port
from tests.support import chatty
from tests.support.command import run, stayline
from tests.support.proxy import proxied
from tests.support.sound import sentence
from workers.adapters.parrot import Parrot

ROOT = Path(__file__).parents[2]
PHONE = AudioFormat("g711_ulaw", 8000)
SHOUT = f"{ROOT}/examples/shout.py:Shout"


async def test_the_shout_example_answers_the_ask_example_and_passes_check_adapter(stack):
    gateway, _, checked = await asyncio.gather(
        stack.gateway(), stack.worker(SHOUT, "-opause=0"), stayline("check-adapter", SHOUT)
    )
    result = await run(
        sys.executable, ROOT / "examples/ask.py", "shout", "not so loud", gateway.url
    )
    assert (result.out, checked.status) == ("NOT SO LOUD \n", 0), (result, checked)


async def test_the_countdown_example_answers_and_passes_check_adapter(stack):
    countdown = f"{ROOT}/examples/countdown.py:Countdown"
    gateway, _, checked = await asyncio.gather(
        stack.gateway(), stack.worker(countdown), stayline("check-adapter", countdown)
    )
    result = await run(sys.executable, ROOT / "examples/ask.py", "countdown", "a b c", gateway.url)
    assert (result.out, checked.status) == ("3 2 1 \n", 0), (result, checked)


@pytest.mark.parametrize(
    ("page", "example"),
    [
        ("adapters", "shout"),
        ("engine", "countdown"),
        ("agent", "booking"),
        ("backends", "backend"),
        ("pipecat", "pipecat_bot"),
        ("livekit", "livekit_agent"),
    ],
)
def test_the_docs_quote_an_example_word_for_word(page, example):
    (quoted, *_) = re.findall(
        r"```python\n(.*?)```", (ROOT / f"docs/guides/{page}.md").read_text(), re.S
    )
    assert quoted in (ROOT / f"examples/{example}.py").read_text()


def sdk_environment(url, key):
    return {"OPENAI_BASE_URL": f"{url.replace('ws', 'http')}/v1", "OPENAI_API_KEY": key}


async def test_the_openai_sdk_example_resumes_after_its_gateway_is_killed(stack):
    first, second, _ = await asyncio.gather(
        stack.gateway(), stack.gateway(), stack.worker(SHOUT, "-opause=0.2")
    )
    async with proxied(first.url) as balancer:
        command = [sys.executable, f"{ROOT}/examples/openai_resume.py", "shout", "a b c d e f g h"]
        app = await Child.start("app", command, sdk_environment(balancer.url, "unused"))
        await app.line_with("B")
        balancer.aim_at(second.url)
        await first.process.kill()
        assert (await app.wait(), list(app.lines)) == (0, list("ABCDEFGH"))
    await second.process.line_with("session resumed")


async def test_the_browser_secret_example_creates_a_secret_that_opens_a_session(site, tmp_path):
    key = add_key(file := tmp_path / "keys.toml", "acme")
    url = await site.serving(Parrot(), keys=file)
    minted = await run(
        sys.executable, ROOT / "examples/browser_secret.py", "test", **sdk_environment(url, key)
    )
    page = await site.ga(
        url, protocols=["realtime", f"openai-insecure-api-key.{minted.out.strip()}"]
    )
    assert page.seen[0]["session"]["instructions"] == "Be brief."


async def test_the_phone_bridge_example_truncates_the_answer_when_the_caller_interrupts(stack):
    gateway, worker = await asyncio.gather(
        stack.gateway(), stack.worker(f"{chatty.__file__}:Storyteller")
    )
    port, script = free_port(), f"{ROOT}/examples/phone_bridge.py"
    bridge = await Child.start(
        "bridge", [sys.executable, "-u", script, str(port), "storyteller", gateway.url]
    )
    await bridge.line_with("Running on")
    speech = Audio(sentence(PHONE), PHONE)
    async with aiohttp.ClientSession() as http, http.ws_connect(f"ws://127.0.0.1:{port}") as phone:

        async def speak():
            began = time.monotonic()
            for index, frame in enumerate(speech.frames(0.02)):
                await asyncio.sleep(began + index * 0.02 - time.monotonic())
                payload = base64.b64encode(frame).decode()
                await phone.send_json({"event": "media", "media": {"payload": payload}})

        await phone.send_json({"event": "connected"})
        await phone.send_json({"event": "start", "start": {"streamSid": "MZ1", "callSid": "CA1"}})
        await speak()
        answer = [await phone.receive_json() for _ in range(100)]
        assert (
            b"".join(base64.b64decode(m["media"]["payload"]) for m in answer[::2])
            == b"\xff" * 40_000
        )
        for mark in answer[1:40:2]:
            await phone.send_json(mark)
        speaking = asyncio.create_task(speak())
        assert await phone.receive_json() == {"event": "clear", "streamSid": "MZ1"}
        for mark in answer[41::2]:
            await phone.send_json(mark)
        await speaking
        assert await worker.process.line_with("history: ['") == "history: ['one two']"
        await phone.send_json({"event": "stop"})
        await worker.process.line_with("client_close")
    await bridge.kill()
