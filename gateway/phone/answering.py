"""Reads a stream's `start`, checks its key, and opens or continues the call's session."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial

import msgspec
import structlog
from aiohttp import WSCloseCode, WSMsgType, web

from broker import Broker
from broker.sessions import phone_calls
from broker.sessions.client_secrets import SECRET_PREFIX
from broker.sessions.phone_calls import PhoneCall
from gateway.auth.access import Access, Caller, credential_of
from gateway.auth.opening import opening_of, with_formats, with_settings
from gateway.http.pre_auth_limit import PreAuthLimit
from gateway.metrics import OPENS
from gateway.phone.connection import PhoneConnection, refuse
from gateway.phone.providers import MU_LAW, PROVIDERS, Provider, decode_message
from gateway.session.handshake import Admission, Handshake
from gateway.settings import GatewaySettings
from gateway.websocket.socket import Socket
from stayline import StaylineError
from stayline.events._objects import Metadata
from stayline.events.ga import SessionOpen

_log = structlog.get_logger()

MAX_PHONE_MESSAGE = 2**15

_NOT_METADATA = ("api_key", "model", "traceparent")
# A call's record outlives its session, so that a provider that dials again is refused.
_RECORD_MARGIN = 60


class PhoneCalls:
    def __init__(
        self,
        broker: Broker,
        access: Access,
        settings: GatewaySettings,
        pre_auth_limit: PreAuthLimit,
        on_start_or_end: Callable[[str], None],
    ) -> None:
        self._broker = broker
        self._store = broker.store
        self._access = access
        self._settings = settings
        self._pre_auth_limit = pre_auth_limit
        self._on_start_or_end = on_start_or_end

    async def answer(self, request: web.Request, socket: Socket) -> PhoneConnection | None:
        """Upgrade the request. Returns `None` if the stream was refused, or has closed."""
        kind = PROVIDERS[request.match_info["provider"]]
        self._access.check_browser(request)
        # A secret may have expired during its call, which only the `start` message shows.
        if (credential := credential_of(request)) and not credential.startswith(SECRET_PREFIX):
            await self._access.caller_with(credential)
        await socket.prepare(request)
        try:
            if (provider := await self._read_start(socket, kind)) is None:
                return None
            return await self._connect(request, socket, provider)
        except StaylineError as error:
            await refuse(socket, kind.name, error)
            return None

    async def _read_start(self, socket: Socket, kind: type[Provider]) -> Provider | None:
        # The limit on unauthenticated connections would close the socket without a reason.
        seconds = self._settings.handshake_timeout / 2
        try:
            async with asyncio.timeout(seconds):
                return await _first_start(socket, kind)
        except TimeoutError:
            error = StaylineError("config_timeout", f"No `start` came within {seconds:g} s")
        except (ValueError, RecursionError) as cause:
            error = StaylineError("bad_event", f"Not a stream of {kind.name}: {cause}")
        except StaylineError as refusal:
            error = refusal
        OPENS.labels(error.code).inc()
        raise error

    async def _connect(
        self, request: web.Request, socket: Socket, provider: Provider
    ) -> PhoneConnection:
        parameters = {**request.query, **provider.start.parameters}
        credential = credential_of(request) or parameters.get("api_key", "").strip()
        names, known = [], None
        if credential.startswith(SECRET_PREFIX) and credential.isascii():
            names.append(("secret", credential, provider.name, provider.start.call_id))
            known = await phone_calls.find(self._store, names[0])
        if known is not None:
            caller = self._access.owner_of(known.key)
        else:
            caller = await self._access.caller_with(credential)
        self._pre_auth_limit.admit(request)
        names.append(("tenant", caller.tenant, provider.name, provider.start.call_id))
        if known is None:
            known = await phone_calls.find(self._store, names[-1])
            if known is not None and caller.grant is not None:
                raise StaylineError("forbidden", "This client secret did not open the call")
        handshake = Handshake(
            self._broker, self._access, self._settings, caller, parameters.get("traceparent")
        )
        if request.transport is None:
            # The provider has given up on this stream, and its next one must keep the session.
            raise ConnectionResetError
        if known is not None:
            admission = await self._continue(handshake, known.session)
        else:
            opening = _opening(caller, provider, parameters, credential)
            admission = await handshake.open(parameters.get("model"), "ga", opening=opening)
        call = PhoneCall(admission.attachment.session_id, caller.key)
        lifetime = self._settings.timeouts.disconnect_grace + _RECORD_MARGIN
        record = partial(self._record, names, call, lifetime)
        return PhoneConnection(
            socket, provider, admission, self._settings, self._on_start_or_end, record
        )

    async def _continue(self, handshake: Handshake, session_id: str) -> Admission:
        try:
            admission = await handshake.resume_without_token(session_id)
        except StaylineError as error:
            if error.code != "session_resume_expired":
                raise
        else:
            if admission.attachment.lease.state != "ended":
                return admission
            admission.attachment.abandon()
        raise StaylineError("session_closed", "The call's session has ended")

    async def _record(
        self, names: Sequence[Sequence[str]], call: PhoneCall, lifetime: float
    ) -> None:
        for name in names:
            await phone_calls.record(self._store, name, call, lifetime)


async def _first_start(socket: Socket, kind: type[Provider]) -> Provider | None:
    """Read up to `start`. Only a ping and a `connected` may come before it."""
    for _ in range(4):
        type, data, _ = await socket.receive()
        if type is WSMsgType.PING:
            await socket.pong(data)
        elif type not in (WSMsgType.TEXT, WSMsgType.BINARY):
            await socket.close_gracefully(WSCloseCode.OK, "")
            return None
        elif (message := decode_message(data)).event == "start":
            return kind(message)
        elif message.event != "connected":
            break
    raise StaylineError("bad_event", "The stream did not begin with `start`")


def _opening(
    caller: Caller, provider: Provider, parameters: dict[str, str], credential: str
) -> SessionOpen:
    opening, start = opening_of(caller), provider.start
    given = {
        name: value
        for name, value in parameters.items()
        if name not in _NOT_METADATA and not (credential and credential in f"{name} {value}")
    }
    if given and (opening.restricted or "metadata" in opening.locked):
        cause = "the client secret does not let its holder set metadata"
        _log.warning("parameters ignored", provider=provider.name, count=len(given), cause=cause)
        given = {}
    own = {"provider": provider.name, "provider_call_id": start.call_id}
    try:
        metadata = msgspec.convert(given | own | (opening.session.metadata or {}), Metadata)
    except (msgspec.ValidationError, UnicodeError):
        OPENS.labels("bad_event").inc()
        message = "Metadata has at most 16 keys of 128 characters, with values of 512 characters"
        raise StaylineError("bad_event", message) from None
    return with_settings(with_formats(opening, start.format, MU_LAW), metadata=metadata)
