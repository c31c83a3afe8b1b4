"""Joins an app's socket to a session, and keeps that socket open while the session resumes."""

import asyncio
import logging
import secrets
from contextlib import suppress

import msgspec
from aiohttp import ClientWebSocketResponse, WSCloseCode, WSMsgType, web

from stayline import events
from stayline._dialer import Greeting
from stayline._errors import StaylineError
from stayline._sidecar.gateways import GaDialer
from stayline._sidecar.upstream import Closed, Forwarded, Upstream

_log = logging.getLogger("stayline.sidecar")

_CLOSE_TIMEOUT = 1.0
_HANG_UP_POLL = 0.1


class _Envelope(msgspec.Struct):
    type: str
    event_id: str | None = None
    client_event_seq: msgspec.Raw = msgspec.Raw()


_read_envelope = msgspec.json.Decoder(_Envelope).decode


class ForwardedCall:
    def __init__(self, request: web.Request, dialer: GaDialer, resume_timeout: float) -> None:
        self._request = request
        self._dialer = dialer
        self._resume_timeout = resume_timeout
        self._hung_up = asyncio.Event()

    async def run(self) -> web.WebSocketResponse:
        """Serve the call until it ends. Raises before the upgrade if no gateway accepts it."""
        socket, greeting = await self._open()
        is_backend = "call_id" in self._request.query
        upstream = Upstream(self._dialer, greeting, self._resume_timeout, is_backend=is_backend)
        app = web.WebSocketResponse(
            protocols=[socket.protocol] if socket.protocol else [],
            max_msg_size=2 * events.MAX_EVENT_BYTES,
            compress=False,
            timeout=_CLOSE_TIMEOUT,
        )
        first_event, connection = self._dialer.greeting, asyncio.create_task(upstream.run(socket))
        try:
            with suppress(ConnectionError):
                await app.prepare(self._request)
                await app.send_str(first_event)
                await self._forward_both_ways(upstream, app)
            # Nobody else could resume the session, so even a broken socket is a hang-up.
            upstream.hang_up()
            await _close(app, upstream)
            await asyncio.wait([connection], timeout=self._resume_timeout)
        finally:
            connection.cancel()
        return app

    async def _open(self) -> tuple[ClientWebSocketResponse, Greeting]:
        """Open the session, unless the app gives up while the session waits for a slot."""
        opening = asyncio.create_task(self._dialer.open(None))
        try:
            while not (await asyncio.wait([opening], timeout=_HANG_UP_POLL))[0]:
                if self._request.transport is None or self._hung_up.is_set():
                    raise StaylineError("session_closed", "The call was given up", retryable=True)
            return opening.result()
        finally:
            opening.cancel()

    def hang_up(self) -> None:
        self._hung_up.set()

    async def _forward_both_ways(self, upstream: Upstream, app: web.WebSocketResponse) -> None:
        jobs = (self._from_app(upstream, app), _to_app(upstream, app), self._hung_up.wait())
        tasks = [asyncio.create_task(job) for job in jobs]
        try:
            done, _ = await asyncio.wait(tasks, return_when="FIRST_COMPLETED")
        finally:
            for task in tasks:
                task.cancel()
        # aiohttp waits for the reply to a close only if nothing else is reading the socket.
        await asyncio.wait(tasks)
        for task in done:
            task.result()

    async def _from_app(self, upstream: Upstream, app: web.WebSocketResponse) -> None:
        async for message in app:
            envelope = _Envelope("")
            try:
                if message.type is WSMsgType.BINARY:
                    raise StaylineError("bad_event", "Send JSON in text frames")
                if message.type is WSMsgType.TEXT:
                    envelope = _envelope_of(message.data)
                    await _forward(upstream, envelope, message.data)
            except StaylineError as error:
                if upstream.end_cause is None:
                    await _send_error(app, error, envelope.event_id)


async def _to_app(upstream: Upstream, app: web.WebSocketResponse) -> None:
    while (event := await upstream.receive()) is not None:
        if isinstance(event, Forwarded):
            await app.send_str(event.text)


async def _close(app: web.WebSocketResponse, upstream: Upstream) -> None:
    if app.closed or not app.prepared:
        return
    if upstream.end_cause is None:
        await app.close(code=WSCloseCode.GOING_AWAY, message=b"sidecar_stopped")
    elif isinstance(end := upstream.failure(), Closed):
        await app.close(code=end.close_code, message=end.code.encode())
    else:
        _log.warning("could not resume %s: %s", upstream.session.id, end)
        with suppress(ConnectionError):
            await _send_error(app, end, None)
        await app.close(code=WSCloseCode.INTERNAL_ERROR, message=end.code.encode()[:123])


def _envelope_of(text: str) -> _Envelope:
    try:
        return _read_envelope(text)
    except (msgspec.DecodeError, RecursionError):
        # This raises the error that a gateway would have sent.
        events.decode_client_event(text)
        raise StaylineError("invalid_json", "JSON is nested too deeply") from None


async def _forward(upstream: Upstream, envelope: _Envelope, text: str) -> None:
    if envelope.type == "session.heartbeat":
        upstream.send_heartbeat()
    elif envelope.type in ("session.event_ack", "session.resume") or envelope.client_event_seq:
        raise StaylineError("bad_event", "The sidecar numbers, acknowledges and resumes by itself")
    else:
        await upstream.send(text.encode())


async def _send_error(
    app: web.WebSocketResponse, error: StaylineError, event_id: str | None
) -> None:
    info = error.to_info(event_id and event_id[:128])
    event = events.Error(event_id=f"evt_{secrets.token_hex(8)}", error=info)
    await app.send_frame(msgspec.json.encode(event), WSMsgType.TEXT)
