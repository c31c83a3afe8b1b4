"""The gateway's public routes."""

from contextlib import suppress

import anyio
import msgspec
from aiohttp import WSCloseCode, web
from anyio.abc import TaskGroup

from broker import Broker
from broker.fleet import Ack, Order, State
from gateway.connection import Connection
from gateway.drain import Drain
from gateway.handshake import Refused, admit
from gateway.metrics import SOCKETS
from gateway.settings import GatewaySettings
from gateway.socket import Socket
from stayline import StaylineError

_YES = frozenset({"1", "true", "yes", "on"})
_NO = frozenset({"0", "false", "no", "off"})


class Gateway:
    """Its tasks run in the group that it is given."""

    healthy = True

    def __init__(self, broker: Broker, settings: GatewaySettings, tasks: TaskGroup) -> None:
        self.app = web.Application()
        self.app.router.add_get("/v1/realtime", self._realtime)
        self._broker = broker
        self._settings = settings
        self._tasks = tasks
        self._sockets: dict[anyio.CancelScope, Connection | None] = {}
        self._drain = Drain(self._sockets)
        self.drained = self._drain.done
        broker.orders.obey = self._obey

    @property
    def state(self) -> State:
        return "draining" if self._drain.begun else "serving"

    def drain(self, timeout: float | None = None) -> None:
        """Let every socket go, then set `drained`. A later call can only hasten that."""
        if not self._drain.begun:
            self._tasks.start_soon(self._drain.run)
        self._drain.finish_within(self._settings.drain_timeout if timeout is None else timeout)
        self._broker.set_state(self.state)

    async def _obey(self, order: Order) -> Ack:
        if order.action != "drain":
            return Ack(ok=False, detail=f"does not know the order {order.action!r}")
        self.drain()
        return Ack(ok=True, detail=await self._drain.report())

    async def _realtime(self, request: web.Request) -> web.StreamResponse:
        query, socket = request.query, Socket()
        if not socket.can_prepare(request):
            return _bad_request("not_a_websocket", "/v1/realtime is a WebSocket endpoint")
        if query.get("duplex") not in _YES and query.get("autostart") not in _NO:
            return _bad_request(
                "unsupported_dialect", "This gateway speaks the duplex dialect: add ?duplex=1"
            )
        if self._drain.begun:
            return _draining()
        transport = request.transport
        try:
            with anyio.CancelScope() as scope, suppress(ConnectionError):
                self._sockets[scope] = None
                await socket.prepare(request)
                await self._serve(socket, query.get("model"), scope)
        finally:
            self._sockets[scope] = None
            if socket.prepared:
                await socket.goodbye(WSCloseCode.SERVICE_RESTART, "resume")
            # Closing politely would keep the socket for as long as its peer does not read.
            if transport is not None and transport.get_write_buffer_size():
                transport.abort()
            del self._sockets[scope]
        return socket

    async def _serve(self, socket: Socket, model: str | None, scope: anyio.CancelScope) -> None:
        try:
            admission = await admit(socket, self._broker, self._settings, model)
        except Refused as refused:
            return await socket.goodbye(WSCloseCode.POLICY_VIOLATION, refused.code, refused.event)
        if admission is not None:
            self._sockets[scope] = connection = Connection(socket, admission, self._settings)
            with SOCKETS.track_inprogress():
                await connection.run()


def _bad_request(code: str, message: str) -> web.Response:
    return web.json_response(_error_body(StaylineError(code, message)), status=400)


def _draining() -> web.Response:
    error = StaylineError(
        "gateway_draining", "This gateway is draining: try another", retryable=True
    )
    return web.json_response(_error_body(error), status=503, headers={"Retry-After": "1"})


def _error_body(error: StaylineError) -> object:
    return {"error": msgspec.to_builtins(error.to_info())}
