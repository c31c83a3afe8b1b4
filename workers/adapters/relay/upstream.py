"""One socket to the upstream server, which is one session there."""

import asyncio
from contextlib import suppress
from typing import NamedTuple

import aiohttp
import msgspec
from yarl import URL

from workers.adapters.relay.wire import Dialect, Event, Problem

_decode = msgspec.json.Decoder(Event).decode

OPTIONAL = "optional"
"""The `event_id` of a command whose rejection does no harm."""

_MOST_UNREAD = 256
_ACK_EVENTS, _ACK_BYTES = 32, 256 * 1024
_LARGEST_EVENT = 64 * 2**20
_GOODBYE_TIMEOUT = 2.0
_BUSY = ("resource_exhausted", "rate_limit_exceeded", "concurrency_limit_exceeded")
_ENDINGS = ("session.closed", "session.expired")
_HARMLESS = ("response_not_active", "response_cancel_not_active")


class Lost(Exception):
    """The upstream session is of no more use. If that is `passing`, a new one may work."""

    def __init__(self, problem: str, *, passing: bool = True, busy: bool = False) -> None:
        self.problem = problem
        self.passing = passing
        self.busy = busy


class Address(NamedTuple):
    http: aiohttp.ClientSession
    url: URL
    dialect: Dialect
    timeout: float

    async def dial(self) -> aiohttp.ClientWebSocketResponse:
        if self.http.closed:
            raise Lost("is no longer in use", passing=False)
        try:
            async with asyncio.timeout(self.timeout):
                return await self.http.ws_connect(
                    self.url, heartbeat=self.timeout / 3, max_msg_size=_LARGEST_EVENT
                )
        except aiohttp.WSServerHandshakeError as error:
            busy = error.status in (429, 503)
            passing = busy or error.status >= 500
            raise Lost(f"answered HTTP {error.status}", passing=passing, busy=busy) from None
        except (aiohttp.ClientError, OSError):
            raise Lost("cannot be reached") from None


class Upstream:
    def __init__(self, address: Address, socket: aiohttp.ClientWebSocketResponse) -> None:
        self.is_lost = False
        self._address = address
        self._socket = socket
        self._events: asyncio.Queue[Event | Lost] = asyncio.Queue(_MOST_UNREAD)
        self._greeting: Event | None = None
        self._cursor = 0
        self._reading = asyncio.create_task(self._read())

    async def send(self, type: str, **fields: object) -> None:
        try:
            async with asyncio.timeout(self._address.timeout):
                await _send(self._socket, type, **fields)
        except (aiohttp.ClientError, OSError):
            raise Lost("closed the connection") from None

    async def next(self, *, patiently: bool = False) -> Event:
        """Raises `Lost` for an error too, since the two conversations may differ from then on."""
        try:
            async with asyncio.timeout(None if patiently else self._address.timeout):
                event = await self._events.get()
        except TimeoutError:
            raise Lost(f"was silent for {self._address.timeout:g} s") from None
        if isinstance(event, Lost):
            raise event
        return event

    async def _read(self) -> None:
        try:
            await self._read_events()
            lost = Lost("closed the connection")
        except Lost as error:
            lost = error
        except (msgspec.DecodeError, UnicodeError) as error:
            lost = Lost(f"sent an event that cannot be read: {error}", passing=False)
        except (aiohttp.ClientError, OSError):
            lost = Lost("closed the connection")
        self.is_lost = True
        await self._events.put(lost)

    async def _read_events(self) -> None:
        acked = unacked_bytes = 0
        async for message in self._socket:
            if message.type is not aiohttp.WSMsgType.TEXT:
                continue
            event = _decode(message.data)
            self._cursor = event.server_event_seq or self._cursor
            unacked_bytes += len(message.data)
            is_due = self._cursor - acked >= _ACK_EVENTS or unacked_bytes >= _ACK_BYTES
            if is_due and self._address.dialect == "duplex":
                acked, unacked_bytes = self._cursor, 0
                await self.send("session.event_ack", server_event_seq=acked)
            if event.type == "session.created":
                self._greeting = event
            elif _is_end(event):
                self._greeting = None
                raise Lost("ended the session")
            elif event.type == "error":
                self._check(event.error)
            else:
                await self._events.put(event)

    def _check(self, error: Problem | str | None) -> None:
        problem = error if isinstance(error, Problem) else Problem(message=error)
        if problem.event_id != OPTIONAL and problem.code not in _HARMLESS:
            busy = problem.code in _BUSY
            # What a server says about a key may quote it.
            words = problem.code if problem.code == "invalid_api_key" else problem.message
            passing = busy or problem.retryable
            raise Lost(f"reported an error: {words}", passing=passing, busy=busy)

    async def close(self) -> None:
        """A duplex server keeps a lost session's slot for a while, and may have only one."""
        self._reading.cancel()
        await asyncio.wait([self._reading])
        greeting = self._greeting if self._address.dialect == "duplex" else None
        with suppress(Lost, aiohttp.ClientError, OSError, msgspec.DecodeError):
            async with asyncio.timeout(_GOODBYE_TIMEOUT):
                if greeting and greeting.session and greeting.resume_token and self._socket.closed:
                    self._socket = await self._address.dial()
                    await _send(
                        self._socket,
                        "session.resume",
                        session_id=greeting.session.id,
                        resume_token=greeting.resume_token,
                        last_received_server_event_seq=self._cursor,
                    )
                if greeting:
                    await _send(self._socket, "response.cancel")
                    await _send(self._socket, "session.close")
                    async for _ in self._socket:
                        pass
        with suppress(TimeoutError):
            async with asyncio.timeout(_GOODBYE_TIMEOUT):
                await self._socket.close()


async def _send(socket: aiohttp.ClientWebSocketResponse, type: str, **fields: object) -> None:
    await socket.send_frame(msgspec.json.encode({"type": type, **fields}), aiohttp.WSMsgType.TEXT)


def _is_end(event: Event) -> bool:
    """The GA dialect has no event for an end, so it comes as an error: Stayline's, or OpenAI's."""
    has_expired = isinstance(event.error, Problem) and event.error.code == "session_expired"
    return event.type in _ENDINGS or event.event_id == "evt_end" or has_expired
