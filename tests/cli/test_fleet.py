"""`stayline workers` and `stayline gateways`."""

import asyncio
import signal

from stayline import __version__, connect
from tests.support.calls import ask
from tests.support.command import admin, listing, stayline


async def test_sleep_wake_and_drain_during_a_call(stack):
    async def order(*arguments):
        result = await stayline(*arguments, "--redis", stack.redis)
        assert result.status == 0, result
        return result.out

    *gateways, first = await asyncio.gather(
        stack.gateway(), stack.gateway(), stack.worker("parrot")
    )
    async with connect([gateway.url for gateway in gateways], model="parrot") as call:
        second = await stack.worker("parrot", "--slots=3")
        output = await order("workers", "sleep", first.name)
        assert output == "worker-1: moved 1 session(s); freed 0 bytes\n"
        assert await admin(first, "/readyz") == (503, "asleep")
        same = {"model": "parrot", "version": __version__, "adapter_version": None, "weight": None}
        assert await listing(stack.redis, "workers") == [
            {"name": first.name, "state": "asleep", "slots": 8, "used": 0, **same},
            {"name": second.name, "state": "serving", "slots": 3, "used": 1, **same},
        ]
        output = await order("workers", "wake", "--all")
        assert sorted(output.splitlines()) == ["worker-1: is serving", "worker-2: was awake"]
        assert await asyncio.gather(
            order("workers", "drain", second.name), order("gateways", "drain", gateways[0].name)
        ) == [
            "worker-2: moved 1 session(s); exiting\n",
            "gateway-1: asked 1 client(s) to resume elsewhere; exiting\n",
        ]
        assert [await node.process.wait() for node in (second, gateways[0])] == [0, 0]
        assert await ask(call, "hello") == "hello"
        assert await listing(stack.redis, "gateways") == [
            {"name": "gateway-2", "state": "serving", "sessions": 1, "version": __version__}
        ]


async def test_a_frozen_worker_is_reported_and_later_ignores_the_expired_order(stack, store):
    frozen, _ = await asyncio.gather(
        stack.worker("echo", "--liveness-timeout=30"), stack.worker("echo", "--liveness-timeout=1")
    )
    frozen.process.signal(signal.SIGSTOP)
    result = await stayline("workers", "sleep", "--all", "--timeout=2", "--redis", stack.redis)
    assert result.failure() == "stayline: No reply within 2 s from worker-1"
    assert result.out.startswith("worker-2: moved 0")
    frozen.process.signal(signal.SIGCONT)
    result = await stayline("workers", "wake", frozen.name, "--redis", stack.redis)
    assert result.out == "worker-1: was awake\n"
    result = await stayline("workers", "wake", "nobody", "--redis", stack.redis)
    assert "'nobody'. There are: worker-1, worker-2" in result.failure()
