"""The stored layout: its version, and how many shards there are."""

import zlib

from broker.schema.messages import Layout
from stayline import StaylineError

MAX_SHARDS = 1024
OLDEST, NEWEST = 1, 2
"""The layout versions that this release reads and writes. An empty Redis gets the newest."""
FEATURES = (f"layout-{NEWEST}",)
"""What each process announces, so that `stayline layout upgrade` can find older processes."""


def check_version(layout: Layout, where: str) -> None:
    if not OLDEST <= layout.version <= NEWEST:
        raise StaylineError(
            "unknown_layout",
            f"{where} is layout {layout.version}, "
            f"and this release knows only layouts {OLDEST} to {NEWEST}",
        )


def require_newest(layout: Layout, feature: str) -> None:
    """Refuse a feature that a process of an earlier release, in the same fleet, would break."""
    if layout.version < NEWEST:
        message = f"{feature} needs layout {NEWEST}: run `stayline layout upgrade`"
        raise StaylineError("old_layout", message)


def check_shards(layout: Layout, wanted: int | None, where: str) -> None:
    """Accept the current shard count or an earlier one, so that restarts need no new flags."""
    if wanted not in (None, *counts(layout)):
        advice = f". To add shards, run `stayline layout grow {wanted}`"
        raise StaylineError(
            "shards_differ",
            f"{where} has {layout.shards} shard(s), not {wanted}"
            + advice * ((wanted or 0) > layout.shards),
        )


def counts(layout: Layout) -> list[int]:
    """Return every shard count that the fleet has had, ending with the current count."""
    return [*map(int, layout.earlier_shards.split()), layout.shards]


def tenant_shards(tenant: str, layout: Layout) -> tuple[int, set[int]]:
    """Return the shard for a tenant with a quota, and the shards it had before the fleet grew."""
    *earlier, home = (zlib.crc32(tenant.encode()) % count for count in counts(layout))
    return home, set(earlier) - {home}
