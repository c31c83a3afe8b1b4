import os
from pathlib import Path
from typing import Any

import anyio
import click

from broker import Timeouts, join
from broker.schema.layout import require_newest
from gateway.auth.access import host_of, is_loopback
from gateway.auth.keys import Keys
from gateway.server import Gateway
from gateway.settings import GatewaySettings, WebhookTarget
from stayline_cli.admin.console import Console
from stayline_cli.admin.guard import Guard
from stayline_cli.flags import COUNT, PORT, ModelName, Seconds, flag, record_flags
from stayline_cli.listening import listening, tls_context
from stayline_cli.server import Server, ServerFlags, server_flags

_DEFAULTS = GatewaySettings()
# A webhook is retried for this long.
_WEBHOOK_TRANSCRIPT_TTL = 24 * 3600
_FILE = click.Path(dir_okay=False, path_type=Path)


def _as_url(_: click.Context, __: click.Parameter, url: str | None) -> str | None:
    if url is not None and not (url.startswith(("ws://", "wss://")) and host_of(url)):
        raise click.BadParameter(f"{url!r} is not ws://HOST:PORT or wss://HOST.")
    return url


@click.command()
@flag("--host", default="127.0.0.1", help="A non-loopback host needs --keys or --no-auth.")
@flag("--port", type=PORT, default=8080, help="0 picks a free port.")
@flag("--keys", "keys_file", type=_FILE, help="Tenants and their keys. Reloaded on change.")
@flag("--no-auth", is_flag=True, help="Let anyone who can reach the port open sessions.")
@flag("--allow-origin", multiple=True, help="An origin to accept without keys. Can be repeated.")
@flag("--allow-host", multiple=True, help="A host name to accept without keys. Can be repeated.")
@flag("--tls-cert", type=_FILE, help="Serve TLS with this PEM certificate chain.")
@flag("--tls-key", type=_FILE, help="The certificate's private key, if it is in a separate file.")
@flag("--default-model", type=ModelName(), help="The model for a missing or unknown model name.")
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
    help="How long a client has to resume after it loses its socket.",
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
@flag(
    "--max-session-length",
    type=Seconds(or_never=True),
    default=_DEFAULTS.timeouts.max_length,
    help="End a session after this long, or `never`.",
)
@flag(
    "--max-event-rate",
    type=COUNT,
    default=_DEFAULTS.max_event_rate,
    help="The maximum events per second from one socket, after a burst of 20 seconds' worth.",
)
@flag(
    "--max-event-size",
    type=click.IntRange(2**16, _DEFAULTS.max_event_size),
    default=_DEFAULTS.max_event_size,
    help="The maximum size of one client event, in bytes. Use the same value on all gateways.",
)
@flag(
    "--timeline-ttl",
    type=Seconds(),
    default=_DEFAULTS.timeouts.timeline_ttl,
    help="How long a session's timeline and metadata are kept after it ends.",
)
@record_flags
@flag("--public-url", callback=_as_url, help="The URL that the console calls. Default: --host.")
@flag("--admin-token", help="The console's password. Prefer setting STAYLINE_ADMIN_TOKEN.")
@server_flags(admin_port=9080)
def gateway(
    host: str,
    port: int,
    keys_file: Path | None,
    no_auth: bool,
    allow_origin: tuple[str, ...],
    allow_host: tuple[str, ...],
    tls_cert: Path | None,
    tls_key: Path | None,
    default_model: str | None,
    idle_ttl: float | None,
    disconnect_grace: float,
    queue_timeout: float,
    queue_limit: int,
    takeover_timeout: float,
    max_session_length: float | None,
    max_event_rate: int,
    max_event_size: int,
    timeline_ttl: float,
    webhook_url: str | None,
    transcript_ttl: float | None,
    public_url: str | None,
    admin_token: str | None,
    **common: Any,
) -> None:
    """Run a gateway, which serves clients' WebSockets."""
    if keys_file and no_auth:
        raise click.UsageError("Pass either --keys or --no-auth.")
    if not (keys_file or no_auth or is_loopback(host)):
        raise click.UsageError(
            f"Anyone who can reach {host!r} could open sessions: pass --keys FILE, or --no-auth."
        )
    if tls_key and not tls_cert:
        raise click.UsageError("--tls-key needs --tls-cert.")
    secret = os.environ.get("STAYLINE_WEBHOOK_SECRET", "")
    webhook = WebhookTarget(webhook_url, secret) if webhook_url else None
    keys = Keys(keys_file) if keys_file else None
    tls = tls_context(tls_cert, tls_key) if tls_cert else None
    server = Server(flags := ServerFlags(**common), "gateway")
    Console(server.admin, Guard(flags.admin_host, admin_token or None), needs_key=bool(keys))
    settings = GatewaySettings(
        timeouts=Timeouts(
            idle_ttl=idle_ttl,
            disconnect_grace=disconnect_grace,
            queue=queue_timeout,
            takeover=takeover_timeout,
            max_length=max_session_length,
            timeline_ttl=timeline_ttl,
            transcript_ttl=transcript_ttl or (_WEBHOOK_TRANSCRIPT_TTL if webhook else None),
        ),
        webhook=webhook,
        default_model=default_model,
        queue_limit=queue_limit,
        drain_timeout=flags.drain_timeout,
        max_event_size=max_event_size,
        max_event_rate=max_event_rate,
        allowed_origins=tuple(origin.rstrip("/").lower() for origin in allow_origin),
        # Outside loopback, a gateway cannot know its host names, so the default allows them all.
        allowed_hosts=tuple(map(str.lower, allow_host))
        if allow_host or is_loopback(host)
        else None,
    )

    async def main() -> None:
        async with (
            server.store() as store,
            join(
                store,
                flags.name,
                liveness_timeout=flags.liveness_timeout,
                rewrite_window=flags.rewrite_window,
                max_lag=flags.max_lag,
            ) as broker,
            anyio.create_task_group() as tasks,
        ):
            if settings.timeouts.transcript_ttl:
                require_newest(store.layout, "--webhook-url" if webhook else "--transcript-ttl")
            service = Gateway(broker, settings, tasks, keys)
            async with listening(
                service.app, host, port, "--port", pre_auth_limit=service.pre_auth_limit, tls=tls
            ) as address:
                url = f"{'wss' if tls else 'ws'}://{address}"
                broker.member.url = public_url or url
                await server.serve(service, broker, url=url)
            tasks.cancel_scope.cancel()

    server.run(main)
