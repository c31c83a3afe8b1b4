"""Answers an offer, and opens or resumes the call's session."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import anyio
from aiohttp import web

from gateway.auth.access import Caller
from gateway.auth.opening import locking, opening_of, with_formats
from gateway.metrics import OPENS
from gateway.session.handshake import Admission, Handshake, resume_from_query
from gateway.settings import GatewaySettings
from gateway.webrtc.audio import FORMAT
from gateway.webrtc.connection import WebRtcConnection
from gateway.webrtc.offer import Offer, read_offer
from gateway.webrtc.peer import Peer
from stayline import StaylineError

_CLOSE_TIMEOUT = 2.0


@asynccontextmanager
async def answering(
    request: web.Request,
    caller: Caller,
    handshake: Handshake,
    settings: GatewaySettings,
    on_start_or_end: Callable[[str], None],
) -> AsyncIterator[WebRtcConnection]:
    """Yield the call's connection. The offer is checked before any session is touched."""
    assert settings.webrtc is not None
    peer = Peer()
    try:
        try:
            offer = await read_offer(request, settings.handshake_timeout)
            await peer.accept(offer.sdp, settings.webrtc)
        except StaylineError as error:
            OPENS.labels(error.code).inc()
            raise
        admission = await _admit(request, caller, handshake, offer)
        yield WebRtcConnection(peer, admission, settings, on_start_or_end)
    finally:
        with anyio.move_on_after(_CLOSE_TIMEOUT, shield=True):
            await peer.connection.close()


async def _admit(
    request: web.Request, caller: Caller, handshake: Handshake, offer: Offer
) -> Admission:
    if (resume := resume_from_query(request.query)) is not None:
        return await handshake.resume(resume, plays=True)
    opening, model = opening_of(caller), request.query.get("model")
    if offer.session is not None:
        if caller.grant is not None:
            message = "A client secret has its own settings: send changes on the data channel"
            raise StaylineError("forbidden", message)
        opening, model = locking(offer.session, offer.unknown), model or offer.session.model
    return await handshake.open(
        model,
        "ga",
        opening=with_formats(opening, FORMAT, FORMAT),
        transcribes_only=request.query.get("intent") == "transcription",
    )
