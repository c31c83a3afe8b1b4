import importlib
import ipaddress
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import anyio
import click

from broker import Timeouts, join
from broker.schema.layout import require_newest
from gateway.auth.access import host_of, is_loopback
from gateway.auth.keys import Keys
from gateway.server import Gateway
from gateway.settings import GatewaySettings, WebhookTarget, WebRtcAddress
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


def _as_ip_address(_: click.Context, __: click.Parameter, text: str | None) -> str | None:
    if text is None:
        return None
    with suppress(ValueError):
        if not (address := ipaddress.ip_address(text.strip())).is_unspecified:
            return str(address)
    raise click.BadParameter(f"{text!r} is not an IP address that callers can send to.")


def _as_ports(_: click.Context, __: click.Parameter, text: str | None) -> range | None:
    if text is None:
        return None
    match = re.fullmatch(r"([0-9]{1,5})-([0-9]{1,5})", text.strip())
    if not (match and 0 < int(match[1]) <= int(match[2]) < 2**16):
        raise click.BadParameter(f"{text!r} is not a range of ports, such as 40000-40099.")
    return range(int(match[1]), int(match[2]) + 1)


def _webrtc_address(webrtc_host: str, ports: range | None, host: str) -> WebRtcAddress:
    try:
        # Importing these libraries at the first call would stall the other calls.
        importlib.import_module("gateway.webrtc.answering")
    except ModuleNotFoundError as error:
        message = f"--webrtc-host needs {error.name}: install Stayline with its extra `webrtc`."
        raise click.UsageError(message) from None
    # Behind NAT, the address that callers use is not one of this machine's.
    is_local = is_loopback(webrtc_host) and is_loopback(host)
    bound_host = webrtc_host if is_local else "::" if ":" in webrtc_host else "0.0.0.0"
    return WebRtcAddress(webrtc_host, bound_host, ports or range(1))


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
@flag(
    "--webrtc-host",
    metavar="ADDRESS",
    callback=_as_ip_address,
    help="Take WebRTC calls. Callers send their audio to this IP address of the gateway.",
)
@flag(
    "--webrtc-ports",
    metavar="LOW-HIGH",
    callback=_as_ports,
    show_default="any free port",
    help="The UDP ports for WebRTC. Each call needs one.",
)
@record_flags
@flag("--public-url", callback=_as_url, help="The URL that the console calls. Default: --host.")
@flag("--admin-token", help="The console's password. Prefer setting STAYLINE_ADMIN_TOKEN.")
@server_flags(admin_port=9080, drain_timeout=_DEFAULTS.drain_timeout)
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
    webrtc_host: str | None,
    webrtc_ports: range | None,
    webhook_url: str | None,
    transcript_ttl: float | None,
    public_url: str | None,
    admin_token: str | None,
    **common: Any,
) -> None:
    """Run a gateway, which serves callers over WebSocket, WebRTC and phone streams."""
    if keys_file and no_auth:
        raise click.UsageError("Pass either --keys or --no-auth.")
    if not (keys_file or no_auth or is_loopback(host)):
        raise click.UsageError(
            f"Anyone who can reach {host!r} could open sessions: pass --keys FILE, or --no-auth."
        )
    if tls_key and not tls_cert:
        raise click.UsageError("--tls-key needs --tls-cert.")
    if webrtc_ports and not webrtc_host:
        raise click.UsageError("--webrtc-ports needs --webrtc-host.")
    webrtc = _webrtc_address(webrtc_host, webrtc_ports, host) if webrtc_host else None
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
        webrtc=webrtc,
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
