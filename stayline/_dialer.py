"""Connects to a gateway that will open or resume a session."""

import asyncio
import random
from collections.abc import Sequence
from typing import Any

import aiohttp
import msgspec
from yarl import URL

from stayline import events
from stayline._errors import ConnectionFailed, EventGap, StaylineError

Greeting = events.SessionCreated | events.SessionResumed

_SCHEMES = {"ws": "ws", "wss": "wss", "http": "ws", "https": "wss"}
_MIN_BACKOFF, _MAX_BACKOFF = 0.05, 1.0
# These error codes concern one gateway and not the session, so another gateway may succeed.
TRY_ANOTHER = ("redis_unavailable", "gateway_draining", "gateway_overloaded", "resume_raced")
_HTTP_ERRORS = {
    401: ("invalid_api_key", "The API key is missing or was not accepted"),
    403: ("forbidden", "The gateway does not serve this host name or origin"),
}


def gateway_url(address: str) -> URL:
    try:
        url = URL(address)
        url = url.with_scheme(_SCHEMES[url.scheme])
        if not url.host:
            raise ValueError(address)
    except (KeyError, ValueError):
        raise StaylineError(
            "invalid_url", "A gateway's URL looks like ws://HOST:PORT or wss://HOST"
        ) from None
    return url


def realtime_url(address: str, model: str | None) -> URL:
    if (url := gateway_url(address)).path == "/":
        url = url.with_path("/v1/realtime", keep_query=True)
    return url.update_query({"duplex": "1"} | ({"model": model} if model else {}))


class Dialer:
    def __init__(self, http: aiohttp.ClientSession, urls: Sequence[URL], link_timeout: float):
        self._http = http
        self._urls = urls
        self._link_timeout = link_timeout
        self._current = -1
        self.had_failures = False
        """Whether the last resume gave up on a gateway, which may still act on the request."""

    @property
    def gateway(self) -> str:
        """The origin of the gateway that was tried last, without any credentials in its URL."""
        return str(self._urls[self._current].origin())

    async def open(
        self, first: events.SessionUpdate | None
    ) -> tuple[aiohttp.ClientWebSocketResponse, Greeting]:
        """Try each gateway once. There is no reply timeout: the session may queue for a slot."""
        failures = []
        for _ in self._urls:
            try:
                return await self._dial_next(first, reply_timeout=None)
            except ConnectionFailed as failure:
                failures.append(failure.message)
        raise ConnectionFailed("connection_failed", "; ".join(failures), retryable=True)

    async def resume(
        self, request: events.SessionResume, timeout: float
    ) -> tuple[aiohttp.ClientWebSocketResponse, Greeting]:
        """Try the gateways in turn until `timeout`, starting after the gateway that failed."""
        loop = asyncio.get_running_loop()
        deadline, backoff = loop.time() + timeout, _MIN_BACKOFF
        self.had_failures = False
        while True:
            for _ in self._urls:
                try:
                    return await self._dial_next(request, reply_timeout=self._link_timeout)
                except ConnectionFailed as failure:
                    self.had_failures = True
                    if loop.time() >= deadline:
                        message = f"Could not resume within {timeout:g} s. {failure.message}"
                        raise ConnectionFailed(failure.code, message, retryable=True) from None
            await asyncio.sleep(random.uniform(backoff / 2, backoff))
            backoff = min(backoff * 2, _MAX_BACKOFF)

    async def _dial_next(
        self, first: events.ClientEvent | None, reply_timeout: float | None
    ) -> tuple[aiohttp.ClientWebSocketResponse, Greeting]:
        self._current = (self._current + 1) % len(self._urls)
        socket = None
        try:
            try:
                socket = await self._connect(self._urls[self._current], first)
                async with asyncio.timeout(reply_timeout):
                    return socket, await self._greet(socket, first)
            except aiohttp.WSServerHandshakeError as error:
                if error.status in _HTTP_ERRORS:
                    raise StaylineError(*_HTTP_ERRORS[error.status]) from None
                raise self._failure(f"answered HTTP {error.status}") from None
            except aiohttp.ClientConnectorError as error:
                raise self._failure(f"cannot be reached: {error.os_error}") from None
            except (aiohttp.ClientError, OSError, msgspec.DecodeError) as error:
                raise self._failure(f"did not answer: {type(error).__name__}") from None
        except BaseException:
            if socket is not None:
                await close_socket(socket)
            raise

    async def _connect(
        self, url: URL, first: events.ClientEvent | None
    ) -> aiohttp.ClientWebSocketResponse:
        async with asyncio.timeout(self._link_timeout):
            return await self._upgrade(url.update_query(binary_audio="1"))

    async def _upgrade(self, url: URL, **options: Any) -> aiohttp.ClientWebSocketResponse:
        # aiohttp pings after `heartbeat`, and waits half as long for the pong.
        heartbeat = self._link_timeout / 1.5
        socket: aiohttp.ClientWebSocketResponse = await self._http.ws_connect(
            url, heartbeat=heartbeat, max_msg_size=0, **options
        )
        return socket

    async def _greet(
        self, socket: aiohttp.ClientWebSocketResponse, first: events.ClientEvent | None
    ) -> Greeting:
        await socket.send_frame(msgspec.json.encode(first), aiohttp.WSMsgType.TEXT)
        async for message in socket:
            if message.type is not aiohttp.WSMsgType.TEXT:
                continue
            match events.decode_server_event(message.data):
                case events.SessionCreated() | events.SessionResumed() as greeting:
                    return greeting
                case events.ResyncRequired(reason=reason):
                    raise EventGap(reason, "The server no longer stores the missed events")
                case events.Error(error=error) if error.code in TRY_ANOTHER:
                    raise self._failure(f"refused: {error.message}")
                case events.Error(error=error):
                    raise StaylineError.from_info(error)
        raise self._failure("closed the connection")

    def _failure(self, problem: str) -> ConnectionFailed:
        return ConnectionFailed("connection_failed", f"{self.gateway} {problem}", retryable=True)


async def close_socket(socket: aiohttp.ClientWebSocketResponse) -> None:
    """Close a socket without waiting for a peer that may be gone, and without hanging up."""
    try:
        async with asyncio.timeout(0):
            await socket.close(code=aiohttp.WSCloseCode.SERVICE_RESTART)
    except TimeoutError:
        pass
