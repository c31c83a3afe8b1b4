"""The sidecar's HTTP server."""

import asyncio
import ipaddress
import logging
import os
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from ssl import SSLContext

import aiohttp
import msgspec
from aiohttp import hdrs, web
from yarl import URL

from stayline._dialer import gateway_url
from stayline._errors import ConnectionFailed, StaylineError
from stayline._sidecar.call import ForwardedCall
from stayline._sidecar.gateways import GaDialer, Refusal, forward_request, raise_refusal

_HANG_UP_TIMEOUT = 2.0
_RESUMING_CLIENTS = ("duplex", "autostart", "resume_token", "binary_audio")

_log = logging.getLogger("stayline.sidecar")
# aiohttp's messages about malformed requests and subprotocols can quote an API key.
_http_log = logging.getLogger("stayline.sidecar.http")
_http_log.addFilter(
    lambda record: (
        not (record.exc_info and isinstance(record.exc_info[1], aiohttp.http.HttpProcessingError))
    )
)


class Sidecar:
    """A running sidecar. `sidecar` returns one."""

    def __init__(
        self,
        http: aiohttp.ClientSession,
        gateways: Sequence[URL],
        link_timeout: float,
        resume_timeout: float,
    ) -> None:
        self.address = ""
        """The sidecar's `HOST:PORT`."""
        self._http = http
        self._gateways = deque(gateways)
        self._link_timeout = link_timeout
        self._resume_timeout = resume_timeout
        self._calls: set[ForwardedCall] = set()
        self._idle = asyncio.Event()
        self._idle.set()
        self._is_local = True

    @property
    def base_url(self) -> str:
        """The URL for a client that takes a base URL, such as `AsyncOpenAI`."""
        return f"http://{self.address}/v1"

    @property
    def realtime_url(self) -> str:
        """The URL for a client that takes the URL of the WebSocket."""
        return f"ws://{self.address}/v1/realtime"

    async def wait_idle(self) -> None:
        """Wait until the sidecar has no calls."""
        await self._idle.wait()

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        try:
            # A gateway without keys checks the host name against DNS rebinding, but sees only ours.
            if self._is_local and not _is_loopback(request.host):
                return _error(
                    403, StaylineError("forbidden", "Use a loopback name for the sidecar")
                )
            if request.headers.get(hdrs.UPGRADE, "").lower() == "websocket":
                return await self._serve_call(request)
            urls = self._urls_for(request)
            return await forward_request(self._http, urls, request, self._link_timeout)
        except Refusal as refusal:
            return refusal.response
        except StaylineError as error:
            return _error(503 if error.retryable else 400, error)

    def _urls_for(self, request: web.Request) -> list[URL]:
        """Return the request's URL on each gateway. Each request starts with another gateway."""
        gateways = list(self._gateways)
        self._gateways.rotate(-1)
        path, query = request.rel_url.raw_path, request.query
        return [
            gateway.with_path(_prefix(gateway) + path, encoded=True, keep_query=True).extend_query(
                query
            )
            for gateway in gateways
        ]

    async def _serve_call(self, request: web.Request) -> web.StreamResponse:
        if request.path != "/v1/realtime" or any(n in request.query for n in _RESUMING_CLIENTS):
            message = "The sidecar serves only GA clients that do not resume: connect to a gateway"
            raise StaylineError("unsupported_dialect", message)
        if not web.WebSocketResponse().can_prepare(request.clone(headers=_no_protocols(request))):
            raise StaylineError("not_a_websocket", "The WebSocket handshake is malformed")
        dialer = GaDialer(self._http, self._urls_for(request), self._link_timeout, request)
        self._calls.add(call := ForwardedCall(request, dialer, self._resume_timeout))
        self._idle.clear()
        try:
            return await call.run()
        except ConnectionFailed as failure:
            raise dialer.refusal or failure from None
        finally:
            self._calls.remove(call)
            if not self._calls:
                self._idle.set()

    async def _hang_up(self) -> None:
        for call in self._calls:
            call.hang_up()
        with suppress(TimeoutError):
            async with asyncio.timeout(_HANG_UP_TIMEOUT):
                await self.wait_idle()


@asynccontextmanager
async def sidecar(
    gateways: str | Sequence[str],
    *,
    host: str = "127.0.0.1",
    port: int = 0,
    ssl: SSLContext | None = None,
    link_timeout: float = 5.0,
    resume_timeout: float = 30.0,
) -> AsyncIterator[Sidecar]:
    """Run a sidecar in this process, through which a stock client survives the loss of a gateway.

    Point the client at the `base_url` or the `realtime_url` of the result. Leaving the `async with`
    block hangs up any calls that remain.

    Args:
        gateways: One or more URLs such as `ws://HOST:PORT`. New calls take them in turn.
        host: The address to listen on.
        port: The port to listen on. The default is any free port.
        ssl: The TLS context for the gateways, for example to trust a private CA.
        link_timeout: Seconds of silence after which a gateway counts as lost.
        resume_timeout: Seconds to keep trying all the gateways after a connection is lost.

    Raises:
        StaylineError: A URL is invalid, or the sidecar cannot listen.
    """
    urls = [gateway_url(url) for url in ([gateways] if isinstance(gateways, str) else gateways)]
    if not urls:
        raise StaylineError("invalid_url", "Give at least one gateway's URL")
    if any(url.user or url.password for url in urls):
        message = "A gateway's URL cannot have a user name or password: the app sends its own key"
        raise StaylineError("invalid_url", message)
    async with aiohttp.ClientSession(
        # A gateway closes idle connections, so a reused one could fail for no good reason.
        connector=aiohttp.TCPConnector(ssl=ssl or True, limit=0, force_close=True),
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(),
        auto_decompress=False,
        skip_auto_headers=(hdrs.ACCEPT_ENCODING, hdrs.CONTENT_TYPE),
        raise_for_status=raise_refusal,
    ) as http:
        running = Sidecar(http, urls, link_timeout, resume_timeout)
        # The access log is off, because a URL's query can hold a credential.
        server = web.Server(running._handle, access_log=None, logger=_http_log)  # type: ignore[arg-type]
        await (runner := web.ServerRunner(server, shutdown_timeout=0.1)).setup()
        try:
            try:
                await web.TCPSite(runner, host, port).start()
            except (OSError, UnicodeError) as error:
                code = getattr(error, "errno", None) or 0
                cause = os.strerror(code) if code > 0 else "no such host"
                message = f"Cannot listen on {host}:{port}: {cause}"
                raise StaylineError("cannot_listen", message) from None
            bound_host, bound_port, *_ = runner.addresses[0]
            running.address = URL.build(host=bound_host, port=bound_port).raw_authority
            running._is_local = _is_loopback(running.address)
            if not running._is_local:
                _log.warning(
                    "whoever can reach %s can use the gateways through it", running.address
                )
            yield running
        finally:
            await running._hang_up()
            await runner.cleanup()


def _prefix(gateway: URL) -> str:
    return gateway.raw_path.rstrip("/").removesuffix("/realtime").removesuffix("/v1")


def _no_protocols(request: web.Request) -> dict[str, str]:
    """aiohttp would log the subprotocols that it does not know, and one may hold a key."""
    return {k: v for k, v in request.headers.items() if k.lower() != "sec-websocket-protocol"}


def _is_loopback(authority: str) -> bool:
    with suppress(ValueError):
        host = URL(f"//{authority}").host or ""
        return f".{host}".endswith(".localhost") or ipaddress.ip_address(host).is_loopback
    return False


def _error(status: int, error: StaylineError) -> web.Response:
    body = {"error": msgspec.to_builtins(error.to_info()) | {"param": None}}
    return web.json_response(body, status=status)
