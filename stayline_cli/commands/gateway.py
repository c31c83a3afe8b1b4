"""`stayline gateway`."""

import ipaddress
from typing import Any

import anyio
import click

from broker import Timeouts, join
from gateway.server import Gateway
from gateway.settings import GatewaySettings
from stayline_cli.flags import COUNT, PORT, ModelName, Seconds, flag
from stayline_cli.listening import listening
from stayline_cli.server import Server, ServerFlags, server_flags

_DEFAULTS = GatewaySettings()


@click.command()
@flag("--host", default="127.0.0.1", help="Beyond loopback it needs --no-auth.")
@flag("--port", type=PORT, default=8080, help="0 takes a free one.")
@flag("--no-auth", is_flag=True, help="Let whoever can reach the port open sessions.")
@flag("--default-model", type=ModelName(), help="For clients that name no model.")
@flag(
    "--idle-ttl",
    type=Seconds(or_never=True),
    default=_DEFAULTS.timeouts.idle_ttl,
    help="End a session after this long without activity, or `never`.",
)
@flag(
    "--disconnect-grace",
    type=Seconds(),
    default=_DEFAULTS.timeouts.disconnect_grace,
    help="How long a session without a socket can be resumed.",
)
@flag(
    "--queue-timeout",
    type=Seconds(),
    default=_DEFAULTS.timeouts.queue,
    help="How long a new session waits for a slot.",
)
@flag(
    "--queue-limit",
    type=COUNT,
    default=_DEFAULTS.queue_limit,
    help="How many sessions may wait for one model, on each shard.",
)
@flag(
    "--takeover-timeout",
    type=Seconds(),
    default=_DEFAULTS.timeouts.takeover,
    help="How long a session that lost its worker waits for another.",
)
@server_flags(admin_port=9080)
def gateway(
    host: str,
    port: int,
    no_auth: bool,
    default_model: str | None,
    idle_ttl: float | None,
    disconnect_grace: float,
    queue_timeout: float,
    queue_limit: int,
    takeover_timeout: float,
    **common: Any,
) -> None:
    """Serve clients' WebSockets."""
    if not no_auth and not _is_loopback(host):
        raise click.UsageError(
            f"Anyone who can reach {host!r} could open sessions. "
            "Put a proxy that authenticates in front, and pass --no-auth."
        )
    server = Server(flags := ServerFlags(**common))
    settings = GatewaySettings(
        timeouts=Timeouts(
            idle_ttl=idle_ttl,
            disconnect_grace=disconnect_grace,
            queue=queue_timeout,
            takeover=takeover_timeout,
        ),
        default_model=default_model,
        queue_limit=queue_limit,
        drain_timeout=flags.drain_timeout,
    )

    async def main() -> None:
        async with (
            server.store() as store,
            join(store, flags.name, liveness_timeout=flags.liveness_timeout) as broker,
            anyio.create_task_group() as tasks,
        ):
            service = Gateway(broker, settings, tasks)
            async with listening(service.app, host, port, "--port") as address:
                await server.serve(service, broker, url=f"ws://{address}")

    server.run(main)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
