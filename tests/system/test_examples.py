"""The examples run, and the docs quote them exactly."""

import asyncio
import re
import sys
from pathlib import Path

import pytest

from gateway.auth.keys import add_key
from stayline import connect, events
from stayline_cli.local.child import Child
from tests.support.command import run, stayline
from tests.support.proxy import proxied
from workers.adapters.parrot import Parrot

ROOT = Path(__file__).parents[2]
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
        ("pools", "split_model"),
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


async def test_the_split_model_example_sings_a_note_for_each_letter(stack):
    file = ROOT / "examples/split_model.py"
    gateway, *_ = await asyncio.gather(
        stack.gateway(), stack.worker(f"{file}:Singer"), stack.worker(f"{file}:Vocoder")
    )
    async with connect(gateway.url, model="singer") as call:
        await call.send_text("abc")
        sound = b""
        while not isinstance(event := await anext(call), events.ResponseDone):
            sound += event.delta if isinstance(event, events.AudioDelta) else b""
    assert (event.response.status, len(sound)) == ("completed", 3 * 4800)
