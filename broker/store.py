"""Control calls and listings: the operations on Redis that need no feed and no heartbeat."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, TypeVar

import anyio
import msgspec
from redis.credentials import CredentialProvider

from broker.concurrency.backoff import Backoff
from broker.connection.endpoint import Endpoint
from broker.connection.errors import Unavailable, error_for
from broker.connection.link import Caller, Link
from broker.connection.scripts import preload, run_script
from broker.connection.shared_link import SharedLink
from broker.connection.topology import Topology, default_shard_count, open_topology
from broker.schema import backends, entries, layout, messages
from broker.schema.keys import (
    ShardKeys,
    check_prefix,
    layout_key,
    lex_range,
    shard_of,
)
from broker.schema.lease import Fence, Lease, LogName, Route, Whereabouts
from broker.schema.messages import ControlCall, Layout, Reply
from stayline import StaylineError

_T = TypeVar("_T")

PAGE = 64

_CONTROL_TIMEOUT = 10.0
_ROUTE_ATTEMPTS = 16
_UNKNOWN_ROUTE = Route()
_SCRIPTS: dict[type[ControlCall], str] = {
    messages.Open: "session/open",
    messages.Claim: "session/claim",
    messages.Resume: "session/resume",
    messages.Touch: "session/touch",
    messages.Acknowledge: "log/trim_events",
    messages.LetGo: "session/let_go",
    messages.ClearBlame: "session/clear_blame",
    messages.End: "session/end",
    messages.Purge: "session/purge",
    messages.Expire: "session/expire",
    messages.Evict: "session/evict",
    messages.Read: "log/read",
    backends.AttachBackend: "backend/attach",
    backends.Exchange: "backend/exchange",
    backends.ReadCommands: "backend/read_commands",
}
_FREQUENT_CALLS = (messages.Read, messages.Acknowledge, messages.Touch)
# These calls wait for a replica, because they change a fence or remove a lease holder. If a
# failover lost such a change, no process could resend it.
_REPLICATED_CALLS = (
    messages.Open,
    messages.Claim,
    messages.Resume,
    messages.LetGo,
    messages.End,
    messages.Purge,
    backends.AttachBackend,
)
_AUDIO_PAGE = 128


class Store:
    """Reads and changes the leases under one key prefix. In an outage, calls retry for 10 s."""

    def __init__(self, topology: Topology, prefix: str) -> None:
        self.topology = topology
        self.endpoint = topology.endpoint
        self.layout = Layout(version=layout.NEWEST, shards=1)
        self.shards: list[ShardKeys] = []
        self.unreachable: set[int] = set()
        """The numbers of the shards that this gateway or worker cannot reach."""
        self.known_models: set[str] = set()
        self.known_pools: set[str] = set()
        """The known models whose latest worker was a pool's."""
        self._prefix = prefix
        self._where = f"{layout_key(prefix)} at {self.endpoint}"
        self._links: dict[tuple[int, str], SharedLink] = {}

    def _link(self, key: str, name: str = "control") -> SharedLink:
        if (link_id := (self.topology.slot(key), name)) not in self._links:
            self._links[link_id] = SharedLink(Link(self.topology, key, name))
        return self._links[link_id]

    async def _open(self, shards: int | None, *, create: bool) -> None:
        key = layout_key(self._prefix)
        if not create and not await self._link(key).call(("EXISTS", key)):
            message = f"No gateway or worker has used the prefix {self._prefix!r}"
            raise StaylineError("no_layout", f"{message} at {self.endpoint}")
        count = shards or default_shard_count(self.topology, self._prefix)
        await self._sync(messages.SyncLayout(layout=Layout(version=layout.NEWEST, shards=count)))
        layout.check_shards(self.layout, shards, self._where)
        if create:
            links = [self._link(shard.shard) for shard in self.one_per_server]
            await asyncio.gather(*map(preload, links))

    async def _close(self) -> None:
        await asyncio.gather(*(link.close() for link in self._links.values()))

    async def sync_layout(self, known: Layout | None = None) -> None:
        """Pick up new shards from Redis, and store any shard count that Redis lacks or has lost."""
        await self._sync(messages.SyncLayout(layout=known or self.layout, raises=True))

    async def _sync(self, call: messages.SyncLayout) -> None:
        key = layout_key(self._prefix)
        reply = await run_script(self._link(key), "admin/layout", [key], call)
        stored = reply.layout or call.layout
        layout.check_version(stored, self._where)
        self.layout = stored
        numbers = range(len(self.shards), max(stored.shards, stored.next_shards))
        self.shards += [ShardKeys(self._prefix, number) for number in numbers]

    def primary_of(self, shard: ShardKeys) -> str:
        address = self.topology.primary(self.topology.slot(shard.shard))
        return str(self.endpoint) if address is None else "{}:{}".format(*address)

    @property
    def one_per_server(self) -> list[ShardKeys]:
        return list({self.primary_of(shard): shard for shard in self.shards}.values())

    def reachable(self, count: int | None = None) -> list[ShardKeys]:
        """Return the reachable shards among the first `count`, or all of them if none is."""
        shards = self.shards[:count]
        return [shard for shard in shards if shard.number not in self.unreachable] or shards

    def shard(self, session_id: str) -> ShardKeys:
        number = shard_of(session_id)
        if number is None or number >= len(self.shards):
            raise error_for(Reply(outcome="unknown_session"))
        return self.shards[number]

    async def attempt(self, call: ControlCall, route: Route = _UNKNOWN_ROUTE) -> Reply:
        """Run a call's script. If `route` is out of date, retry with the lease's current route."""
        shard = self.shard(call.session)
        # Log reads have their own connection, so that a long replay cannot delay opens and resumes.
        read = call if isinstance(call, messages.Read) else None
        is_large = (read and read.log) or type(call) in (backends.Exchange, backends.ReadCommands)
        shared = self._link(shard.shard, "bulk" if is_large else "control")
        # A socket's read may clear the lease's `events_unseen`, and a failover must not undo that.
        needs_replica = isinstance(call, _REPLICATED_CALLS) or (read and read.reader)
        link: Caller = shared.replicated if needs_replica else shared

        def run() -> Awaitable[Reply]:
            keys = shard.of_session(call.session, route)
            if not isinstance(call, _FREQUENT_CALLS):
                keys += shard.more_of_session(call.session)
            return run_script(link, _SCRIPTS[type(call)], keys, call, route)

        for _ in range(_ROUTE_ATTEMPTS):
            reply = await _with_retries(run)
            if reply.outcome != "misrouted" or reply.lease is None:
                return reply
            route = reply.lease.route
        raise Unavailable("The session's gateway or worker kept changing during the call")

    async def call(self, call: ControlCall, route: Route = _UNKNOWN_ROUTE) -> Lease:
        """Like `attempt`, but return the updated lease, and raise if the script refuses."""
        reply = await self.attempt(call, route)
        if reply.outcome != "ok" or reply.lease is None:
            raise error_for(reply)
        return reply.lease

    async def script(self, name: str, keys: list[str], message: messages.Message) -> Reply:
        """Run a script that is not a control call, with retries."""
        return await _with_retries(lambda: self.script_once(name, keys, message))

    async def script_once(self, name: str, keys: list[str], message: messages.Message) -> Reply:
        """Run a script without retries, for a call that would be out of date after an outage."""
        return await run_script(self._link(keys[0]), name, keys, message)

    async def command(self, *command: str | bytes | int, beside: str | None = None) -> Any:
        """Run a Redis command, with retries, so the command must be safe to repeat.
        It goes to the primary of the key `beside`, which defaults to the first argument."""
        link = self._link(beside or str(command[min(len(command) - 1, 1)]))
        return await _with_retries(lambda: link.call(command))

    async def lease(self, session_id: str) -> Lease:
        return await self.call(messages.Read(session=session_id))

    async def whereabouts(self, session_id: str) -> Whereabouts:
        key = self.shard(session_id).lease(session_id)
        fields = await self.command("HMGET", key, *Whereabouts.__struct_fields__)
        try:
            return msgspec.convert([f and f.decode() for f in fields], Whereabouts, strict=False)
        except (msgspec.ValidationError, UnicodeError):
            # The lease is missing or damaged. A full read raises the right error.
            lease = await self.lease(session_id)
            return Whereabouts(*(getattr(lease, name) for name in Whereabouts.__struct_fields__))

    async def read(self, call: messages.Read) -> Reply:
        """Return the lease and a page of a log, with one decoded entry for each number."""
        assert call.log is not None
        assert call.after is not None
        page = await self.attempt(call)
        decoded = entries.decode_stored(call.log, page.first, page.entries)
        # The page may begin in the middle of a run.
        skipped = max(call.after + 1 - page.first, 0) if decoded else 0
        page.first, page.entries = page.first + skipped, decoded[skipped:]
        return page

    async def page(self, session_id: str, log: LogName, after: int) -> Reply:
        """Return the lease, and the next page of a log's entries after number `after`, as JSON."""
        page = await self.read(messages.Read(session=session_id, log=log, after=after))
        page.entries = list(map(entries.as_json, page.entries))
        return page

    async def logged_audio(self, session_id: str, first: int, last: int) -> dict[int, bytes]:
        """Return the audio in a range of the commands log's entries, by command number."""
        key = self.shard(session_id).commands(session_id)
        link = self._link(key, "bulk")
        audio: dict[int, bytes] = {}
        while first <= last:
            command = ("XRANGE", key, first, last, "COUNT", _AUDIO_PAGE)
            page = await _with_retries(partial(link.call, command))
            for entry_id, fields in page:
                if entries.is_run(body := fields[-1]):
                    run = entries.decode_appends(body)
                    audio.update(enumerate(run.frames, int(entry_id[:-2]) + 1 - run.count))
            first = int(page[-1][0][:-2]) + 1 if len(page) == _AUDIO_PAGE else last + 1
        return audio

    async def checkpoint(self, session_id: str) -> dict[str, str]:
        return await self.large_hash(self.shard(session_id).checkpoint(session_id))

    async def large_hash(self, key: str) -> dict[str, str]:
        link = self._link(key, "bulk")
        flat = [part.decode() for part in await _with_retries(lambda: link.call(("HGETALL", key)))]
        return dict(zip(flat[::2], flat[1::2], strict=True))

    async def detach(self, session_id: str, generation: int | None = None) -> Lease:
        """Detach the session's socket with this `generation`. The default is the current socket."""
        lease = await self.lease(session_id)
        number = lease.generation if generation is None else generation
        fence = Fence("generation", number, lease.gateway_owner)
        call = messages.LetGo(session=session_id, fence=fence, why="operator")
        return await self.call(call, lease.route)

    async def end(self, session_id: str, reason: str, *, hangup: bool = False) -> Lease:
        """End a session, whoever holds it. A session that has already ended keeps its reason."""
        return await self.call(messages.End(session=session_id, reason=reason, hangup=hangup))

    async def purge(self, session_id: str, reason: str) -> None:
        """End a session if it is live, and delete its content."""
        reply = await self.attempt(messages.Purge(session=session_id, reason=reason))
        if reply.outcome != "ok":
            raise error_for(reply)

    async def sessions(
        self, *, tenant: str | None = None, after: str | None = None
    ) -> AsyncIterator[Lease]:
        """Yield live sessions in order of shard, tenant and id. `after` is a `TENANT/ID` cursor."""
        first, last = ("-", "+") if tenant is None else lex_range(tenant)
        first_shard = self.shard(after.rpartition("/")[2]).number if after else 0
        for shard in self.shards[first_shard:]:
            start = f"({after}" if after and shard.number == first_shard else first
            async for ids in self.session_ids_in(shard.tenancies, start, last):
                for lease in await asyncio.gather(*map(self._lease_if_any, ids)):
                    if lease is not None and lease.state != "ended":
                        yield lease

    async def session_ids_in(
        self, key: str, start: str, last: str, page_size: int = PAGE
    ) -> AsyncIterator[list[str]]:
        """Yield pages of ids from a sorted set of `OWNER/ID` members, between BYLEX bounds."""
        limit = ("LIMIT", 0, page_size)
        while page := await self.command("ZRANGE", key, start, last, "BYLEX", *limit):
            start = f"({page[-1].decode()}"
            yield [member.decode().rpartition("/")[2] for member in page]

    async def _lease_if_any(self, session_id: str) -> Lease | None:
        return (await self.attempt(messages.Read(session=session_id))).lease

    async def models(self) -> list[str]:
        """Return the models that any worker has served."""
        # Keep earlier results, because an emptied Redis lists no model until its workers return.
        self.known_models.update(await self.stored_models())
        return sorted(self.known_models)

    async def stored_models(self) -> list[str]:
        fields = {*map(bytes.decode, await self.command("HKEYS", self.reachable()[0].shard))}
        models = sorted(f.removeprefix("model:") for f in fields if f.startswith("model:"))
        self.known_pools -= {*models}
        self.known_pools |= {model for model in models if f"pool:{model}" in fields}
        return models


async def _with_retries(call: Callable[[], Awaitable[_T]]) -> _T:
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
    url: str,
    *,
    prefix: str = "stayline",
    shards: int | None = None,
    create: bool = True,
    credential_provider: CredentialProvider | None = None,
) -> AsyncIterator[Store]:
    """Connect to Redis and check the stored layout. If there is none, `create` stores one."""
    check_prefix(prefix)
    async with open_topology(Endpoint(url, credential_provider)) as topology:
        store = Store(topology, prefix)
        try:
            await store._open(shards, create=create)
            yield store
        finally:
            with anyio.CancelScope(shield=True):
                await store._close()
