"""The gateway's public routes."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import anyio
import structlog
from aiohttp import WSCloseCode, web
from aiohttp.typedefs import Handler
from anyio.abc import TaskGroup, TaskStatus

from broker import Broker
from broker.concurrency.background_tasks import keep_running
from broker.fleet.members import Ack, Order
from broker.monitoring.metrics import BACKLOG
from broker.schema.member import State
from gateway.auth.access import Access, Caller, offered_protocols
from gateway.auth.keys import Keys
from gateway.http import cors
from gateway.http.errors import json_errors
from gateway.http.pre_auth_limit import PreAuthLimit
from gateway.http.rest import Rest
from gateway.phone.answering import MAX_PHONE_MESSAGE, PhoneCalls
from gateway.phone.connection import PhoneConnection
from gateway.phone.providers import PROVIDERS
from gateway.session.drain import Drain, Served
from gateway.session.handshake import Admission, Handshake, resume_from_query
from gateway.settings import GatewaySettings
from gateway.sideband.calls import Calls
from gateway.sideband.connection import MAX_BACKEND_EVENT, BackendConnection
from gateway.webhooks import WebhookSender
from gateway.websocket.connection import Connection
from gateway.websocket.first_message import Refused, from_first_message
from gateway.websocket.socket import Socket
from stayline import StaylineError

_log = structlog.get_logger()

_YES = frozenset({"1", "true", "yes", "on"})
_NO = frozenset({"0", "false", "no", "off"})

_Route = Callable[[web.Request, Caller], Awaitable[web.StreamResponse]]
_OverSocket = Connection | BackendConnection | PhoneConnection


class Gateway:
    """Serves client sockets and REST calls. Background work runs in the `tasks` group."""

    healthy = True

    def __init__(
        self, broker: Broker, settings: GatewaySettings, tasks: TaskGroup, keys: Keys | None = None
    ) -> None:
        self.pre_auth_limit = PreAuthLimit(settings.max_unauthenticated, settings.handshake_timeout)
        self._access = Access(broker.store, settings, keys)
        rest = Rest(broker.store, self._access, settings.handshake_timeout)
        self._calls = calls = Calls(broker)
        self.app = web.Application(middlewares=[json_errors])
        self.app.add_routes(
            [
                web.get("/v1/realtime", self._authenticated(self._realtime), allow_head=False),
                web.get("/v1/models", self._authenticated(rest.models)),
                web.post("/v1/realtime/client_secrets", self._authenticated(rest.client_secret)),
                web.post(
                    "/v1/realtime/calls/{id:[^/]+}/hangup", self._authenticated(calls.hang_up)
                ),
                web.post(cors.CALLS_PATH, self._authenticated(self._offer)),
                web.options(cors.CALLS_PATH, cors.preflight),
                web.get(
                    f"/v1/phone/{{provider:{'|'.join(PROVIDERS)}}}", self._phone, allow_head=False
                ),
            ]
        )
        self.app.on_response_prepare.append(cors.allow_origins)
        self._broker = broker
        self._settings = settings
        self._tasks = tasks
        self._sockets: dict[anyio.CancelScope, Served | None] = {}
        self._drain = Drain(self._sockets)
        self.drained = self._drain.done
        BACKLOG.labels("client").set_function(
            lambda: sum(one.unsent_bytes for one in self._sockets.values() if one)
        )
        broker.orders.handler = self._obey
        if keys is not None:
            tasks.start_soon(keep_running, keys.watch)
            tasks.start_soon(keep_running, partial(keys.watch_models, broker.store))
        self._on_start_or_end: Callable[[str], None] = lambda session_id: None
        if settings.webhook is not None:
            sender = WebhookSender(broker.store, settings.webhook)
            self._on_start_or_end = sender.look_soon
            tasks.start_soon(keep_running, sender.run)
        self._phone_calls = PhoneCalls(
            broker, self._access, settings, self.pre_auth_limit, self._on_start_or_end
        )

    @property
    def state(self) -> State:
        return "draining" if self._drain.begun else "serving"

    def drain(self, timeout: float | None = None) -> None:
        """Close every socket, then set `drained`. A later call can only shorten the timeout."""
        if not self._drain.begun:
            self._tasks.start_soon(self._drain.run)
        self._drain.finish_within(self._settings.drain_timeout if timeout is None else timeout)
        self._broker.set_state(self.state)

    async def _obey(self, order: Order) -> Ack:
        if order.action != "drain":
            return Ack(ok=False, detail=f"does not know the order {order.action!r}")
        self.drain()
        return Ack(ok=True, detail=await self._drain.report())

    def _authenticated(self, route: _Route) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            caller = await self._access.identify(request)
            self.pre_auth_limit.admit(request)
            return await route(request, caller)

        return handle

    async def _realtime(self, request: web.Request, caller: Caller) -> web.StreamResponse:
        limit = self._settings.max_event_size
        if "call_id" in request.query:
            limit = min(limit, MAX_BACKEND_EVENT)
        socket = Socket(request, offered_protocols(request), limit)
        return await self._serve(request, socket, partial(self._connect, request, socket, caller))

    async def _phone(self, request: web.Request) -> web.StreamResponse:
        socket = Socket(request, [], MAX_PHONE_MESSAGE)
        return await self._serve(
            request, socket, partial(self._phone_calls.answer, request, socket)
        )

    async def _serve(
        self,
        request: web.Request,
        socket: Socket,
        connect: Callable[[], Awaitable[_OverSocket | None]],
    ) -> web.StreamResponse:
        transport = request.transport
        if not socket.can_prepare(request):
            raise StaylineError("not_a_websocket", f"{request.path} is a WebSocket endpoint")
        if self._drain.begun:
            raise _draining_error()
        try:
            with anyio.CancelScope() as scope, suppress(ConnectionError):
                self._sockets[scope] = None
                if (connection := await connect()) is not None:
                    self._sockets[scope] = connection
                    await connection.run(request)
        finally:
            self._sockets[scope] = None
            await socket.close_gracefully(WSCloseCode.SERVICE_RESTART, "resume")
            # A normal close would keep the socket open until the client reads what is buffered.
            if transport is not None and transport.get_write_buffer_size():
                transport.abort()
            del self._sockets[scope]
        if not socket.prepared:
            raise _draining_error()
        return socket

    async def _connect(
        self, request: web.Request, socket: Socket, caller: Caller
    ) -> _OverSocket | None:
        if "call_id" in request.query:
            _check_ga_request(request)
            audio = request.query.get("audio") in _YES
            attachment = await self._calls.attach(request, caller, audio=audio)
            return BackendConnection(socket, attachment, self._broker, self._settings)
        if (admission := await self._admit(request, socket, caller)) is None:
            return None
        return Connection(socket, admission, self._settings, self._on_start_or_end)

    async def _admit(
        self, request: web.Request, socket: Socket, caller: Caller
    ) -> Admission | None:
        """Open or resume a session. Returns `None` if a duplex client left or was refused."""
        query, handshake = request.query, self._handshake(request, caller)
        if (resume := resume_from_query(query)) is not None:
            return await handshake.resume(resume)
        if query.get("duplex") not in _YES and query.get("autostart") not in _NO:
            # Upgrade later: some GA clients retry forever if an upgrade is followed by a close.
            _check_ga_request(request)
            transcribes = query.get("intent") == "transcription"
            return await handshake.open(query.get("model"), "ga", transcribes_only=transcribes)
        await socket.prepare(request)
        try:
            return await from_first_message(
                handshake, socket, query.get("model"), self._settings.handshake_timeout
            )
        except Refused as refused:
            await socket.close_gracefully(WSCloseCode.POLICY_VIOLATION, refused.code, refused.event)
            return None

    def _handshake(self, request: web.Request, caller: Caller) -> Handshake:
        # A browser cannot set a WebSocket's headers.
        traceparent = request.headers.get("traceparent") or request.query.get("traceparent")
        return Handshake(self._broker, self._access, self._settings, caller, traceparent)

    async def _offer(self, request: web.Request, caller: Caller) -> web.StreamResponse:
        if self._settings.webrtc is None:
            message = "This gateway takes no WebRTC calls: start it with --webrtc-host"
            raise StaylineError("webrtc_disabled", message)
        if self._drain.begun:
            raise _draining_error()
        answer: web.Response = await self._tasks.start(self._serve_webrtc, request, caller)
        return answer

    async def _serve_webrtc(
        self, request: web.Request, caller: Caller, task_status: TaskStatus[web.Response]
    ) -> None:
        """Serve a WebRTC call, which outlives the request that has its offer."""
        from gateway.webrtc.answering import answering

        has_answered = False

        def send_answer(session_id: str, sdp: str) -> None:
            nonlocal has_answered
            has_answered, headers = True, {"Location": f"{cors.CALLS_PATH}/{session_id}"}
            task_status.started(
                web.Response(status=201, text=sdp, content_type="application/sdp", headers=headers)
            )

        handshake = self._handshake(request, caller)
        try:
            with anyio.CancelScope() as scope, suppress(ConnectionError):
                self._sockets[scope] = None
                async with answering(
                    request, caller, handshake, self._settings, self._on_start_or_end
                ) as connection:
                    self._sockets[scope] = connection
                    await connection.run(request, send_answer)
        except Exception:
            if not has_answered:
                raise
            _log.exception("socket failed")
        finally:
            del self._sockets[scope]
        if not has_answered:
            raise _draining_error()


def _check_ga_request(request: web.Request) -> None:
    values = [request.headers.get("OpenAI-Beta", ""), *offered_protocols(request)]
    if any("realtime=v1" in value or value == "openai-beta.realtime-v1" for value in values):
        message = "The beta Realtime API is not supported: remove OpenAI-Beta"
        raise StaylineError("unsupported_dialect", message)


def _draining_error() -> StaylineError:
    message = "This gateway is draining: try another gateway"
    return StaylineError("gateway_draining", message, retryable=True)
