"""OpenAI's browser SDK over WebRTC, and Stayline's package as `npm pack` builds it."""

import asyncio
import json
import subprocess
from pathlib import Path

import openai
import pytest
from aiohttp import web

from gateway.auth.keys import add_key
from stayline import __version__
from stayline_cli.listening import listening
from stayline_cli.local.child import Child
from tests.operations.browser import browsing, chromium
from tests.operations.compose import needs
from tests.peers.caller import seen
from tests.peers.scripted import WORDS_BEFORE_STALL, words
from tests.peers.test_ga_clients import ADAPTER
from tests.support.command import run
from tests.support.waiting import lease_where, until

pytestmark = [needs("npm"), pytest.mark.download, pytest.mark.timeout(300)]

PACKAGE = Path(__file__).parents[2] / "stayline" / "javascript"
PAGES = Path(__file__).with_name("node") / "pages"
WEBRTC = "--webrtc-host=127.0.0.1"


@pytest.fixture(scope="module")
def app_folder(tmp_path_factory):
    """An app outside the checkout, which has installed the packed package."""
    folder = tmp_path_factory.mktemp("app")
    (folder / "package.json").write_text('{"private": true, "type": "module"}')
    for command in (["pack", PACKAGE], ["install", "--no-audit", f"./stayline-{__version__}.tgz"]):
        subprocess.run(["npm", *command, "--loglevel=error"], cwd=folder, check=True)
    return folder


@pytest.fixture
async def page(app_folder, node_apps, tmp_path):
    """A page whose origin is not the gateway's."""
    app = web.Application()
    app.router.add_static("/stayline", app_folder / "node_modules" / "stayline")
    app.router.add_static("/agents", node_apps / "node_modules/@openai/agents-realtime/dist/bundle")
    app.router.add_static("/", PAGES)
    async with (
        listening(app, "127.0.0.1", 0, "") as address,
        chromium(tmp_path) as browser,
        browsing(browser) as page,
    ):
        await page.goto(f"http://{address}/index.html")
        yield page


async def until_seen(page, type, count=1):
    await page.wait_for_function(
        "([type, count]) => seen.filter((event) => event.type === type).length >= count",
        arg=[type, count],
    )


async def transcript_of(page):
    deltas = "seen.filter((event) => event.type === 'response.output_audio_transcript.delta')"
    return await page.evaluate(f"{deltas}.map((event) => event.delta).join('')")


async def hears_sound(page):
    """Wait until the page's loudspeaker has played something that is not silence."""
    before = await page.evaluate("energy()")

    async def has_grown():
        return await page.evaluate("energy()") > before + 1e-4

    await until(has_grown)


async def answer_the_tool(client, call_id, joined):
    async with client.realtime.connect(call_id=call_id) as backend:
        joined.set()
        async for event in backend:
            if event.type == "response.function_call_arguments.done":
                item = {"type": "function_call_output", "call_id": event.call_id, "output": "Sunny"}
                while (await backend.recv()).type != "response.done":
                    pass
                await backend.conversation.item.create(item=item)
                return await backend.response.create()


@needs("chromium")
async def test_openais_sdk_has_a_barge_in_a_backend_tool_and_a_lost_worker(
    page, stack, store, tmp_path
):
    key = add_key(keys := tmp_path / "keys.toml", "acme")
    script = (ADAPTER, "-oturns=greeting,long,tool,takeover")
    gateway, first = await asyncio.gather(
        stack.gateway(WEBRTC, f"--keys={keys}"), stack.worker(*script, "-ostalls=true")
    )
    client = openai.AsyncOpenAI(base_url=f"{gateway.url.replace('ws', 'http')}/v1", api_key=key)
    tools = [{"type": "function", "name": "weather"}]
    secret = await client.realtime.client_secrets.create(
        session={"type": "realtime", "model": "scripted", "tools": tools},
        extra_body={"trusted": False},
    )
    call_id = await page.evaluate(
        "([url, key]) => callWithAgents(url, key)",
        [f"{client.base_url}realtime/calls", secret.value],
    )
    backend = asyncio.create_task(answer_the_tool(client, call_id, joined := asyncio.Event()))
    _, spare = await asyncio.gather(joined.wait(), stack.worker(*script))

    await page.evaluate("speak()")
    await until_seen(page, "output_audio_buffer.started")
    await hears_sound(page)
    await page.evaluate("speak()")
    await until_seen(page, "output_audio_buffer.cleared")
    await until_seen(page, "output_audio_buffer.stopped")
    await backend
    *_, long, _, _, output = seen(first.process, "tool")[-1]["history"]
    assert 0 < len(long["text"].split()) < len(words("long"))
    assert (output["role"], output["text"]) == ("tool", "Sunny")

    await page.evaluate("speak()")
    await page.wait_for_function(
        f"seen.some((e) => e.delta === 'takeover{WORDS_BEFORE_STALL - 1} ')"
    )
    await first.process.kill()
    await until_seen(page, "output_audio_buffer.stopped", 2)
    assert (await transcript_of(page)).endswith("".join(words("tool") + words("takeover")))
    assert len(seen(spare.process, "takeover")) == 1
    assert await page.evaluate("errors") == []
    await page.evaluate("hangUp()")
    await lease_where(store, call_id, reason="client_close", generation=2)


@needs("chromium")
@pytest.mark.parametrize("transport", ["webrtc", "websocket"])
async def test_our_client_survives_its_gateway_in_a_browser(page, stack, store, transport):
    first, second, worker = await asyncio.gather(
        stack.gateway(WEBRTC),
        stack.gateway(WEBRTC),
        stack.worker(ADAPTER, "-oturns=greeting,long,plain", "-opause=0.1"),
    )
    call_id = await page.evaluate(
        "([transport, urls]) => callWithStayline(transport, urls)",
        [transport, [first.url, second.url]],
    )
    await page.evaluate("speak()")
    await hears_sound(page)
    await first.process.kill()
    await until_seen(page, "session.resumed")
    await hears_sound(page)
    await page.evaluate("speak()")
    await page.wait_for_function("seen.some((event) => event.delta === 'plain3 ')")

    said = (await transcript_of(page)).split()
    assert said == "".join(words("long")[: len(said) - 4] + words("plain")).split()
    (given,) = seen(worker.process, "plain")
    assert given["instructions"] == "Be brief."
    assert 0 < len(given["history"][1]["text"].split()) < len(said) - 4
    assert await page.evaluate("hangUp()") == "client_close"
    assert await page.evaluate("errors") == []
    await lease_where(store, call_id, reason="client_close")


NODE_APP = """
import { connect, decodeAudio, type Call } from "stayline";
import type { Sound } from "stayline/audio";
import type { connect as overWebRtc } from "stayline/webrtc";

export type Exports = [Sound["formats"], typeof overWebRtc];
const session = { audio: { input: { sample_rate_hz: 24000 } } };
const call: Call = await connect(GATEWAYS, { model: "echo", session });
const heard: number[] = [];
call.on("response.output_audio.delta", ({ delta }) => {
  heard.push(new Int16Array(decodeAudio(delta))[0]);
});
call.on("end", ({ reason }) => console.log(JSON.stringify({ reason, heard })));
for (let index = 0; index < 20 || !call.resumes; index++) {
  call.appendAudio(new Int16Array(480).fill(index));
  if (index === 10) console.log("speaking");
  await new Promise((resolve) => setTimeout(resolve, 20));
}
call.commit();
call.close();
"""


async def test_the_package_has_types_and_resumes_in_node(app_folder, node_apps, stack):
    first, second, _ = await asyncio.gather(stack.gateway(), stack.gateway(), stack.worker("echo"))
    gateways = json.dumps([first.url, second.url])
    (app_folder / "app.ts").write_text(NODE_APP.replace("GATEWAYS", gateways))
    flags = ("--strict", "--module", "nodenext", "--target", "es2023", "app.ts")
    compiled = await run(node_apps / "node_modules/.bin/tsc", *flags, cwd=app_folder)
    assert compiled.status == 0, compiled
    stack.children.append(app := await Child.start("app", ["node", str(app_folder / "app.js")]))
    await app.line_with("speaking")
    await first.process.kill()
    result = json.loads(await app.line_with("reason"))
    assert (await app.wait(), result["reason"]) == (0, "client_close")
    assert result["heard"] == list(range(max(len(result["heard"]), 20)))
