"""Finds the call that a backend names, and joins it or hangs it up."""

from aiohttp import web

from broker import Broker, Lease
from broker.backends.attachment import BackendAttachment
from broker.schema.layout import require_newest
from gateway.auth.access import Caller
from gateway.metrics import BACKEND_JOINS
from gateway.session.handshake import resume_from_query
from stayline import StaylineError


def call_not_found() -> StaylineError:
    return StaylineError("call_not_found", "There is no live call with that id")


class Calls:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._store = broker.store

    async def hang_up(self, request: web.Request, caller: Caller) -> web.Response:
        lease = await self._lease(request.match_info["id"], caller)
        if lease.state != "ended":
            await self._store.end(lease.id, "backend_hangup", hangup=True)
        return web.json_response({})

    async def attach(
        self, request: web.Request, caller: Caller, *, audio: bool
    ) -> BackendAttachment:
        query, store, process = request.query, self._store, self._broker.process
        try:
            lease = await self._lease(query["call_id"], caller)
            require_newest(store.layout, "The sideband")
            if "resume_token" in query and (
                resume := resume_from_query({**query, "session_id": ""})
            ):
                token, cursor = resume.resume_token, resume.last_received_server_event_seq
                attachment = await BackendAttachment.resume(store, process, lease, token, cursor)
            else:
                attachment = await BackendAttachment.join(store, process, lease, audio=audio)
        except StaylineError as error:
            refusal = call_not_found() if error.code == "unknown_session" else error
            BACKEND_JOINS.labels(refusal.code).inc()
            raise refusal from None
        BACKEND_JOINS.labels("ok").inc()
        return attachment

    async def _lease(self, call_id: str, caller: Caller) -> Lease:
        """Return the lease. A call that the key may not use is refused like an unknown one."""
        if caller.grant is not None:
            raise StaylineError("forbidden", "A backend needs an API key, and not a client secret")
        try:
            lease = await self._store.lease(call_id)
        except StaylineError as error:
            raise (call_not_found() if error.code == "unknown_session" else error) from None
        if lease.tenant != caller.tenant or not caller.may_use(lease.model):
            raise call_not_found()
        return lease
