"""The admin port of a gateway or a worker: health, readiness and metrics."""

import asyncio
from typing import Protocol

from aiohttp import web
from prometheus_client import disable_created_metrics
from prometheus_client.aiohttp import make_aiohttp_handler

from broker import Broker


class Service(Protocol):
    """A gateway or a worker."""

    @property
    def healthy(self) -> bool: ...

    @property
    def state(self) -> str: ...

    @property
    def drained(self) -> asyncio.Event: ...

    def drain(self, timeout: float | None = None) -> None: ...


class Admin:
    """It answers from the start, so that a model that is still loading is alive but not ready."""

    def __init__(self) -> None:
        self.running: tuple[Service, Broker] | None = None
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.app = web.Application()
        self.app.router.add_get("/healthz", self._health)
        self.app.router.add_get("/readyz", self._readiness)
        self.app.router.add_get("/metrics", make_aiohttp_handler())

    async def _health(self, _: web.Request) -> web.Response:
        """Redis is left out: a restart would not bring it back, and would drop every socket."""
        if self.running is None or self.running[0].healthy:
            return _answer("ok")
        return _answer("dead" if self.running[0].state == "dead" else "hung")

    async def _readiness(self, _: web.Request) -> web.Response:
        if self.running is None:
            return _answer("starting")
        service, broker = self.running
        if service.state != "serving":
            return _answer(service.state)
        return _answer("ok" if broker.ready else "redis_unavailable")


def _answer(word: str) -> web.Response:
    return web.Response(text=f"{word}\n", status=200 if word == "ok" else 503)
