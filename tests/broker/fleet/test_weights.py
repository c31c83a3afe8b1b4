"""A worker with a weight gets that percentage of the new sessions, and others only as a spare."""

import asyncio

import pytest

from tests.support.adapters import Puppet
from tests.support.moves import force_takeover
from tests.support.waiting import lease_where, until


async def fleet(site, weight, slots=64):
    stable = await site.worker(Puppet(), slots=slots)
    canary = await site.worker(Puppet(), slots=64, weight=weight)
    for worker in (stable, canary):
        await worker.service._slots.poll_queue()
    return stable, canary, (await site.gateway()).url


async def worker_of(site, wire):
    return (await site.store.lease(wire.session_id)).worker


@pytest.mark.parametrize("at_once", [1, 20])
async def test_a_canary_gets_the_sessions_that_its_weight_selects(site, at_once):
    _, canary, url = await fleet(site, 25)
    selected, taken = [], []
    for _ in range(40 // at_once):
        for wire in await asyncio.gather(*(site.open(url) for _ in range(at_once))):
            selected.append(int(wire.session_id[-4:], 16) < 2**16 / 4)
            taken.append(await worker_of(site, wire) == canary.broker.process)
            await site.store.end(wire.session_id, "test_over")
    assert taken == selected


async def test_a_canary_takes_other_sessions_only_when_no_other_worker_has_room(site):
    stable, canary, url = await fleet(site, 0, slots=2)
    wires = [await site.open(url) for _ in range(3)]
    owners = [await worker_of(site, wire) for wire in wires]
    assert owners == [stable.broker.process] * 2 + [canary.broker.process]
    await force_takeover(site, stable, wires[0])
    await lease_where(site.store, wires[0].session_id, worker=canary.broker.process)


async def test_the_sessions_of_a_canary_that_does_not_claim_go_to_the_others(site):
    stable, canary, url = await fleet(site, 100)
    await until(lambda: not canary.service._slots._claiming.locked())
    async with canary.service._slots._claiming:
        assert await worker_of(site, await site.open(url)) == stable.broker.process


async def test_weights_hold_when_every_worker_has_one(site):
    workers = [await site.worker(Puppet(), slots=64, weight=weight) for weight in (100, 0)]
    for worker in workers:
        await worker.service._slots.poll_queue()
    url = (await site.gateway()).url
    owners = {await worker_of(site, await site.open(url)) for _ in range(8)}
    assert owners == {workers[0].broker.process}
