"""Records which writes a lossy failover lost, and when their writers restored them.

The facts come from the leases in Redis, so the checker need not trust the servers' own logs.
"""

import asyncio
import json
from contextlib import suppress

from redis import RedisError

from broker.schema.keys import ShardKeys, process_name, shard_of

# A loss is detected at the latest when its writer is declared dead and its client has reconnected.
DETECTION_SECONDS = 20

_POLL = 0.05
_READ_LEASES = """
local leases = {}
for _, key in ipairs(#KEYS > 0 and KEYS or redis.call('KEYS', '*:session:*:lease')) do
  local fields, lease = redis.call('HGETALL', key), {}
  for index = 1, #fields, 2 do lease[fields[index]] = fields[index + 1] end
  lease.progress = nil  -- It is binary.
  leases[key:match('([^:]+):lease$')] = lease
end
return cjson.encode(leases)
"""


def losses(before, after):
    """Yield what a session lost, given its lease on the old primary and on the new one.

    `what` is open, claim, resume, events, input or follow (the record that the socket followed a
    new worker). A `writer` can restore the last three, unless it had `released` the session.
    """
    if after is None:
        yield {"what": "open"}
        return
    for what, owner in (("claim", "worker_owner"), ("resume", "gateway_owner")):
        if before.get(owner) != after.get(owner):
            yield {"what": what}
    for what, role, head in (
        ("events", "worker", "events_head"),
        ("input", "gateway", "commands_head"),
    ):
        if role in after and int(before[head]) > int(after[head]):
            heads = {"head": head, "had": int(before[head]), "kept": int(after[head])}
            yield {"what": what, **_writer(role, before, after), **heads}
    if "gateway" in after and "events_unseen" in after and "events_unseen" not in before:
        yield {"what": "follow", **_writer("gateway", before, after)}


def _writer(role, before, after):
    return {
        "role": role,
        "writer": process_name(after[role]),
        "owner": after[f"{role}_owner"],
        "released": role not in before,
    }


def is_restored(loss, lease):
    """Return whether the original writer has made the lost writes again."""
    role = loss["role"]
    if role not in lease or lease[f"{role}_owner"] != loss["owner"]:
        return False
    if loss["what"] == "follow":
        return "events_unseen" not in lease
    return int(lease[loss["head"]]) >= loss["had"]


async def _read_leases(server, *sessions):
    """Return the leases of these sessions, or of all sessions, by session id."""
    keys = [ShardKeys("stayline", shard_of(session)).lease(session) for session in sessions]
    return json.loads(await server.call("EVAL_RO", _READ_LEASES, len(keys), *keys))


async def find_lost_writes(old, new):
    """Pause writes on the old primary, and return the losses of a switch to the new one."""
    await old.call("CLIENT", "PAUSE", 60_000, "WRITE")
    before, after = await asyncio.gather(_read_leases(old), _read_leases(new))
    return [
        {"session": session, **loss}
        for session, lease in before.items()
        for loss in losses(lease, after.get(session))
    ]


async def record_restores(world):
    """Poll the primary forever, and set `restored_at` on each loss that has been restored."""
    history, pending, seen = world.history, [], 0
    # redis-py uses `asyncio.wait_for`, which in Python 3.11 can swallow a cancellation.
    while not asyncio.current_task().cancelling():
        await asyncio.sleep(_POLL)
        pending += [r for r in history.records[seen:] if r["kind"] == "lost" and "writer" in r]
        seen, oldest = len(history.records), history.now - DETECTION_SECONDS
        pending = [loss for loss in pending if "restored_at" not in loss and loss["at"] > oldest]
        if pending:
            with suppress(RedisError, OSError):
                sessions = {loss["session"] for loss in pending}
                leases = await _read_leases(world.primary, *sessions)
                for loss in pending:
                    if is_restored(loss, leases.get(loss["session"], {})):
                        loss["restored_at"] = history.now
