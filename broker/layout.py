"""The stored layout: its version, and how many shards there are."""

import zlib

from broker.keys import LAYOUT_VERSION, ShardKeys
from broker.messages import Layout
from broker.topology import Topology
from stayline import StaylineError

MOST_SHARDS = 1024

_SHARDS_PER_PRIMARY = 3


def usual_shards(topology: Topology, prefix: str) -> int:
    """On a Cluster, a few for each primary, and enough that none goes without."""
    if topology.endpoint.kind != "cluster":
        return 1
    primaries, used = topology.count_primaries(), set()
    for count in range(1, MOST_SHARDS):
        used.add(topology.primary(topology.slot(ShardKeys(prefix, count - 1).shard)))
        if len(used) == primaries and count >= _SHARDS_PER_PRIMARY * primaries:
            return count
        # A primary with hardly any slots is not worth hundreds of shards.
        if count >= 2 * _SHARDS_PER_PRIMARY * primaries:
            return count
    return MOST_SHARDS


def check_version(layout: Layout, where: str) -> None:
    if layout.version != LAYOUT_VERSION:
        raise StaylineError(
            "unknown_layout",
            f"{where} is layout {layout.version}, "
            f"and this release knows only layout {LAYOUT_VERSION}",
        )


def check_shards(layout: Layout, wanted: int | None, where: str) -> None:
    """A count that the fleet has grown from still holds, so that restarts need no new flags."""
    if wanted not in (None, *counts(layout)):
        advice = f". To add shards, run `stayline layout grow {wanted}`"
        raise StaylineError(
            "shards_differ",
            f"{where} has {layout.shards} shard(s), not {wanted}"
            + advice * ((wanted or 0) > layout.shards),
        )


def counts(layout: Layout) -> list[int]:
    """Every number of shards that the fleet has had, ending with the present one."""
    return [*map(int, layout.earlier_shards.split()), layout.shards]


def homes_of(tenant: str, layout: Layout) -> tuple[int, set[int]]:
    """The shard of a tenant with a quota, and others that may still have its older sessions."""
    *earlier, home = (zlib.crc32(tenant.encode()) % count for count in counts(layout))
    return home, set(earlier) - {home}
