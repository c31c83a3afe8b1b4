"""Runs a process's tasks for each shard: a feed reader, a group commit and a reaper."""

import asyncio
from collections.abc import Callable
from functools import partial

from anyio.abc import TaskGroup

from broker.concurrency.background_tasks import Spawn, keep_running
from broker.connection.link import Link
from broker.fleet.liveness import Liveness
from broker.fleet.overload import OverloadGuard
from broker.fleet.reaper import Reaper
from broker.logs.clock import RedisClock
from broker.logs.feed import FeedReader
from broker.logs.group_commit import GroupCommit
from broker.logs.rewrite_buffer import RewriteBuffers
from broker.schema.keys import ShardKeys
from broker.schema.member import Member
from broker.sessions.lease_holder import ShardServices
from broker.sessions.registry import Registry
from broker.store import Store
from stayline import StaylineError

_LAYOUT_POLL = 1.0


class ServedShards:
    def __init__(
        self,
        store: Store,
        process: str,
        member: Member,
        registry: Registry,
        liveness: Liveness,
        overload: OverloadGuard,
        *,
        tasks: TaskGroup,
        spawn: Spawn,
        on_queued: Callable[[], None],
        rewrite_window: float,
    ) -> None:
        self._store = store
        self._process = process
        self._member = member
        self._registry = registry
        self._liveness = liveness
        self._overload = overload
        self._tasks = tasks
        self._spawn = spawn
        self._on_queued = on_queued
        self._rewrite_window = rewrite_window
        self._reaper = Reaper(store, liveness.timeout, liveness.witness)
        self._services: list[ShardServices] = []
        self._serve_new_shards()
        tasks.start_soon(self._follow_layout)

    def services(self, session_id: str) -> ShardServices:
        self._serve_new_shards()
        return self._services[self._store.shard(session_id).number]

    async def _follow_layout(self) -> None:
        while True:
            await asyncio.sleep(_LAYOUT_POLL)
            try:
                await self._store.sync_layout()
                self._serve_new_shards()
                if self._member.shards < (served := len(self._services)):
                    await self._liveness.announce()
                    self._member.shards = served
                    self._liveness.announce_soon()
            except StaylineError as error:
                if error.code == "unknown_layout":
                    raise

    def _serve_new_shards(self) -> None:
        self._services += map(self._serve, self._store.shards[len(self._services) :])

    def _serve(self, shard: ShardKeys) -> ShardServices:
        store, registry, model = self._store, self._registry, self._member.model
        buffers, clock = RewriteBuffers(self._rewrite_window), RedisClock()
        store.unreachable.add(shard.number)
        feed = FeedReader(
            Link(store.topology, shard.shard, "feed", timeout=self._liveness.timeout),
            shard.feed(self._process),
            shard.missing_key,
            None if model is None else shard.bell(model),
            clock=clock,
            on_copy=registry.route,
            on_gap=partial(registry.catch_up, shard),
            on_queued=self._on_queued,
            on_connection=partial(self._on_connection, shard),
            on_second=buffers.tick,
        )
        commits = GroupCommit(
            Link(store.topology, shard.shard, "write"),
            shard,
            "log/append" if model is None else "log/commit",
            clock,
            on_stored=self._overload.note_writes,
            on_failure=partial(registry.restate, shard),
        )

        async def reap() -> None:
            await self._reaper.run(shard)

        for job in (feed.run, commits.run, reap):
            self._tasks.start_soon(keep_running, job)
        return ShardServices(
            store, self._member, shard, commits, buffers, self._spawn, registry.forget
        )

    def _on_connection(self, shard: ShardKeys, is_up: bool) -> None:
        if is_up:
            self._store.unreachable.discard(shard.number)
            self._registry.restate(shard)
        else:
            self._store.unreachable.add(shard.number)
            # Send a heartbeat now, to find out whether the primary has been demoted.
            self._liveness.announce_soon()
