"""A call from an unmodified GA client survives a lost worker and a draining gateway."""

import asyncio
import signal
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pytest

from broker.fleet import members
from gateway.auth.keys import add_key
from tests.peers.caller import calling, seen
from tests.peers.scripted import WORD_MS, WORDS_BEFORE_STALL, words
from tests.support.command import until_admin
from tests.support.keys import check_ga_events
from tests.support.waiting import lease_where, until

# The timeout includes installing a client.
pytestmark = [pytest.mark.download, pytest.mark.timeout(600)]

ADAPTER = f"{Path(__file__).with_name('scripted.py')}:Scripted"


class Client(NamedTuple):
    app: str
    requirements: str
    """The name of a requirements file in this folder, or `node` for npm's packages."""
    greets: bool
    """Whether the app requests a response before the caller has spoken."""
    tracks_playback: bool
    """Whether the client truncates at the playback position, instead of a clock estimate."""


CLIENTS = [
    Client("openai", "openai", greets=False, tracks_playback=True),
    Client("agents", "openai", greets=False, tracks_playback=False),
    Client("pipecat", "pipecat", greets=True, tracks_playback=False),
    Client("livekit", "livekit", greets=True, tracks_playback=True),
    Client("openai", "node", greets=False, tracks_playback=True),
    Client("agents", "node", greets=False, tracks_playback=False),
]


def name_of(client):
    return f"npm-{client.app}" if client.requirements == "node" else client.app


@pytest.fixture(params=CLIENTS, ids=name_of)
def client(request):
    return request.param


@pytest.fixture
def phone(client, request):
    if client.requirements == "node":
        return ["node", request.getfixturevalue("node_apps") / "phone.js"]
    python = request.getfixturevalue("python_with")(client.requirements)
    return [python, Path(__file__).with_name("apps") / "phone.py"]


@pytest.fixture(autouse=True)
async def every_event_is_valid(redis):
    """Validate events every second, because events may be trimmed 5 s after they are sent."""

    async def check():
        while True:
            await check_ga_events(redis.url)
            await asyncio.sleep(1)

    checking = asyncio.create_task(check())
    yield
    checking.cancel()
    with suppress(asyncio.CancelledError):
        await checking


async def test_a_whole_call(client, phone, stack, store, tmp_path):
    key = add_key(keys := tmp_path / "keys.toml", "acme")
    gateway, first = await asyncio.gather(
        # Neither limit is ever reached, so only a hang-up can end the call.
        stack.gateway(f"--keys={keys}", "--disconnect-grace=3600"),
        stack.worker(ADAPTER, "--slots=1", "-o", "stalls=true"),
    )
    async with calling(phone, client.app, gateway.url, key, tmp_path) as caller:
        if client.greets:
            await caller.hears("greeting")
        caller.speak()
        await caller.hears("plain")
        (given,) = seen(first.process, "plain")
        assert (given["instructions"], given["tools"]) == ("Be brief.", ["weather"])
        (lease,) = [lease async for lease in store.sessions()]
        assert (lease.tenant, lease.dialect) == ("acme", "ga")

        history = await interrupt_twice_and_call_a_tool(client, caller, first)

        spare = await stack.worker(ADAPTER, "--slots=1")
        await kill_in_mid_answer(caller, first, spare, history)

        gateway.process.signal(signal.SIGTERM)
        await until_admin(gateway, "/readyz", (503, "draining"))
        caller.speak()
        await caller.hears("drain")
        calls = [(s.id, s.state, s.generation, s.term) async for s in store.sessions()]
        assert calls == [(lease.id, "active", 1, 2)]
        assert await slots_used(store) == 1

        await caller.hang_up()
    await lease_where(store, lease.id, state="ended", reason="client_close")
    assert await slots_used(store) == 0
    await until(lambda: not gateway.process.running)
    assert await gateway.process.wait() == 0


@pytest.mark.manual
async def test_a_call_with_an_untrusted_secret(client, phone, stack, site, tmp_path):
    gateway, worker = await asyncio.gather(
        stack.gateway("--default-model=scripted"), stack.worker(ADAPTER)
    )
    request = {"session": {"instructions": "From the secret"}, "trusted": False}
    _, secret = await site.rest(gateway.url, "/v1/realtime/client_secrets", json=request)
    async with calling(phone, client.app, gateway.url, secret["value"], tmp_path) as caller:
        if client.greets:
            await caller.hears("greeting")
        caller.speak()
        await caller.hears("plain")
        (given,) = seen(worker.process, "plain")
        assert (given["instructions"], given["tools"]) == ("From the secret", [])
        caller.speak()
        await caller.hears("endless", 3)
        caller.speak()
        await caller.hears_cut_off("endless", "long")
        # Pipecat would play the whole of the long answer before it hangs up.
        (lease,) = [lease async for lease in site.store.sessions()]
        await site.store.end(lease.id, "test_over")


async def interrupt_twice_and_call_a_tool(client, caller, worker):
    """Interrupt one answer during generation, and another during playback only."""
    caller.speak()
    await caller.hears("endless", 3)
    caller.speak()
    played = {"endless": await caller.hears_cut_off("endless", "long")}
    await caller.hears("long", 3)
    await until(lambda: words("long")[-1] in seen(caller.app, "words"))
    caller.speak()
    played["long"] = await caller.hears_cut_off("long", "tool")
    await caller.hears("tool")

    _, given = seen(worker.process, "tool")
    *_, endless, _, long, _, call, output = given["history"]
    assert (endless["status"], long["status"]) == ("incomplete", "completed")
    for turn, item in (("endless", endless), ("long", long)):
        kept = item["text"].split()
        assert 0 < len(kept) < len(words(turn))
        assert kept == "".join(words(turn)[: len(kept)]).split()
        assert abs(len(kept) - item["played_ms"] / WORD_MS) < 1
        if client.tracks_playback:
            # LiveKit rounds down when it converts from seconds.
            assert played[turn] - item["played_ms"] in (0, 1)
    assert seen(caller.app, "tool") == ["Oslo"]
    assert (output["role"], output["call_id"]) == ("tool", call["call_id"])
    # Pipecat sends a result as JSON.
    assert output["text"].strip('"') == "Sunny in Oslo"
    return given["history"]


async def kill_in_mid_answer(caller, worker, spare, history):
    caller.speak()
    await caller.hears("takeover", WORDS_BEFORE_STALL)
    await worker.process.kill()
    await caller.hears("takeover")

    (begun,), (continued,) = seen(worker.process, "takeover"), seen(spare.process, "takeover")
    assert continued["continues"] == "".join(words("takeover")[:WORDS_BEFORE_STALL])
    for name in ("response_id", "instructions", "tools"):
        assert continued[name] == begun[name]
    assert continued["history"][: len(history)] == history


async def slots_used(store):
    return sum(worker.sessions for worker in await members.list_live(store, "worker"))
