"""Real gateways and workers, each with its own connections to Redis, in the test's process."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

import aiohttp
import anyio

from broker import Timeouts, join, open_store
from gateway.auth.keys import Keys
from gateway.server import Gateway
from gateway.settings import GatewaySettings
from stayline import PoolAdapter
from stayline_cli.listening import listening
from tests.support.wire import Wires
from workers.worker import Worker, WorkerSettings


class Site(Wires):
    def __init__(self, http, redis, store, tasks):
        super().__init__(http)
        self.store = store
        self._redis = redis
        self._tasks = tasks
        self._started = 0

    async def gateway(self, redis=None, keys=None, max_lag=None, **settings):
        """Start a gateway. `settings` are fields of `GatewaySettings` or of `Timeouts`."""
        timeouts = {k: settings.pop(k) for k in Timeouts.__struct_fields__ if k in settings}
        chosen = GatewaySettings(timeouts=Timeouts(**timeouts), **settings)

        @asynccontextmanager
        async def serve(node, tasks):
            node.service = Gateway(node.broker, chosen, tasks, keys and Keys(keys))
            async with listening(
                node.service.app, "127.0.0.1", 0, "", pre_auth_limit=node.service.pre_auth_limit
            ) as address:
                node.url = f"ws://{address}"
                yield

        return await self._tasks.start(self._run, "gateway", redis, serve, {"max_lag": max_lag})

    async def worker(self, adapter, redis=None, model="test", max_lag=None, **settings):
        chosen = WorkerSettings(model=model, **settings)

        @asynccontextmanager
        async def serve(node, tasks):
            node.service = Worker(node.broker, adapter, chosen, tasks)
            yield

        membership = {"model": model, "slots": chosen.slots, "max_lag": max_lag}
        membership["is_pool"] = isinstance(adapter, PoolAdapter)
        return await self._tasks.start(self._run, "worker", redis, serve, membership)

    async def use_layout(self, version):
        """Set the layout's version. Call this before any gateway or worker has started."""
        await self.store.command("HSET", "stayline:layout", "version", version)

    async def serving(self, adapter, **gateway_settings):
        """Start a worker and a gateway, and return the gateway's URL."""
        await self.worker(adapter)
        return (await self.gateway(**gateway_settings)).url

    async def _run(self, role, redis, serve, membership, task_status):
        self._started += 1
        node = SimpleNamespace(name=f"{role}-{self._started}", gone=asyncio.Event())
        async with (
            open_store(redis or self._redis) as store,
            # Tests block this loop, which all nodes share, for longer than a real node would.
            join(store, node.name, stall_limit=60, **membership) as node.broker,
            anyio.create_task_group() as tasks,
            serve(node, tasks),
        ):
            task_status.started(node)
            await node.service.drained.wait()
            await node.broker.orders.answered()
            tasks.cancel_scope.cancel()
        node.gone.set()


@asynccontextmanager
async def open_site(redis, store):
    """Yield a `Site`. On exit, end its wires' sessions. Any other live session counts as a leak."""
    async with (
        anyio.create_task_group() as tasks,
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http,
    ):
        yield (site := Site(http, redis, store, tasks))
        for session_id in site.session_ids:
            if await store.command("EXISTS", store.shard(session_id).lease(session_id)):
                await store.end(session_id, "test_over")
        await http.close()
        tasks.cancel_scope.cancel()
