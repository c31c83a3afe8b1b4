"""The REST routes, which list models and create client secrets."""

import asyncio
import secrets
from collections.abc import Awaitable
from typing import Annotated, Literal, TypeVar

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from broker import Store
from broker.schema.layout import require_newest
from broker.sessions.client_secrets import mint
from gateway.auth.access import Access, Caller, Grant
from gateway.auth.opening import locking
from stayline import StaylineError
from stayline.events import ga
from stayline.events.unknown_fields import unknown_settings

_T = TypeVar("_T")

_MINTS_PER_MINUTE = 1200


class _Expiry(Struct):
    anchor: Literal["created_at"] = "created_at"
    seconds: Annotated[int, Meta(ge=10, le=7200)] = 600


class _SecretRequest(Struct):
    expires_after: _Expiry | None = None
    session: ga.Session | None = None
    trusted: bool = True


_decoder = msgspec.json.Decoder(_SecretRequest)


class Rest:
    def __init__(self, store: Store, access: Access, body_timeout: float) -> None:
        self._store = store
        self._access = access
        self._body_timeout = body_timeout

    async def models(self, _: web.Request, caller: Caller) -> web.Response:
        data = [
            {"id": name, "object": "model", "created": 0, "owned_by": "stayline"}
            for name in await self._access.models_of(caller)
        ]
        return web.json_response({"object": "list", "data": data})

    async def client_secret(self, request: web.Request, caller: Caller) -> web.Response:
        if caller.grant is not None:
            raise StaylineError("forbidden", "A client secret cannot create client secrets")
        body = await read_body(request.read(), self._body_timeout) or b"{}"
        requested = ga.parse(_decoder, body)
        session = requested.session or ga.Session()
        if session.model is not None:
            session.model = await self._access.model_for(caller, session.model)
        opening = locking(session, unknown_settings(body, requested))
        if not requested.trusted:
            require_newest(self._store.layout, "An untrusted secret")
            opening.restricted = True
        grant = Grant(key=caller.key, model=session.model, opening=opening)
        limit = caller.rights.opens_per_minute
        value, expires_at = await mint(
            self._store,
            caller.tenant,
            msgspec.json.encode(grant).decode(),
            lifetime=(requested.expires_after or _Expiry()).seconds,
            per_minute=max(limit or 0, _MINTS_PER_MINUTE),
        )
        # Invent an id, because the SDK requires one. The session gets its real id when it opens.
        kind = session.type or "realtime"
        fixed = {"type": kind, "object": ga.SESSION_OBJECTS[kind], "id": secrets.token_hex(12)}
        described = msgspec.to_builtins(session) | fixed
        # Backends often pass the whole reply on to the page.
        shown = described if requested.trusted else fixed
        return web.json_response(
            {
                "value": value,
                "expires_at": expires_at,
                "session": shown,
                "trusted": requested.trusted,
            },
            headers={"Cache-Control": "no-store"},
        )


async def read_body(reading: Awaitable[_T], timeout: float) -> _T:
    try:
        async with asyncio.timeout(timeout):
            return await reading
    except (TimeoutError, ConnectionError, web.RequestPayloadError):
        raise StaylineError("bad_request", "The request body is incomplete") from None
