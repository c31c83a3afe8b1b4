"""Unmodified GA clients finish their calls when a gateway is killed or drained."""

import asyncio
import json
import signal
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import pytest

from stayline_cli.local.child import Child
from stayline_cli.local.redis import free_port
from stayline_cli.local.stack import STAYLINE
from tests.peers.caller import calling, seen
from tests.peers.test_ga_clients import ADAPTER, CLIENTS, name_of
from tests.support.waiting import outlast, until

pytestmark = [pytest.mark.download, pytest.mark.timeout(600)]

# Longer than the default drain timeout of a worker.
LONG_DRAIN = 26
SCRIPT = ("-oturns=greeting,plain,takeover", "-opause=0.5")


@pytest.fixture
def everyone(python_with, node_apps, tmp_path):
    """Returns a context manager that starts a call from each client."""
    phones = {
        client: ["node", node_apps / "phone.js"]
        if client.requirements == "node"
        else [python_with(client.requirements), Path(__file__).with_name("apps") / "phone.py"]
        for client in CLIENTS
    }

    @asynccontextmanager
    async def call(url):
        async with AsyncExitStack() as calls:
            callers = []
            for client, phone in phones.items():
                (folder := tmp_path / name_of(client)).mkdir()
                starting = calling(phone, client.app, url, "unused", folder)
                callers.append(caller := await calls.enter_async_context(starting))
                if client.greets:
                    await caller.hears("greeting")
            yield callers
            await asyncio.gather(*(caller.hang_up() for caller in callers))

    return call


async def all_hear(callers, turn, count=None):
    await asyncio.gather(*(caller.hears(turn, count) for caller in callers))


async def count_of(store, **wanted):
    leases = [lease async for lease in store.sessions()]
    return sum(all(getattr(lease, k) == v for k, v in wanted.items()) for lease in leases)


async def test_through_the_sidecar_each_call_survives_two_killed_gateways(everyone, stack, store):
    ports = [free_port(), free_port()]
    first, worker = await asyncio.gather(
        stack.gateway(f"--port={ports[0]}"), stack.worker(ADAPTER, *SCRIPT)
    )
    flags = ["--port=0", "--log-format=json", *(f"--gateway=ws://127.0.0.1:{p}" for p in ports)]
    stack.children.append(sidecar := await Child.start("sidecar", [*STAYLINE, "sidecar", *flags]))
    async with everyone(json.loads(await sidecar.line_with("started"))["url"]) as callers:
        second = await stack.gateway(f"--port={ports[1]}")
        for caller in callers:
            caller.speak()
        await outlast(store, 0.7)
        await first.process.kill()
        await all_hear(callers, "plain")

        await stack.gateway(f"--port={ports[0]}")
        for caller in callers:
            caller.speak()
        await callers[0].hears("takeover", 1)
        await second.process.kill()
        await all_hear(callers, "takeover")
        await until(lambda: _all_match(store, generation=3, state="active"))
    assert (
        len(seen(worker.process, "plain")) == len(seen(worker.process, "takeover")) == len(CLIENTS)
    )


async def _all_match(store, **wanted):
    return await count_of(store, **wanted) == len(CLIENTS)


async def test_without_it_each_call_outlasts_a_long_drain(everyone, stack, store):
    gateway, _ = await asyncio.gather(stack.gateway(), stack.worker(ADAPTER, *SCRIPT))
    async with everyone(gateway.url) as callers:
        await until(lambda: _all_match(store, state="active"))
        gateway.process.signal(signal.SIGTERM)
        await gateway.process.line_with("draining")
        await outlast(store, LONG_DRAIN)
        for caller in callers:
            caller.speak()
        await all_hear(callers, "plain")
        assert await _all_match(store, generation=1, state="active")
    assert await gateway.process.wait() == 0
