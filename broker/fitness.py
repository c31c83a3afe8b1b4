"""Settings of a Redis server that put calls at risk. INFO tells, even where CONFIG is denied."""

import re
from contextlib import suppress

import structlog

from broker.store import Store
from stayline import StaylineError

_log = structlog.get_logger()


async def warn_of_eviction(store: Store) -> None:
    for shard in store.one_per_server:
        with suppress(StaylineError):
            info = (await store.command("INFO", "memory", beside=shard.shard)).decode()
            policy = re.search(r"^maxmemory_policy:(\S+)", info, re.MULTILINE)
            if policy and policy[1] != "noeviction":
                _log.warning(
                    "Redis may evict live sessions: set maxmemory-policy to noeviction",
                    policy=policy[1],
                    server=store.primary_of(shard),
                )
