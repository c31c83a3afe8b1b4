"""Identifies the caller of a request, and checks which models the caller may use."""

import ipaddress
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import msgspec
from aiohttp import hdrs, web
from yarl import URL

from broker import Store
from broker.sessions.client_secrets import SECRET_PREFIX, grant_of
from gateway.auth.keys import Keys, Tenant, key_digest
from gateway.settings import GatewaySettings
from stayline import StaylineError
from stayline.events.ga import SessionOpen

_KEY_PROTOCOL = "openai-insecure-api-key."
_NO_KEY = "Send an API key as a Bearer token, as api_key in the query, or as a subprotocol"


class Grant(msgspec.Struct, kw_only=True):
    """What a client secret allows. Revoking the API key that created it also revokes the secret."""

    key: str | None
    model: str | None
    opening: SessionOpen


class Caller(NamedTuple):
    tenant: str = "default"
    rights: Tenant = Tenant()
    key: str | None = None
    """The digest of the caller's API key."""
    grant: Grant | None = None

    def may_use(self, model: str) -> bool:
        if self.grant is not None and self.grant.model not in (None, model):
            return False
        return self.rights.models is None or model in self.rights.models


class Access:
    def __init__(self, store: Store, settings: GatewaySettings, keys: Keys | None) -> None:
        self._store = store
        self._settings = settings
        self._keys = keys

    async def identify(self, request: web.Request) -> Caller:
        self.check_browser(request)
        return await self.caller_with(credential_of(request))

    async def caller_with(self, credential: str) -> Caller:
        """Return the caller that an API key or a client secret identifies."""
        grant = None
        key = key_digest(credential) if credential and credential.isascii() else None
        if key is not None and credential.startswith(SECRET_PREFIX):
            if (stored := await grant_of(self._store, credential)) is None:
                raise StaylineError("invalid_api_key", "The client secret is wrong or has expired")
            grant = msgspec.json.decode(stored, type=Grant)
            key = grant.key
        if self._keys is not None and not credential:
            raise StaylineError("invalid_api_key", _NO_KEY)
        return self.owner_of(key)._replace(grant=grant)

    def owner_of(self, key: str | None) -> Caller:
        """Return the caller whose API key has the digest `key`."""
        if self._keys is None:
            return Caller()
        if (owner := self._keys.owners.get(key or "")) is None:
            raise StaylineError("invalid_api_key", "The API key is wrong or has been revoked")
        return Caller(*owner, key)

    def check_browser(self, request: web.Request) -> None:
        """If the gateway has no keys file, refuse unknown origins and host names.

        Otherwise any web page could reach a gateway on loopback, directly or by DNS rebinding.
        """
        if self._keys is not None:
            return
        origin, origins = request.headers.get(hdrs.ORIGIN), self._settings.allowed_origins
        if not (origin is None or origin in origins or is_loopback(host_of(origin))):
            raise StaylineError("forbidden", "This origin requires --keys or --allow-origin")
        host, hosts = host_of(f"//{request.host}"), self._settings.allowed_hosts
        if not (hosts is None or host in hosts or is_loopback(host)):
            raise StaylineError("forbidden", "This host name requires --keys or --allow-host")

    async def models_of(self, caller: Caller) -> list[str]:
        return [*filter(caller.may_use, self._visible(caller, await self._store.models()))]

    def _visible(self, caller: Caller, models: list[str]) -> list[str]:
        """Leave out the pools, unless the caller's tenant names them."""
        hidden = self._store.known_pools - {*(caller.rights.models or ())}
        return [model for model in models if model not in hidden]

    async def model_for(self, caller: Caller, requested: str | None) -> str:
        if requested not in (served := self._visible(caller, sorted(self._store.known_models))):
            served = self._visible(caller, await self._store.models())
        fallback = (caller.grant and caller.grant.model) or self._settings.default_model
        model = requested if requested in served else fallback or requested
        if model not in served or model is None:
            problem = f"No worker has served the model {model!r}" if model else "No model was given"
            if model in self._store.known_pools:
                problem = f"{model!r} is a pool, which only a tenant whose keys name it may call"
            usable = ", ".join(filter(caller.may_use, served)) or "none yet"
            raise StaylineError("model_not_found", f"{problem}. Models: {usable}")
        if not caller.may_use(model):
            raise StaylineError("model_not_allowed", f"This key may not use the model {model!r}")
        return model


def offered_protocols(request: web.Request) -> list[str]:
    offered = ",".join(request.headers.getall(hdrs.SEC_WEBSOCKET_PROTOCOL, ()))
    return [name.strip() for name in offered.split(",") if name.strip()]


def credential_of(request: web.Request) -> str:
    scheme, _, value = request.headers.get(hdrs.AUTHORIZATION, "").partition(" ")
    if scheme.lower() == "bearer" and value.strip():
        return value.strip()
    for name in offered_protocols(request):
        if name.startswith(_KEY_PROTOCOL):
            return name.removeprefix(_KEY_PROTOCOL)
    return request.query.get("api_key", "")


def host_of(url: str) -> str:
    with suppress(ValueError):
        return URL(url).host or ""
    return ""


@lru_cache(maxsize=64)
def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
