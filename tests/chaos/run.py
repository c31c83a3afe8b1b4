"""Runs a seeded schedule of faults under many calls.

The seed fixes each track's faults and each caller's script. It cannot fix how they interleave.
"""

import asyncio
import random
from contextlib import asynccontextmanager
from functools import partial
from itertools import repeat, takewhile

from redis.asyncio import Redis

from tests.chaos.faults import TRACKS, roll
from tests.chaos.world import GRACE, new_world
from tests.support.command import metric
from tests.support.keys import stranded
from tests.support.waiting import until

_LAST_CALLS_SECONDS = 60


def schedule(seed, track):
    """Endless. Each kind comes once before the weights apply, so that a short run meets them."""
    chance, weights = random.Random(f"{seed} {track}"), TRACKS[track][1]
    yield from chance.sample(list(weights), len(weights))
    while True:
        yield from chance.choices(list(weights), list(weights.values()))


async def _strike(world, track, faults, numbers, on_fault):
    for index, (fault, number) in enumerate(zip(faults, numbers, strict=False)):
        chance = random.Random(f"{world.seed} {track} {index}")
        await asyncio.sleep(chance.uniform(0.5, 1.5) * TRACKS[track][0])
        members = {"gateways": world.gateways, "workers": world.workers}.get(track)
        target = [chance.choice(members)] if members else []
        names = [member.name for member in (members if fault is roll else target)]
        record = world.history.note("fault", fault=fault.__name__, targets=names)
        await fault(world, *target, chance)
        record["until"] = world.history.now
        on_fault(number)


async def _keep_calling(world, calm):
    while not calm.is_set():
        await world.call()
        await asyncio.sleep(0.1)
    # With the faults over, a new call must work too.
    await world.call()


async def _note_what_is_left(world):
    async def left():
        async with Redis.from_url(world.primary.url, decode_responses=True) as client:
            found = await stranded(client)
        for member in world.workers:
            if used := await metric(member.node, "stayline_worker_sessions"):
                found.append(f"{used:g} slots of {member.name}")
        return found

    async def nothing_is_left():
        return not await left()

    try:
        await until(nothing_is_left, 3 * GRACE)
    except AssertionError:
        world.history.note("left_over", what=(await left())[:20])


@asynccontextmanager
async def _under_calls(seed, calls):
    async with new_world(seed) as world, asyncio.TaskGroup() as tasks:
        calm = asyncio.Event()
        callers = [tasks.create_task(_keep_calling(world, calm)) for _ in range(calls)]
        await until(lambda: world.callers and all(caller.gateway for caller in world.callers))
        yield world, calm, callers
        for caller in callers:
            caller.cancel()


async def run(seed, faults, calls, on_fault=lambda number: None):
    """Returns the history."""
    async with _under_calls(seed, calls) as (world, calm, callers):
        strike = partial(_strike, world, numbers=iter(range(1, faults + 1)), on_fault=on_fault)
        await asyncio.gather(*(strike(track, schedule(seed, track)) for track in TRACKS))
        calm.set()
        if stuck := (await asyncio.wait(callers, timeout=_LAST_CALLS_SECONDS))[1]:
            world.history.note("stuck", what=f"{len(stuck)} calls went nowhere in the calm")
        await _note_what_is_left(world)
    return world.history


async def run_until(is_broken, seed, faults, most):
    """Strikes with one fault on each track until the history, which it returns, is broken."""
    async with _under_calls(seed, calls=8) as (world, _, _):
        numbers = takewhile(lambda _: not is_broken(world.history), range(most))
        strike = partial(_strike, world, numbers=numbers, on_fault=lambda number: None)
        await asyncio.gather(*(strike(track, repeat(fault)) for track, fault in faults.items()))
    return world.history
