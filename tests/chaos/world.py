"""The fleet under test. Each process reaches Redis through its own proxy."""

import asyncio
import itertools
from contextlib import AsyncExitStack, asynccontextmanager
from typing import NamedTuple

import aiohttp

from broker import open_store
from stayline import StaylineError, sidecar
from stayline_cli.local.stack import Node, local_stack
from tests.chaos import witness
from tests.chaos.caller import Caller
from tests.chaos.history import History
from tests.chaos.lost_writes import DETECTION_SECONDS
from tests.chaos.pool_caller import RULES
from tests.chaos.sockets import raise_refusal
from tests.support.openai_server import openai_server
from tests.support.proxy import Proxy, proxied
from tests.support.redises import many_redises

GRACE = 15
_PROCESSES_PER_POOL = 3
_ADAPTERS = {"echo": "echo", "script": f"{witness.__file__}:Witness"}
STAGES = ("stt", "chat", "tts")
_ADAPTERS |= {name: name for name in ("voice", *STAGES)}
_COMMON_FLAGS = ("--shards=2", "--liveness-timeout=2", "--drain-timeout=5")


class Member(NamedTuple):
    pool: str
    """`gateways`, or the model of a worker."""
    node: Node
    proxy: Proxy

    @property
    def name(self):
        return self.node.name

    @property
    def url(self):
        return self.node.url


class World:
    def __init__(self, seed, models, resources):
        self.seed = seed
        self.history = History()
        self.pools = {pool: [] for pool in ("gateways", *models)}
        self.gateways, self.proxies, self.callers = self.pools["gateways"], [], []
        self.faults_done = False
        self.entrances = []
        """A proxy for each gateway, whose address stays the same when the gateway is replaced."""
        self.has_backends = "script" in models
        self._writes_in_doubt_until = 0
        self._resources = resources
        self._names = (f"call-{number}" for number in itertools.count(1))

    async def start(self):
        enter = self._resources.enter_async_context
        self.http = await enter(
            aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0), raise_for_status=raise_refusal
            )
        )
        self.primary, self.replica = await (await enter(many_redises())).pair()
        url = (await self._new_proxy()).url
        self.stack = await enter(local_stack(url, on_line=self._on_line))
        self.store = await enter(open_store(url, shards=2))
        self._stage_server = await enter(openai_server())
        self._stage_server.rules = RULES
        for pool, members in self.pools.items():
            count = 2 if pool in ("voice", *STAGES) else _PROCESSES_PER_POOL
            proxies = [await self._new_proxy() for _ in range(count)]
            members += await asyncio.gather(*(self._start_member(pool, proxy) for proxy in proxies))
        self.entrances += [await enter(proxied(gateway.url)) for gateway in self.gateways]
        urls = [entrance.url for entrance in self.entrances]
        self.sidecar = await enter(sidecar(urls, link_timeout=2, resume_timeout=GRACE))

    @property
    def workers(self):
        return [member for model in _ADAPTERS for member in self.pools.get(model, ())]

    @property
    def may_have_lost_writes(self):
        return self.history.now < self._writes_in_doubt_until

    def expect_lost_writes(self):
        self._writes_in_doubt_until = self.history.now + DETECTION_SECONDS

    def _on_line(self, process, line):
        self.history.note("logged", process=process, line=line)

    async def _new_proxy(self):
        self.proxies.append(await self._resources.enter_async_context(proxied(self.primary.url)))
        return self.proxies[-1]

    async def _start_member(self, pool, proxy):
        flags = (*_COMMON_FLAGS, f"--redis={proxy.url}")
        while True:
            try:
                if pool == "gateways":
                    timeouts = (f"--disconnect-grace={GRACE}", "--takeover-timeout=10")
                    return Member(pool, await self.stack.gateway(*timeouts, *flags), proxy)
                serving = (_ADAPTERS[pool], f"--model={pool}", "--slots=64")
                if pool == "voice":
                    serving += tuple(f"-o{stage}_pool={stage}" for stage in STAGES)
                elif pool in STAGES:
                    serving += ("-omodel=any", f"-ourl={self._stage_server.url}")
                return Member(pool, await self.stack.worker(*serving, *flags), proxy)
            except StaylineError as error:
                # A server exits if Redis is unreachable at startup. Retry, as a supervisor would.
                if "Redis" not in error.message:
                    raise

    async def replace(self, member):
        members = self.pools[member.pool]
        replacement = await self._start_member(member.pool, member.proxy)
        members[index := members.index(member)] = replacement
        if members is self.gateways:
            self.entrances[index].aim_at(replacement.url)

    async def call(self, workload):
        if not issubclass(workload, Caller):
            return await workload(self, next(self._names)).run()
        self.callers.append(caller := workload(self, next(self._names)))
        try:
            await caller.run()
        finally:
            self.callers.remove(caller)


@asynccontextmanager
async def new_world(seed, models):
    async with AsyncExitStack() as resources:
        await (world := World(seed, models, resources)).start()
        yield world
