"""What sessions cost that are open and say nothing."""

import asyncio

from bench.sampling import Plan, Row, Tables, costs, hold
from bench.systems import stayline
from stayline_cli.load.crowd import gathering

_SESSIONS = 10_000
_OPENS_PER_SECOND = 400
_LIVE_CALLS = 50
# Whole periods of the pings and of each process's check of what it holds.
_SETTLING, _WATCHED = 20, 30


async def measure(plan: Plan) -> Tables:
    async with stayline() as system, gathering(system.new_caller) as crowd:
        empty = await system.memory()
        plan.progress.update("Opening", f"{_SESSIONS} sessions")
        await crowd.admit(_SESSIONS, per_second=_OPENS_PER_SECOND, silent=True)
        plan.progress.update("Watching them")
        await asyncio.sleep(_SETTLING)
        before = system.cpu_seconds()
        await asyncio.sleep(_WATCHED)
        after, full = system.cpu_seconds(), await system.memory()
        beside = [await hold(system, _LIVE_CALLS, plan.seconds) for _ in range(plan.rounds)]
        assert not crowd.refused, crowd.refused[0].failure
        assert not any(caller.failure for caller in crowd.callers)
    async with stayline() as system:
        alone = [await hold(system, _LIVE_CALLS, plan.seconds) for _ in range(plan.rounds)]
    used: list[Row] = [
        {
            "process": name,
            "% of a core": round((after[name] - before[name]) / _WATCHED * 100, 1),
            "kB each": round((full[name] - empty[name]) / _SESSIONS / 1000, 1),
        }
        for name in system.processes
    ]
    return {
        f"{_SESSIONS} idle sessions": used,
        f"{_LIVE_CALLS} live calls": [
            {"idle beside them": 0, **costs(alone)},
            {"idle beside them": _SESSIONS, **costs(beside)},
        ],
    }
