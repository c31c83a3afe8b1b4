"""Runs a gateway or worker process: shared flags, the admin port, signals and the exit."""

import asyncio
import gc
import os
import re
import signal
import socket
from collections.abc import Callable, Coroutine
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any, NoReturn, TypeVar

import click
import structlog
import uvloop
from msgspec import Struct

from broker import Broker, Store, open_store
from broker.fleet.overload import DEFAULT_MAX_LAG
from broker.monitoring import tracing
from broker.schema.layout import MAX_SHARDS
from broker.schema.member import Role
from stayline import StaylineError
from stayline_cli.admin.port import Admin, Service
from stayline_cli.flags import PORT, HttpUrl, Seconds, flag, redis_flags, together
from stayline_cli.listening import listening
from stayline_cli.logs import configure_logs
from stayline_cli.running import allow_many_sockets, exit_at_once, unwrapped
from stayline_cli.terminal import complain

_log = structlog.get_logger()

_F = TypeVar("_F", bound=Callable[..., Any])

_ORDER_REPLY_TIMEOUT = 1.0
_ALLOCATIONS_PER_COLLECTION = 20_000


class ServerFlags(Struct, frozen=True, kw_only=True):
    redis: str
    prefix: str
    shards: int | None
    name: str
    admin_host: str
    admin_port: int
    liveness_timeout: float
    drain_timeout: float
    rewrite_window: float
    max_lag: float | None
    log_format: str
    otlp_endpoint: str | None
    trace_words: bool


def _default_name() -> str:
    return re.sub(r"[^\w.-]", "-", f"{socket.gethostname()[:100]}-{os.getpid()}")


def server_flags(*, admin_port: int, drain_timeout: float = 25) -> Callable[[_F], _F]:
    return together(
        redis_flags,
        flag("--name", default=_default_name, show_default="HOST-PID", help="The process's name."),
        flag("--admin-host", default="127.0.0.1", help="The admin port's address."),
        flag("--admin-port", type=PORT, default=admin_port, help="0 picks a free port."),
        flag(
            "--liveness-timeout",
            type=Seconds(least=0.1),
            default=3,
            help="How long this process can miss heartbeats before it loses its sessions.",
        ),
        flag(
            "--drain-timeout",
            type=Seconds(least=0),
            default=drain_timeout,
            help="How long a draining process keeps serving calls that cannot move.",
        ),
        flag(
            "--rewrite-window",
            type=Seconds(least=0),
            default=5,
            help="How long to keep writes, to resend them if Redis loses them.",
        ),
        flag(
            "--max-lag",
            type=Seconds(or_never=True),
            default=DEFAULT_MAX_LAG,
            help="Stop admitting new calls while the delay stays above this, or `never`.",
        ),
        flag(
            "--shards",
            type=click.IntRange(1, MAX_SHARDS),
            show_default="the stored number, else 1, or a few per primary on a Cluster",
            help="The first process to use the prefix sets this number. `layout grow` raises it.",
        ),
        flag("--log-format", type=click.Choice(["text", "json"]), default="text"),
        flag("--otlp-endpoint", type=HttpUrl(), help="Send traces to this OTLP/HTTP collector."),
        flag("--trace-words", is_flag=True, help="Put what was said into the traces."),
    )


class Server:
    """Runs one process. A first SIGTERM or SIGINT starts a drain. A second ends the drain now."""

    def __init__(self, flags: ServerFlags, role: Role) -> None:
        self.flags = flags
        if flags.otlp_endpoint is not None:
            service = f"stayline-{role}"
            tracing.configure(flags.otlp_endpoint, service, flags.name, words=flags.trace_words)
        self.admin = Admin()
        self._admin_address = ""
        self._signalled = False

    def store(self) -> AbstractAsyncContextManager[Store]:
        return open_store(self.flags.redis, prefix=self.flags.prefix, shards=self.flags.shards)

    async def serve(self, service: Service, broker: Broker, **log_fields: object) -> None:
        """Announce the service, and wait until it has drained."""
        # A full garbage collection would scan every module and model, and stall every session.
        gc.freeze()
        gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
        self.admin.watch(service, broker)
        broker.member.admin = f"http://{self._admin_address}"
        with suppress(StaylineError):
            await broker.announce()
        _log.info("started", name=self.flags.name, **log_fields, admin=self._admin_address)
        await service.drained.wait()
        with suppress(TimeoutError):
            await asyncio.wait_for(broker.orders.answered(), _ORDER_REPLY_TIMEOUT)

    def run(self, main: Callable[[], Coroutine[Any, Any, None]]) -> NoReturn:
        configure_logs(self.flags.log_format)
        allow_many_sockets()
        # Avoid the loop's signal handlers, which cannot run while a loading model blocks the loop.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._on_signal)
        self._loop = uvloop.new_event_loop()
        try:
            self._loop.run_until_complete(self._run(main))
        except Exception as raised:
            if isinstance(error := unwrapped(raised), StaylineError):
                complain(str(error))
            else:
                _log.exception("crashed")
            exit_at_once(1)
        tracing.flush()
        _log.info("stopped")
        exit_at_once(0)

    async def _run(self, main: Callable[[], Coroutine[Any, Any, None]]) -> None:
        host, port = self.flags.admin_host, self.flags.admin_port
        async with listening(self.admin.app, host, port, "--admin-port") as self._admin_address:
            await main()

    def _on_signal(self, *_: object) -> None:
        if self.admin.running is None:
            os._exit(0)
        draining = _drain(self.admin.running[0], 0 if self._signalled else None)
        asyncio.run_coroutine_threadsafe(draining, self._loop)
        self._signalled = True


async def _drain(service: Service, timeout: float | None) -> None:
    service.drain(timeout)
