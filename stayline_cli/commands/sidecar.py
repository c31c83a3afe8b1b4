import asyncio
import logging
import signal

import click
import structlog
import uvloop

import stayline
from stayline_cli.flags import PORT, Seconds, flag
from stayline_cli.logs import configure_logs
from stayline_cli.running import allow_many_sockets

_log = structlog.get_logger()


@click.command()
@flag("--gateway", "gateways", multiple=True, required=True, metavar="URL", help="Can be repeated.")
@flag("--host", default="127.0.0.1", help="Keep this local: a network in between can fail too.")
@flag("--port", type=PORT, default=8079, help="0 picks a free port.")
@flag(
    "--drain-timeout",
    type=Seconds(least=0),
    default=3600,
    help="How long to wait for calls to end after SIGTERM.",
)
@flag("--log-format", type=click.Choice(["text", "json"]), default="text")
def sidecar(
    gateways: tuple[str, ...], host: str, port: int, drain_timeout: float, log_format: str
) -> None:
    """Run a local proxy through which a stock client survives the loss of a gateway."""
    configure_logs(log_format)
    logging.getLogger("stayline.sidecar").setLevel(logging.INFO)
    allow_many_sockets()
    uvloop.run(_serve(gateways, host, port, drain_timeout))


async def _serve(gateways: tuple[str, ...], host: str, port: int, drain_timeout: float) -> None:
    """The first signal waits for the calls to end. A second signal hangs them up."""
    signals: asyncio.Queue[None] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)
    async with stayline.sidecar(gateways, host=host, port=port) as running:
        _log.info("started", url=running.base_url)
        await signals.get()
        _log.info("draining")
        waits = [asyncio.create_task(wait) for wait in (running.wait_idle(), signals.get())]
        await asyncio.wait(waits, timeout=drain_timeout, return_when="FIRST_COMPLETED")
    _log.info("stopped")
