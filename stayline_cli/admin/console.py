"""The console's routes: its static files and its JSON API."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from importlib.resources import files
from pathlib import PurePath
from typing import Annotated, Any

import msgspec
import structlog
from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from broker import Broker
from broker.admin import directory
from broker.admin.census import take_census
from broker.admin.drain_preview import preview_drain
from broker.admin.timeline import timeline_of
from broker.fleet import members
from broker.records.transcript import read_transcript
from broker.schema.member import Role
from gateway.http.errors import error_response
from gateway.server import Gateway
from stayline import StaylineError
from stayline_cli import views
from stayline_cli.admin.guard import Guard
from stayline_cli.admin.key_check import refusal_of
from stayline_cli.admin.port import Admin

_log = structlog.get_logger()

_Route = Callable[[web.Request, Broker], Awaitable[object]]

_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self' ws: wss:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_STATUSES = {"unknown_session": 404, "unknown_name": 404, "invalid_cursor": 400}
# Limit how many sessions one request reads, because this gateway also serves voice calls.
_MAX_SESSIONS_READ = 2000
_ORDER_TIMEOUT = 10.0
_ORDER_POLL = 0.05


class _Paging(msgspec.Struct):
    after: str | None = None
    limit: Annotated[int, msgspec.Meta(ge=1, le=500)] = 50


class _CloseRequest(msgspec.Struct, forbid_unknown_fields=True):
    purge: bool = False


class Console:
    def __init__(self, admin: Admin, guard: Guard, *, needs_key: bool) -> None:
        self._admin = admin
        self._guard = guard
        self._needs_key = needs_key
        routes = [
            web.get("/api/status", self._api(_status)),
            web.post("/api/check-key", self._api(self._check_key)),
            web.get("/api/fleet", self._api(self._fleet)),
            web.get("/api/sessions", self._api(_sessions)),
            web.get("/api/sessions/{id}", self._api(_session)),
            web.get("/api/sessions/{id}/transcript", self._api(_transcript)),
            web.post("/api/sessions/{id}/close", self._api(_close)),
            web.post("/api/{role:gateway|worker}s/{name}/drain", self._api(_drain)),
            web.get("/api/{role:gateway|worker}s/{name}/drain-preview", self._api(_drain_preview)),
        ]
        page, client = files("stayline_cli") / "console", files("stayline") / "javascript"
        for file in (*page.iterdir(), *client.iterdir()):
            if (content_type := _TYPES.get(PurePath(file.name).suffix)) is not None:
                path = f"/{file.name}".removesuffix("index.html")
                routes.append(web.get(path, self._file(file.read_bytes(), content_type)))
        admin.app.add_routes(routes)

    def _check_access(self, request: web.Request) -> None:
        try:
            self._guard.check(request)
        except web.HTTPUnauthorized as refusal:
            was_sent = hdrs.AUTHORIZATION in request.headers
            cause = "wrong" if was_sent else "missing or wrong"
            refusal.text = f"The admin token is {cause}. {refusal.text}"
            if was_sent and request.path.startswith("/api/"):
                # A Basic challenge would open the browser's password dialog at every refresh.
                refusal.headers[hdrs.WWW_AUTHENTICATE] = 'Bearer realm="Stayline"'
            raise

    def _file(self, body: bytes, content_type: str) -> Handler:
        async def handle(request: web.Request) -> web.Response:
            self._check_access(request)
            return web.Response(
                body=body, content_type=content_type, charset="utf-8", headers=_HEADERS
            )

        return handle

    def _api(self, route: _Route) -> Handler:
        async def handle(request: web.Request) -> web.Response:
            self._check_access(request)
            try:
                if self._admin.running is None:
                    raise StaylineError("starting", "This gateway is starting", retryable=True)
                body = msgspec.json.encode(await route(request, self._admin.running[1]))
            except (msgspec.DecodeError, UnicodeError) as error:
                return error_response(StaylineError("bad_request", str(error)))
            except StaylineError as error:
                return error_response(error, _STATUSES.get(error.code))
            return web.Response(body=body, content_type="application/json", headers=_HEADERS)

        return handle

    async def _fleet(self, _: web.Request, broker: Broker) -> object:
        census = await take_census(broker.store)
        return {
            "here": broker.member.name,
            "needs_key": self._needs_key,
            "gateways": list(map(views.of_member, census.gateways)),
            "workers": list(map(views.of_member, census.workers)),
            "models": census.models,
        }

    async def _check_key(self, request: web.Request, _: Broker) -> object:
        assert self._admin.running is not None
        gateway = self._admin.running[0]
        assert isinstance(gateway, Gateway)
        return {"refusal": await refusal_of(gateway, request)}


async def _status(_: web.Request, broker: Broker) -> object:
    """Report whether Redis is reachable. The routes that read Redis retry for 10 s instead."""
    shards = len(broker.store.shards)
    unreachable = len(broker.store.unreachable) if broker.ready else shards
    return {"here": broker.member.name, "shards": shards, "unreachable_shards": unreachable}


async def _sessions(request: web.Request, broker: Broker) -> object:
    query: dict[str, Any] = {name: value for name, value in request.query.items() if value}
    query["metadata"] = views.parse_metadata(filter(None, request.query.getall("metadata", [])))
    wanted = msgspec.convert(query, directory.Filter)
    paging = msgspec.convert(query, _Paging, strict=False)
    page = await directory.find(
        broker.store, wanted, after=paging.after, limit=paging.limit, max_reads=_MAX_SESSIONS_READ
    )
    return {"sessions": list(map(views.of_summary, page.sessions)), "more_after": page.more_after}


async def _session(request: web.Request, broker: Broker) -> object:
    return views.of_timeline(await timeline_of(broker.store, request.match_info["id"]))


async def _transcript(request: web.Request, broker: Broker) -> object:
    found = await read_transcript(broker.store, request.match_info["id"])
    return {"lines": found and views.of_transcript(found)}


async def _close(request: web.Request, broker: Broker) -> object:
    options = msgspec.json.decode(await request.read() or b"{}", type=_CloseRequest)
    close = broker.store.purge if options.purge else broker.store.end
    await close(request.match_info["id"], "operator_close")
    _log.info("closed from the console", session=request.match_info["id"], purge=options.purge)
    return await _session(request, broker)


def _role(request: web.Request) -> Role:
    return "gateway" if request.match_info["role"] == "gateway" else "worker"


async def _drain_preview(request: web.Request, broker: Broker) -> object:
    return await preview_drain(broker.store, _role(request), request.match_info["name"])


async def _drain(request: web.Request, broker: Broker) -> object:
    store, role, name = broker.store, _role(request), request.match_info["name"]
    chosen = members.named(await members.list_live(store, role), [name], role)
    _log.info("drain ordered from the console", role=role, name=name)
    order = await members.give_order(store, "drain", list(chosen), _ORDER_TIMEOUT)
    if broker.process in chosen:
        # This gateway is the one to drain. Reply now, because it may exit before reading its ack.
        return members.Ack(ok=True, detail="is about to drain")
    with suppress(TimeoutError):
        async with asyncio.timeout(_ORDER_TIMEOUT):
            while not (acks := await members.acks(store, order)):
                await asyncio.sleep(_ORDER_POLL)
            return next(iter(acks.values()))
    return members.Ack(ok=False, detail=f"did not answer within {_ORDER_TIMEOUT:g} s")
