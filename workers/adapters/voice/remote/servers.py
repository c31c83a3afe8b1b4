"""Sends a stage's requests to its servers, with timeouts, bounded retries and fallbacks."""

import asyncio
import hashlib
import random
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import partial
from typing import Any, TypeVar

import aiohttp
import structlog
from prometheus_client import Counter

from stayline.engine.metrics import FIRST_OUTPUT_SECONDS
from workers.adapters.voice.options import Options, ServerOptions, StageName
from workers.adapters.voice.remote.breaker import CircuitBreaker
from workers.adapters.voice.remote.failures import (
    RequestFailed,
    ServersFailed,
    error_message,
    http_failure,
)
from workers.adapters.voice.remote.request import Request, Server
from workers.adapters.voice.stages import BrokenStream, Stage

_log = structlog.get_logger()

_T = TypeVar("_T")

_FAILURES = Counter(
    "stayline_stage_server_failures_total", "Requests that a server failed", ["stage", "server"]
)

_FIRST_OUTPUT_TIMEOUT, _TIMEOUT = 5.0, 10.0
# A server may load its model on the first request.
_WARM_UP_TIMEOUT = 30.0
_FIRST_BACKOFF, _MAX_BACKOFF = 0.2, 2.0
_MAX_ADJUSTMENTS = 24
# Longer than most turns, so that the next turn needs no new connection.
_KEEP_ALIVE_SECONDS = 60


class RemoteStage(Stage):
    """The HTTP client of one stage. `new_test` makes a small request that every server accepts."""

    def __init__(
        self, stage: StageName, options: Options, new_test: Callable[[], Request[Any]]
    ) -> None:
        self._stage = stage
        self._new_test = new_test
        self._retries = options.retries
        self._timeout = options.timeout or _TIMEOUT
        self._first_timeout = (
            options.first_output_timeout or options.timeout or _FIRST_OUTPUT_TIMEOUT
        )
        self._breakers = {
            server: CircuitBreaker(
                stage, server.origin, partial(self._test, server, self._first_timeout)
            )
            for server in _servers(stage, options)
        }
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS),
            timeout=aiohttp.ClientTimeout(),
            read_bufsize=2**20,
        )

    async def warm_up(self) -> None:
        """Raise if no server works, or if any server's answer shows that an option is wrong."""
        timeout = max(self._first_timeout, _WARM_UP_TIMEOUT)
        results = await asyncio.gather(*(self._test(server, timeout) for server in self._breakers))
        failures = {s: f for s, f in zip(self._breakers, results, strict=True) if f is not None}
        for server, failure in sorted(failures.items(), key=lambda pair: pair[1].retryable):
            if not failure.retryable or len(failures) == len(results):
                raise ServersFailed(self._stage, server.origin, failure)
            self._breakers[server].note_test(failure)
            self._breakers[server].note_failure()

    async def stop(self) -> int:
        for breaker in self._breakers.values():
            await breaker.stop()
        await self._http.close()
        return 0

    def forget(self, session_id: str) -> None:
        for server in self._breakers:
            server.adjustments.pop(session_id, None)

    async def send(self, request: Request[_T], prefer: Server | None = None) -> AsyncGenerator[_T]:
        """Yield the output of the first server that works. Closing disconnects, to stop the model.

        Each server gets one attempt. Retries follow only while the caller has not waited long.
        """
        queue, started = deque(self._usable(request.session_id, prefer)), time.monotonic()
        server, failure = next(iter(self._breakers)), RequestFailed("is down", retryable=True)
        count, has_output = len(queue), False
        for attempt in range(max(self._retries + 1, count)):
            delay = max(
                _FIRST_BACKOFF * 2 ** (attempt - count) * random.uniform(0.5, 1), failure.delay
            )
            if not queue or (
                attempt >= count and time.monotonic() - started >= self._first_timeout
            ):
                break
            if attempt >= count:
                await asyncio.sleep(min(delay, _MAX_BACKOFF))
            server = queue.popleft()
            try:
                async with aclosing(self._ask(server, request, self._first_timeout)) as outputs:
                    async for output in outputs:
                        if not has_output:
                            waited, has_output = time.monotonic() - started, True
                            FIRST_OUTPUT_SECONDS.labels(self._stage).observe(waited)
                        yield output
                return
            except RequestFailed as error:
                self._note_failure(server, request, failure := error)
            if has_output:
                break
            if failure.is_refusal:
                # A replica would refuse the request too.
                queue = deque(other for other in queue if other.is_fallback)
            elif failure.retryable and not failure.is_timeout:
                queue.append(server)
        failed = ServersFailed(self._stage, server.origin, failure)
        if has_output and (failure.retryable or count > 1):
            raise BrokenStream(failed.code, failed.message, retryable=True)
        raise failed

    def _usable(self, session_id: str, prefer: Server | None) -> list[Server]:
        """Order the servers. A session tries the same replica first on any worker."""

        def rank(server: Server) -> tuple[bool, bool, bool, bytes]:
            digest = hashlib.sha256(f"{session_id}{server.url}".encode()).digest()
            place = b"" if server.is_fallback else digest
            return server is not prefer, breakers[server].is_testing, server.is_fallback, place

        breakers = self._breakers
        closed = [server for server, breaker in breakers.items() if breaker.failure is None]
        # If every breaker is open, it costs the caller little to try the servers that fail quickly.
        quick = [
            s
            for s, breaker in breakers.items()
            if breaker.failure and not breaker.failure.is_timeout
        ]
        return sorted(closed or quick, key=rank)

    def _note_failure(self, server: Server, request: Request[Any], failure: RequestFailed) -> None:
        _FAILURES.labels(self._stage, server.origin).inc()
        _log.warning(
            "stage failed",
            session=request.session_id,
            stage=self._stage,
            server=server.origin,
            cause=failure.reason,
            detail=failure.detail,
        )
        if not failure.is_refusal:
            self._breakers[server].note_failure()

    async def _test(self, server: Server, timeout: float) -> RequestFailed | None:
        try:
            async for _ in self._ask(server, self._new_test(), timeout):
                pass
        except RequestFailed as failure:
            return failure
        return None

    async def _ask(
        self, server: Server, request: Request[_T], timeout: float
    ) -> AsyncGenerator[_T]:
        """Send the request to one server, and again each time that a refusal changes it."""
        request.begin(server)
        for adjustments_left in range(_MAX_ADJUSTMENTS, -1, -1):
            has_output = False
            try:
                async with aclosing(self._post(server, request, timeout)) as outputs:
                    async for output in outputs:
                        if not has_output:
                            has_output = True
                            request.accepted()
                        yield output
                if not has_output:
                    request.accepted()
                return
            except RequestFailed as failure:
                for header in server.headers.values():
                    failure.detail = failure.detail.replace(header.removeprefix("Bearer "), "***")
                if has_output or not adjustments_left or not request.adjust(failure):
                    raise

    async def _open(self, server: Server, request: Request[Any]) -> aiohttp.ClientResponse:
        url = (server.url / request.path).with_query(server.url.query)
        post = partial(self._http.post, url, allow_redirects=False, headers=server.headers)
        try:
            return await post(**request.arguments())
        except aiohttp.ClientConnectorError:
            raise
        except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError):
            # The server may just have closed an idle connection. uvicorn does so after every 500.
            return await post(**request.arguments())

    async def _post(self, server: Server, request: Request[_T], first: float) -> AsyncGenerator[_T]:
        timeout = first + request.extra_seconds
        deadline = asyncio.get_running_loop().time() + timeout
        try:
            async with asyncio.timeout_at(deadline):
                response = await self._open(server, request)
            async with response:
                async with asyncio.timeout_at(deadline):
                    if response.status != 200:
                        raise await http_failure(response)
                    outputs = request.read(response)
                    output = await anext(outputs)
                timeout = self._timeout
                while True:
                    yield output
                    async with asyncio.timeout(timeout):
                        output = await anext(outputs)
        except StopAsyncIteration:
            return
        except TimeoutError:
            reason = f"sent nothing for {timeout:.3g} s"
            raise RequestFailed(reason, retryable=True, is_timeout=True) from None
        except (aiohttp.ClientError, OSError) as error:
            reason = (
                "cannot be reached" if isinstance(error, OSError) else "closed the stream early"
            )
            # Some of these errors quote the URL, whose query may contain a credential.
            raise RequestFailed(reason, type(error).__name__, retryable=True) from None
        except (ValueError, RecursionError, aiohttp.http.HttpProcessingError) as error:
            raise RequestFailed("sent an invalid answer", error_message(error)) from None


def _servers(stage: StageName, options: Options) -> list[Server]:
    def replica(url: str) -> ServerOptions:
        return ServerOptions(
            url=url,
            model=getattr(options, stage),
            key_env=getattr(options, f"{stage}_key_env"),
            voice=options.tts_voice,
            extra=getattr(options, f"{stage}_extra"),
        )

    urls, fallbacks = getattr(options, f"{stage}_url"), getattr(options, f"{stage}_fallbacks")
    return [
        *(Server(f"{stage}_url", replica(url), is_fallback=False) for url in urls.split(",")),
        *(Server(f"{stage}_fallbacks: url", each, is_fallback=True) for each in fallbacks),
    ]
