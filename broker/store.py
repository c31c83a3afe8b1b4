"""Control calls and listings: all that needs no feed and no proof of life."""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import msgspec

from broker import messages
from broker.keys import LAYOUT_VERSION, ShardKeys, layout_key, shard_of
from broker.lease import Fence, Lease, Route, Whereabouts
from broker.link import Backoff, Caller, Command, Endpoint, Unavailable, shared_link
from broker.messages import ControlCall, LogName, Reply
from broker.refusals import error_for
from broker.scripts import preload, run_script
from stayline import StaylineError

_T = TypeVar("_T")

_CONTROL_TIMEOUT = 10.0
_UNKNOWN_ROUTE = Route()
_SCRIPTS: dict[type[ControlCall], str] = {
    messages.Open: "open",
    messages.Claim: "claim",
    messages.Resume: "resume",
    messages.Touch: "touch",
    messages.Acknowledge: "acknowledge",
    messages.LetGo: "let_go",
    messages.End: "end",
    messages.Expire: "expire",
    messages.Evict: "evict",
    messages.Read: "read",
}


class Store:
    """The leases under one prefix. Calls repeat through a short outage, then raise."""

    def __init__(
        self, endpoint: Endpoint, shards: list[ShardKeys], control: Caller, bulk: Caller
    ) -> None:
        self.endpoint = endpoint
        self.shards = shards
        self._control = control
        # Replays have their own connection, so that a long one delays no open or resume.
        self._bulk = bulk

    def shard(self, session_id: str) -> ShardKeys:
        number = shard_of(session_id)
        if number is None or number >= len(self.shards):
            raise error_for(Reply(outcome="unknown_session"))
        return self.shards[number]

    async def attempt(self, call: ControlCall, route: Route = _UNKNOWN_ROUTE) -> Reply:
        """Run a call's script, following the lease if it is not on the expected route."""
        shard = self.shard(call.session)
        link = self._bulk if isinstance(call, messages.Read) and call.log else self._control

        def run() -> Awaitable[Reply]:
            keys = shard.of_session(call.session, route)
            return run_script(link, _SCRIPTS[type(call)], keys, call, route)

        while True:
            reply = await _patiently(run)
            if reply.outcome != "misrouted" or reply.lease is None:
                return reply
            route = reply.lease.route

    async def call(self, call: ControlCall, route: Route = _UNKNOWN_ROUTE) -> Lease:
        """Like `attempt`, but gives the lease as the call left it, and raises a refusal."""
        reply = await self.attempt(call, route)
        if reply.outcome != "ok" or reply.lease is None:
            raise error_for(reply)
        return reply.lease

    async def script(self, name: str, keys: list[str], message: messages.Message) -> Reply:
        """Run a script that is about a whole shard."""
        return await _patiently(lambda: run_script(self._control, name, keys, message))

    async def command(self, *command: str | int) -> Any:
        """Run a plain command that is safe to repeat."""
        return await _patiently(lambda: self._control.call(command))

    async def lease(self, session_id: str) -> Lease:
        return await self.call(messages.Read(session=session_id))

    async def whereabouts(self, session_id: str) -> Whereabouts:
        key = self.shard(session_id).lease(session_id)
        fields = await self.command("HMGET", key, *Whereabouts.__struct_fields__)
        try:
            return msgspec.convert([f and f.decode() for f in fields], Whereabouts, strict=False)
        except (msgspec.ValidationError, UnicodeError):
            # It is gone or damaged, and reading all of it says which.
            lease = await self.lease(session_id)
            return Whereabouts(*(getattr(lease, name) for name in Whereabouts.__struct_fields__))

    async def page(self, session_id: str, log: LogName, after: int) -> Reply:
        """The lease, with the next entries that the log still holds after a number."""
        return await self.attempt(messages.Read(session=session_id, log=log, after=after))

    async def checkpoint(self, session_id: str) -> dict[str, str]:
        command: Command = ("HGETALL", self.shard(session_id).checkpoint(session_id))
        flat = [part.decode() for part in await _patiently(lambda: self._bulk.call(command))]
        return dict(zip(flat[::2], flat[1::2], strict=True))

    async def detach(self, session_id: str, generation: int | None = None) -> Lease:
        """Detach a session's socket: the one of this generation, or else the current one."""
        lease = await self.lease(session_id)
        number = lease.generation if generation is None else generation
        fence = Fence("generation", number, lease.gateway_owner)
        return await self.call(messages.LetGo(session=session_id, fence=fence), lease.route)

    async def end(self, session_id: str, reason: str) -> Lease:
        """End a session whoever holds it. If it has ended, its first reason stands."""
        return await self.call(messages.End(session=session_id, reason=reason))

    async def sessions(self) -> AsyncIterator[Lease]:
        """Every live session, in no order, read a page at a time."""
        for shard in self.shards:
            cursor, seen = 0, set[str]()
            while True:
                position, flat = await self.command("ZSCAN", shard.deadlines, cursor, "COUNT", 128)
                ids = {member.decode() for member in flat[::2]} - seen
                seen |= ids
                for lease in await asyncio.gather(*map(self._lease_if_any, ids)):
                    if lease is not None and lease.state != "ended":
                        yield lease
                if not (cursor := int(position)):
                    break

    async def _lease_if_any(self, session_id: str) -> Lease | None:
        return (await self.attempt(messages.Read(session=session_id))).lease

    async def models(self) -> list[str]:
        """The models that any worker has served."""
        fields = [field.decode() for field in await self.command("HKEYS", self.shards[0].shard)]
        return sorted(name.removeprefix("model:") for name in fields if name.startswith("model:"))


async def _patiently(call: Callable[[], Awaitable[_T]]) -> _T:
    loop = asyncio.get_running_loop()
    deadline, backoff = loop.time() + _CONTROL_TIMEOUT, Backoff()
    while True:
        try:
            return await call()
        except Unavailable as error:
            if error.code == "resource_exhausted" or loop.time() >= deadline:
                raise
        await backoff.wait()


@asynccontextmanager
async def open_store(
    url: str, *, prefix: str = "stayline", shards: int | None = None, create: bool = True
) -> AsyncIterator[Store]:
    """Connect, and check the stored layout. The first to come stores it, if it may `create`."""
    if not re.fullmatch(r"[\w.:-]+", prefix):
        raise StaylineError("invalid_prefix", "A prefix holds only letters, digits and _ . : -")
    endpoint = Endpoint(url)
    async with shared_link(endpoint, "control") as control, shared_link(endpoint, "bulk") as bulk:
        key = layout_key(prefix)
        if not create and not await control.call(("EXISTS", key)):
            raise StaylineError(
                "no_layout", f"No gateway or worker has used the prefix {prefix!r} at {endpoint}"
            )
        wanted = messages.Layout(version=LAYOUT_VERSION, shards=shards or 1)
        stored = (await run_script(control, "layout", [key], wanted)).layout or wanted
        if stored.version != LAYOUT_VERSION:
            raise StaylineError(
                "unknown_layout",
                f"{key} at {endpoint} is layout {stored.version}, "
                f"and this release knows only layout {LAYOUT_VERSION}",
            )
        if shards not in (None, stored.shards):
            raise StaylineError(
                "shards_differ", f"{key} at {endpoint} has {stored.shards} shard(s), not {shards}"
            )
        if create:
            await preload(control)
        yield Store(endpoint, [ShardKeys(prefix, n) for n in range(stored.shards)], control, bulk)
