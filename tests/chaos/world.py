"""The fleet under test. Each process reaches Redis through a proxy of its own."""

import asyncio
import itertools
from contextlib import AsyncExitStack, asynccontextmanager
from typing import NamedTuple

import aiohttp

from broker import open_store
from stayline import StaylineError
from stayline_cli.local.stack import Node, local_stack
from tests.chaos.caller import Caller
from tests.chaos.checker import FORGETTING_SECONDS
from tests.chaos.history import History
from tests.support.proxy import Proxy, proxied
from tests.support.redises import many_redises

GRACE = 15
_EACH_ROLE = 3
_BOTH = ("--shards=2", "--liveness-timeout=2", "--drain-timeout=5")


class Member(NamedTuple):
    role: str
    node: Node
    way: Proxy

    @property
    def name(self):
        return self.node.name

    @property
    def url(self):
        return self.node.url


class World:
    def __init__(self, seed, resources):
        self.seed = seed
        self.history = History()
        self.gateways, self.workers, self.ways, self.callers = [], [], [], []
        self.forgot_until = 0
        self._resources = resources
        self._names = (f"call-{number}" for number in itertools.count(1))

    async def begin(self):
        enter = self._resources.enter_async_context
        self.http = await enter(aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)))
        self.primary, self.replica = await (await enter(many_redises())).pair()
        url = (await self._new_way()).url
        self.stack = await enter(local_stack(url, on_line=self._on_line))
        self.store = await enter(open_store(url, shards=2))
        for role, members in (("gateway", self.gateways), ("worker", self.workers)):
            ways = [await self._new_way() for _ in range(_EACH_ROLE)]
            members += await asyncio.gather(*(self._start(role, way) for way in ways))

    @property
    def may_have_forgotten(self):
        return self.history.now < self.forgot_until

    def note_forgetting(self):
        self.forgot_until = self.history.now + FORGETTING_SECONDS

    def _on_line(self, process, line):
        self.history.note("logged", process=process, line=line)

    async def _new_way(self):
        self.ways.append(await self._resources.enter_async_context(proxied(self.primary.url)))
        return self.ways[-1]

    async def _start(self, role, way):
        flags = (*_BOTH, f"--redis={way.url}")
        while True:
            try:
                if role == "worker":
                    return Member(role, await self.stack.worker("echo", "--slots=64", *flags), way)
                timeouts = (f"--disconnect-grace={GRACE}", "--takeover-timeout=10")
                return Member(role, await self.stack.gateway(*timeouts, *flags), way)
            except StaylineError as error:
                # A server exits if Redis is away at its start, and its supervisor tries again.
                if "Redis" not in error.message:
                    raise

    async def replace(self, member):
        members = self.workers if member.role == "worker" else self.gateways
        successor = await self._start(member.role, member.way)
        members[members.index(member)] = successor

    async def call(self):
        self.callers.append(caller := Caller(self, next(self._names)))
        try:
            await caller.run()
        finally:
            self.callers.remove(caller)


@asynccontextmanager
async def new_world(seed):
    async with AsyncExitStack() as resources:
        await (world := World(seed, resources)).begin()
        yield world
