"""Runs a seeded schedule of faults while many calls are in progress.

The seed fixes each track's faults and each caller's script. It does not fix how they interleave.
"""

import asyncio
import random
from contextlib import asynccontextmanager
from functools import partial
from itertools import cycle, islice, repeat, takewhile

from redis.asyncio import Redis

from tests.chaos.conversation_caller import ConversationCaller
from tests.chaos.echo_caller import EchoCaller
from tests.chaos.faults import TRACKS, rolling_restart
from tests.chaos.lost_writes import record_restores
from tests.chaos.pool_caller import PoolCaller
from tests.chaos.stock_callers import PhoneCaller, SidecarCaller
from tests.chaos.world import GRACE, STAGES, new_world
from tests.support.command import metric
from tests.support.keys import stranded
from tests.support.waiting import until

_LAST_CALLS_SECONDS = 60
_WORKLOADS = (
    EchoCaller,
    ConversationCaller,
    SidecarCaller,
    PhoneCaller,
    *(EchoCaller, ConversationCaller) * 2,
)


def schedule(seed, track):
    """Yield a track's faults forever. Each kind comes once first, so that short runs cover all."""
    rng, weights = random.Random(f"{seed} {track}"), TRACKS[track][1]
    yield from rng.sample(list(weights), len(weights))
    while True:
        yield from rng.choices(list(weights), list(weights.values()))


async def _inject(world, track, faults, numbers, on_fault):
    for index, (fault, number) in enumerate(zip(faults, numbers, strict=False)):
        rng = random.Random(f"{world.seed} {track} {index}")
        await asyncio.sleep(rng.uniform(0.5, 1.5) * TRACKS[track][0])
        members = world.pools.get(track)
        target = [rng.choice(members)] if members else []
        names = [member.name for member in (members if fault is rolling_restart else target)]
        record = world.history.note("fault", fault=fault.__name__, track=track, targets=names)
        await fault(world, *target, rng)
        record["until"] = world.history.now
        on_fault(number)


async def _keep_calling(world, workload):
    while not world.faults_done:
        await world.call(workload)
        await asyncio.sleep(0.1)
    # A call that starts after the last fault must work too.
    await world.call(workload)


async def _record_leaks(world):
    async def leaks():
        async with Redis.from_url(world.primary.url, decode_responses=True) as client:
            found = await stranded(client)
        for member in world.workers:
            if used := await metric(member.node, "stayline_worker_sessions"):
                found.append(f"{used:g} slots of {member.name}")
        return found

    async def has_no_leaks():
        return not await leaks()

    try:
        await until(has_no_leaks, 3 * GRACE)
    except AssertionError:
        world.history.note("leaked", what=(await leaks())[:20])


@asynccontextmanager
async def _world_with_calls(seed, calls, workloads):
    models = list(dict.fromkeys(workload.model for workload in workloads))
    models += STAGES if PoolCaller in workloads else ()
    async with new_world(seed, models) as world, asyncio.TaskGroup() as tasks:
        watcher = tasks.create_task(record_restores(world))
        callers = [
            tasks.create_task(_keep_calling(world, workload))
            for workload in islice(cycle(workloads), calls)
        ]
        await until(lambda: world.callers or world.history.all("stock_call"))
        await until(lambda: all(caller.gateway for caller in world.callers))
        yield world, callers
        for task in (watcher, *callers):
            task.cancel()


async def run(seed, faults, calls, on_fault=lambda number: None, *, pools=False):
    """Inject `faults` faults during `calls` concurrent calls, and return the history."""
    workloads = [PoolCaller] if pools else _WORKLOADS
    async with _world_with_calls(seed, calls, workloads) as (world, callers):
        tracks = [*world.pools, "redis", *([] if pools else ["clients"])]
        inject = partial(_inject, world, numbers=iter(range(1, faults + 1)), on_fault=on_fault)
        await asyncio.gather(*(inject(track, schedule(seed, track)) for track in tracks))
        world.faults_done = True
        if stuck := (await asyncio.wait(callers, timeout=_LAST_CALLS_SECONDS))[1]:
            world.history.note(
                "stuck", what=f"{len(stuck)} calls did not finish after the last fault"
            )
        await _record_leaks(world)
    return world.history


async def run_until(is_broken, seed, faults, max_faults):
    """Repeat one fault on each track, during calls of `echo`, until `is_broken(history)`."""
    async with _world_with_calls(seed, calls=8, workloads=[EchoCaller]) as (world, _):
        numbers = takewhile(lambda _: not is_broken(world.history), range(max_faults))
        inject = partial(_inject, world, numbers=numbers, on_fault=lambda number: None)
        await asyncio.gather(*(inject(track, repeat(fault)) for track, fault in faults.items()))
    return world.history
