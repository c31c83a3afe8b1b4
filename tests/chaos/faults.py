"""The faults. Each function injects one, sleeps for its duration, and then repairs it."""

import asyncio
import base64
import itertools
import signal
from contextlib import suppress

import aiohttp

from broker.schema import messages
from stayline import StaylineError
from tests.chaos.caller import append
from tests.chaos.lost_writes import find_lost_writes
from tests.support.wire import Wires

# Faults of one gateway or worker


async def kill(world, member, rng):
    await member.node.process.kill()
    await world.replace(member)


async def restart(world, member, rng):
    member.node.process.signal(signal.SIGTERM)
    world.history.note("exited", process=member.name, status=await member.node.process.wait())
    await world.replace(member)


async def freeze(world, member, rng):
    member.node.process.signal(signal.SIGSTOP)
    await asyncio.sleep(rng.choice([0.2, 0.8, 3.2]))
    member.node.process.signal(signal.SIGCONT)


async def partition(world, member, rng):
    await _partition_for(member, rng.choice([0.3, 1.2]))


async def long_partition(world, member, rng):
    """Partition a process until its sessions move. Its delayed requests arrive afterwards."""
    await _partition_for(member, 2.8)


async def _partition_for(member, seconds):
    member.proxy.refusing = True
    member.proxy.stall()
    await asyncio.sleep(seconds)
    member.proxy.refusing = False
    member.proxy.flow()


async def cut_connections(world, member, rng):
    member.proxy.cut()


async def delay(world, member, rng):
    longest, jitter = rng.choice([0.02, 0.3]), type(rng)(rng.random())
    member.proxy.delay = lambda: jitter.uniform(0, longest)
    await asyncio.sleep(0.8)
    member.proxy.delay = lambda: 0


async def lose_replies(world, member, rng):
    is_lost = itertools.cycle([rng.random() < 0.2 for _ in range(97)])
    member.proxy.loses_reply_to = lambda request: b"EVAL" in request and next(is_lost)
    await asyncio.sleep(0.8)
    member.proxy.loses_reply_to = lambda request: False


async def replace_sockets(world, member, rng):
    """Make a gateway's clients resume, while Redis's replies to that gateway are delayed."""
    member.proxy.delay = lambda: 0.3
    for caller in world.callers:
        if caller.gateway is member:
            caller.abandon_socket()
    await asyncio.sleep(1)
    member.proxy.delay = lambda: 0


async def rolling_restart(world, member, rng):
    """Restart every process in the pool of `member`, one at a time."""
    for process in list(world.pools[member.pool]):
        await restart(world, process, rng)


# Faults of Redis


async def flush_scripts(world, rng):
    await world.primary.call("SCRIPT", "FLUSH")


async def kill_connections(world, rng):
    await world.primary.call("CLIENT", "KILL", "TYPE", rng.choice(["normal", "pubsub"]))


async def freeze_redis(world, rng):
    world.primary.freeze()
    await asyncio.sleep(rng.choice([0.3, 0.7, 3]))
    world.primary.thaw()


async def failover(world, rng):
    """Fail over without loss. The old primary keeps its connections and refuses their writes."""
    old, new = world.primary, world.replica
    await new.until_in_step_with(old)
    await old.call("FAILOVER", "TO", "127.0.0.1", new.port)
    _switch_primary(world, new, old)
    await old.until_in_step_with(new)


async def lossy_failover(world, rng):
    """Kill the primary, and switch to a replica that lacks the newest writes."""
    old, new = world.primary, world.replica
    await new.until_in_step_with(old)
    world.expect_lost_writes()
    since = world.history.now
    # A connection that has been idle since this server was the primary could otherwise write to it
    # too early. Sentinel also closes the connections of a replica that it promotes.
    await new.call("CLIENT", "KILL", "TYPE", "normal")
    await new.call("REPLICAOF", "NO", "ONE")
    await asyncio.sleep(rng.choice([0.05, 0.3, 1]))
    losses = await find_lost_writes(old, new)
    await old.process.kill()
    _switch_primary(world, new, old)
    for loss in losses:
        world.history.note("lost", since=since, **loss)
    (old.folder / "dump.rdb").unlink(missing_ok=True)
    await old.start("--replicaof", "127.0.0.1", new.port)
    await old.until_in_step_with(new)


def _switch_primary(world, primary, replica):
    world.primary, world.replica = primary, replica
    for proxy in world.proxies:
        proxy.aim_at(primary.url)


# Faults of clients


def _pick_attached_callers(world, rng):
    callers, draw = [caller for caller in world.callers if caller.gateway], rng.random()
    return callers[int(draw * len(callers)) :][:3]


async def drop_sockets(world, rng):
    for caller in _pick_attached_callers(world, rng):
        caller.drop()


async def abandon_sockets(world, rng):
    for caller in _pick_attached_callers(world, rng):
        caller.abandon_socket()


async def flood(world, rng):
    """Open a client that sends as fast as the gateway allows, and acknowledges nothing."""
    frame, wire = append(base64.b64encode(bytes(48_000)).decode()), None
    with suppress(aiohttp.ClientError, OSError, TimeoutError, AssertionError):
        wire = await Wires(world.http).open(rng.choice(world.gateways).url, "echo")
        for _ in range(1000):
            await asyncio.wait_for(wire.socket.send_json(frame), 1.5)
    if wire is not None:
        with suppress(StaylineError):
            for log in ("commands", "events"):
                read = await world.store.attempt(messages.Read(session=wire.session_id, log=log))
                world.history.note("backlog", log=log, bytes=read.backlog)
            await world.store.end(wire.session_id, "operator_close")
        with suppress(AttributeError):
            wire.drop()


_PROCESS_FAULTS = {kill: 6, restart: 5, rolling_restart: 1, freeze: 6}
_NETWORK_FAULTS = {partition: 4, long_partition: 3, cut_connections: 10, delay: 8, lose_replies: 8}

# Tracks run concurrently, and each injects one fault at a time.
# A track has a mean pause between faults, in seconds, and a weight for each fault.
# A track that is named after a model hits that model's workers.
TRACKS = {
    "gateways": (0.4, _PROCESS_FAULTS | _NETWORK_FAULTS | {replace_sockets: 6}),
    "echo": (0.6, _PROCESS_FAULTS | _NETWORK_FAULTS),
    "script": (0.6, _PROCESS_FAULTS | _NETWORK_FAULTS),
    **dict.fromkeys(("voice", "stt", "chat", "tts"), (1.5, _PROCESS_FAULTS | _NETWORK_FAULTS)),
    "redis": (
        3,
        {flush_scripts: 4, kill_connections: 4, freeze_redis: 3, failover: 4, lossy_failover: 2},
    ),
    "clients": (3, {drop_sockets: 20, abandon_sockets: 20, flood: 1}),
}
