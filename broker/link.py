"""Connections to Redis that never retry by themselves and never hand over a stale reply."""

import asyncio
import random
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any, Protocol
from urllib.parse import urlsplit

import anyio
import hiredis
from redis import exceptions
from redis.asyncio.connection import AbstractConnection, Connection, parse_url

from broker.metrics import REDIS_FAILURES
from stayline import StaylineError

Command = Sequence[str | bytes | int]

_pack: Callable[[Any], bytes] = hiredis.pack_command

_REPLY_TIMEOUT = 3.0
_SLOWEST_BYTES_PER_SECOND = 2**20
_PIPELINE_DEPTH = 128
_PASSING_ERRORS = (
    exceptions.ReadOnlyError,
    exceptions.TryAgainError,
    exceptions.ClusterDownError,
)


class Unavailable(StaylineError):
    """Redis gave no answer, or cannot serve just now. The call may or may not have landed."""

    def __init__(self, message: str, code: str = "redis_unavailable") -> None:
        super().__init__(code, message, retryable=True)


class Caller(Protocol):
    async def call(self, command: Command) -> Any: ...


class Endpoint:
    """Where Redis is. Its text form holds no password."""

    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
            self._options: dict[str, Any] = dict(parse_url(url))
            self._kind = self._options.pop("connection_class", Connection)
            self.connection()
        except (ValueError, TypeError, exceptions.RedisError):
            # The parser's own message may quote a piece of the password.
            raise StaylineError(
                "invalid_url",
                "A Redis URL looks like redis://[[USER]:PASSWORD@]HOST[:PORT][/DB], rediss://... "
                "or unix:///PATH, with special characters percent-encoded",
            ) from None
        if "@" in parts.fragment + parts.query or (parts.netloc and "@" in parts.path):
            raise StaylineError(
                "invalid_url", "Percent-encode the '/', '?' or '#' in the Redis URL's password"
            )
        self._text = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"

    def connection(self) -> AbstractConnection:
        # One protocol gives one shape of reply. Links keep their own time.
        fixed = {"protocol": 2, "socket_timeout": None, "decode_responses": False}
        connection: AbstractConnection = self._kind(**self._options | fixed)
        return connection

    def __str__(self) -> str:
        return self._text


class Link:
    """One connection, for one task at a time. Any failure or cancellation closes it."""

    def __init__(self, endpoint: Endpoint, name: str, timeout: float = _REPLY_TIMEOUT) -> None:
        self._endpoint = endpoint
        self._connection = endpoint.connection()
        self._timeout = timeout
        self._failures = REDIS_FAILURES.labels(name)

    async def __aenter__(self) -> "Link":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._connection.disconnect(nowait=True)

    async def call(self, command: Command) -> Any:
        (reply,) = await self.pipeline([command])
        return checked(reply)

    async def pipeline(self, commands: Sequence[Command], *, blocks_for: float = 0) -> list[Any]:
        """Send commands together. An error reply stands in its command's place."""
        connection = self._connection
        # redis-py would first encode each argument in Python, and a batch has hundreds.
        packed = b"".join(map(_pack, map(tuple, commands)))
        allowed = self._timeout + blocks_for + len(packed) / _SLOWEST_BYTES_PER_SECOND
        replies: list[Any] = []
        try:
            async with asyncio.timeout(allowed):
                if not connection.is_connected:
                    await connection.connect()  # type: ignore[no-untyped-call]
                await connection.send_packed_command(packed, check_health=False)
                for _ in commands:
                    try:
                        replies.append(await connection.read_response())
                    except exceptions.ResponseError as error:
                        replies.append(error)
        except BaseException as error:
            await connection.disconnect(nowait=True)
            if not isinstance(error, exceptions.RedisError | OSError):
                raise
            self._failures.inc()
            cause = str(error) or f"no answer in {allowed:.1f} s"
            raise Unavailable(f"Cannot use Redis at {self._endpoint}: {cause}") from None
        return replies

    async def is_quiet_for(self, seconds: float) -> bool:
        """For a subscriber: false as soon as a message comes or the connection closes."""
        try:
            return await self._connection.read_response(timeout=seconds) is None
        except (exceptions.RedisError, OSError):
            return False


class SharedLink:
    """A link for many tasks. Their calls are pipelined, and reach Redis in the order made."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._waiting: deque[tuple[Command, asyncio.Future[Any]]] = deque()
        self._work = asyncio.Event()

    async def call(self, command: Command) -> Any:
        reply: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._waiting.append((command, reply))
        self._work.set()
        return checked(await reply)

    async def run(self) -> None:
        while True:
            await self._work.wait()
            count = min(len(self._waiting), _PIPELINE_DEPTH)
            taken = [self._waiting.popleft() for _ in range(count)]
            if not self._waiting:
                self._work.clear()
            if calls := [(command, future) for command, future in taken if not future.done()]:
                await self._send(calls)

    async def _send(self, calls: list[tuple[Command, asyncio.Future[Any]]]) -> None:
        try:
            replies = await self._link.pipeline([command for command, _ in calls])
        except Unavailable as error:
            replies = [Unavailable(error.message) for _ in calls]
        for (_, future), reply in zip(calls, replies, strict=True):
            # A caller that was cancelled meanwhile has its reply read and thrown away.
            if not future.done():
                future.set_result(reply)


@asynccontextmanager
async def shared_link(endpoint: Endpoint, name: str) -> AsyncIterator[SharedLink]:
    async with Link(endpoint, name) as link:
        shared = SharedLink(link)
        # A plain task, since a task group would wrap the caller's own exceptions in a group.
        pump = asyncio.create_task(shared.run())
        try:
            yield shared
        finally:
            pump.cancel()
            with anyio.CancelScope(shield=True):
                await asyncio.wait([pump])


def checked(reply: Any) -> Any:
    """Raise an error reply as what it means to a caller."""
    if not isinstance(reply, Exception):
        return reply
    if isinstance(reply, Unavailable | exceptions.NoScriptError):
        raise reply
    if isinstance(reply, exceptions.OutOfMemoryError):
        raise Unavailable("Redis is out of memory", code="resource_exhausted")
    if isinstance(reply, _PASSING_ERRORS) or str(reply).startswith("BUSY"):
        raise Unavailable(f"Redis cannot serve just now: {reply}")
    raise StaylineError("internal_error", f"Redis refused a command: {reply}")


class Backoff:
    """Pauses between attempts: almost none at first, then up to half a second, with jitter."""

    def __init__(self) -> None:
        self._pause = 0.005

    async def wait(self) -> None:
        await asyncio.sleep(random.uniform(self._pause / 2, self._pause))
        self._pause = min(self._pause * 2, 0.5)
