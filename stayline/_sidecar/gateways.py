"""Sends an app's requests on to a gateway that answers, and keeps the gateway's refusals whole."""

import asyncio
from collections.abc import Awaitable, Mapping, Sequence
from contextlib import suppress
from typing import TypeVar

import aiohttp
import msgspec
from aiohttp import hdrs, web
from multidict import CIMultiDict
from yarl import URL

from stayline import events
from stayline._conversation import Capabilities
from stayline._dialer import TRY_ANOTHER, Dialer, Greeting
from stayline._errors import ConnectionFailed, ErrorInfo, StaylineError

_T = TypeVar("_T")

_NOT_FORWARDED = (
    *("connection", "content-length", "expect", "host", "keep-alive", "proxy-", "sec-websocket-"),
    *("te", "trailer", "transfer-encoding", "upgrade"),
)
# A proxy's answers when it has no gateway, and a gateway's when it cannot serve anyone.
_UNAVAILABLE = (408, 502, 503, 504)
_BODY_TIMEOUT = 30


def forwarded(headers: Mapping[str, str]) -> CIMultiDict[str]:
    """Return the headers that are not about one connection."""
    prefixes = tuple(name for name in _NOT_FORWARDED if name.endswith("-"))
    return CIMultiDict(
        (name, value)
        for name, value in headers.items()
        if not (name.lower() in _NOT_FORWARDED or name.lower().startswith(prefixes))
    )


class _ErrorBody(msgspec.Struct):
    error: ErrorInfo


class Refusal(StaylineError):
    """An HTTP error from a gateway. `response` repeats it for the app."""

    def __init__(self, reply: aiohttp.ClientResponse, body: bytes) -> None:
        code, message = "connection_failed", f"The gateway answered HTTP {reply.status}"
        with suppress(msgspec.DecodeError):
            error = msgspec.json.decode(body, type=_ErrorBody).error
            code, message = error.code, error.message
        super().__init__(
            code, message, retryable=reply.status in _UNAVAILABLE or code in TRY_ANOTHER
        )
        self.response = web.Response(
            status=reply.status, body=body, headers=forwarded(reply.headers)
        )


async def raise_refusal(reply: aiohttp.ClientResponse) -> None:
    if reply.status >= 400:
        raise Refusal(reply, await reply.read())


async def while_alive(
    http: aiohttp.ClientSession, url: URL, request: Awaitable[_T], link_timeout: float
) -> _T:
    """Wait for a gateway's reply, or raise `TimeoutError` once that gateway answers nothing.

    A reply may rightly take long, because a new call waits for a free slot.
    """
    task = asyncio.ensure_future(request)
    try:
        while not (await asyncio.wait([task], timeout=link_timeout / 2))[0]:
            async with asyncio.timeout(link_timeout / 2):
                probe = http.head(url.origin(), raise_for_status=False, allow_redirects=False)
                (await probe).close()
        return task.result()
    finally:
        task.cancel()


async def forward_request(
    http: aiohttp.ClientSession, urls: Sequence[URL], request: web.Request, link_timeout: float
) -> web.Response:
    """Pass a REST request on. Repeating any of the gateway's requests is harmless."""
    try:
        async with asyncio.timeout(_BODY_TIMEOUT):
            body, headers = await request.read(), forwarded(request.headers)
    except (ConnectionError, TimeoutError):
        raise StaylineError("bad_event", "The request's body did not arrive whole") from None

    async def ask(url: URL) -> web.Response:
        async with http.request(
            request.method, url, data=body, headers=headers, allow_redirects=False
        ) as reply:
            content = await reply.read()
            return web.Response(status=reply.status, body=content, headers=forwarded(reply.headers))

    failures, refusal = [], None
    for url in urls:
        try:
            return await while_alive(http, url, ask(url), link_timeout)
        except Refusal as error:
            if not (refusal := error).retryable:
                raise
        except (aiohttp.ClientError, OSError) as error:
            failures.append(f"{url.origin()} did not answer: {type(error).__name__}")
    raise refusal or ConnectionFailed("connection_failed", "; ".join(failures), retryable=True)


class _Session(msgspec.Struct):
    id: str


class _Greeting(msgspec.Struct):
    session: _Session
    resume_token: str
    max_event_size: int | None = None
    last_received_client_event_seq: int = 0


class GaDialer(Dialer):
    """Opens and resumes a session in the GA dialect, where the upgrade's query says which."""

    def __init__(
        self,
        http: aiohttp.ClientSession,
        urls: Sequence[URL],
        link_timeout: float,
        request: web.Request,
    ) -> None:
        super().__init__(http, urls, link_timeout)
        self.greeting = ""
        """The latest greeting, as the gateway sent it."""
        self.refusal: Refusal | None = None
        self._headers = forwarded(request.headers)
        offered = ",".join(request.headers.getall(hdrs.SEC_WEBSOCKET_PROTOCOL, ()))
        self._protocols = [name.strip() for name in offered.split(",") if name.strip()]

    async def _connect(
        self, url: URL, first: events.ClientEvent | None
    ) -> aiohttp.ClientWebSocketResponse:
        options = {"headers": self._headers, "protocols": self._protocols}
        try:
            if not isinstance(first, events.SessionResume):
                upgrade = self._upgrade(url, **options)
                return await while_alive(self._http, url, upgrade, self._link_timeout)
            resume = url.update_query(
                session_id=first.session_id,
                resume_token=first.resume_token,
                last_received_server_event_seq=first.last_received_server_event_seq,
            )
            async with asyncio.timeout(self._link_timeout):
                return await self._upgrade(resume, **options)
        except Refusal as refusal:
            self.refusal = refusal
            raise (
                self._failure(f"refused: {refusal.message}") if refusal.retryable else refusal
            ) from None

    async def _greet(
        self, socket: aiohttp.ClientWebSocketResponse, first: events.ClientEvent | None
    ) -> Greeting:
        message = await socket.receive()
        if message.type is not aiohttp.WSMsgType.TEXT:
            raise self._failure("closed the connection")
        self.greeting, read = message.data, msgspec.json.decode(message.data, type=_Greeting)
        # A GA session's settings have another form, and a resume needs only the id.
        id = read.session.id
        return events.SessionResumed(
            session_id=id,
            session=events.SessionInfo(id=id, object="", capabilities=Capabilities()),
            resume_token=read.resume_token,
            attachment_generation=0,
            last_received_client_event_seq=read.last_received_client_event_seq,
            max_event_size=read.max_event_size,
        )
