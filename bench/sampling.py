"""One stretch of load, and figures over several."""

import asyncio
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from bench.systems import System
from stayline_cli.load.crowd import Crowd, gathering

ON_TIME_MS = 20
OPENS_PER_SECOND = 200

_WARM_UP = 1.0
_LAST_FRAMES = 3.0


class Sample(NamedTuple):
    calls: int
    p50: float
    p99: float
    cpu: dict[str, float]
    """Microseconds for each round trip, by process."""
    is_whole: bool = True
    """No call was refused or ended, and every frame came back."""

    @property
    def total_cpu(self) -> float:
        return sum(used for name, used in self.cpu.items() if name != "callers")

    @property
    def is_held(self) -> bool:
        return self.is_whole and self.p99 < ON_TIME_MS


async def watch(system: System, crowd: Crowd, seconds: float) -> Sample:
    crowd.count_afresh()
    before = system.cpu_seconds()
    await asyncio.sleep(seconds)
    after, trips = system.cpu_seconds(), crowd.round_trips
    cpu = {name: (after[name] - before[name]) * 1e6 / max(len(trips), 1) for name in after}
    return Sample(len(crowd.callers), trips.percentile(0.5), trips.percentile(0.99), cpu)


async def hold(system: System, calls: int, seconds: float) -> Sample:
    async with gathering(system.new_caller) as crowd:
        await crowd.admit(calls, per_second=OPENS_PER_SECOND)
        await asyncio.sleep(_WARM_UP)
        sample = await watch(system, crowd, seconds)
        lost = await crowd.fall_silent(_LAST_FRAMES)
        # With the frames that were still under way, which are the slowest.
        p99 = crowd.round_trips.percentile(0.99)
        is_whole = not (lost or crowd.refused or any(one.failure for one in crowd.callers))
        return sample._replace(p99=p99, is_whole=is_whole)


def spread(values: Sequence[float], digits: int = 1) -> str:
    """The median, with the least and the most."""
    median, least, most = statistics.median(values), min(values), max(values)
    return f"{median:.{digits}f} ({least:.{digits}f}-{most:.{digits}f})"
