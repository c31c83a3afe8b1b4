"""Reads and checks a WebRTC offer, and the session's settings if the request has them."""

import re
from typing import NamedTuple

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiortc.sdp import SessionDescription

from gateway.http.rest import read_body
from stayline import StaylineError
from stayline.events import ga
from stayline.events.unknown_fields import unknown_settings

_MAX_SDP = 2**15
# Without the caller's candidates, the gateway sends only to addresses that have contacted it.
_CANDIDATES = re.compile(r"^a=(candidate:|end-of-candidates).*\n?", re.MULTILINE)


class _Settings(msgspec.Struct):
    session: ga.Session


_decoder = msgspec.json.Decoder(_Settings)


class Offer(NamedTuple):
    sdp: str
    session: ga.Session | None
    unknown: dict[str, msgspec.Raw]
    """The fields of `session` that Stayline has no name for."""


async def read_offer(request: web.Request, timeout: float) -> Offer:
    if request.content_type != "multipart/form-data":
        return Offer(_checked(await read_body(request.read(), timeout)), None, {})
    try:
        form = await read_body(request.post(), timeout)
    except (ValueError, LookupError, RuntimeError, AssertionError, HttpProcessingError) as error:
        raise StaylineError("bad_request", f"The multipart body is malformed: {error}") from None
    sdp, session = (_content(form.get(name, b"")) for name in ("sdp", "session"))
    if not session:
        return Offer(_checked(sdp), None, {})
    parsed = ga.parse(_decoder, text := b'{"session":%b}' % session)
    return Offer(_checked(sdp), parsed.session, unknown_settings(text, parsed))


def _content(field: str | bytes | bytearray | web.FileField) -> bytes:
    if isinstance(field, web.FileField):
        with field.file:
            return field.file.read()
    return field.encode(errors="replace") if isinstance(field, str) else bytes(field)


def _checked(body: bytes) -> str:
    if len(body) > _MAX_SDP:
        raise invalid_offer("it is longer than 32 KiB")
    try:
        description = SessionDescription.parse(sdp := _CANDIDATES.sub("", body.decode()))
    except Exception as error:
        raise invalid_offer(f"it is not SDP ({error})") from None
    if not (kinds := sorted(media.kind for media in description.media)):
        raise invalid_offer("it is not SDP, or it has no media")
    if kinds not in (["audio"], ["application", "audio"]):
        problem = f"it has {', '.join(kinds)}"
        raise invalid_offer(f"{problem}, and not one audio track and at most one data channel")
    audio = next(media for media in description.media if media.kind == "audio")
    if not any(codec.mimeType.lower() == "audio/opus" for codec in audio.rtp.codecs):
        raise StaylineError("unsupported_audio_format", "The offer's audio track must allow Opus")
    if audio.dtls is None or not audio.dtls.fingerprints:
        raise invalid_offer("it has no DTLS fingerprint")
    bundles = [len(group.items) for group in description.group if group.semantic == "BUNDLE"]
    if len(kinds) > 1 and bundles != [len(kinds)]:
        raise invalid_offer("its audio track and its data channel are not in one BUNDLE group")
    return sdp


def invalid_offer(problem: str) -> StaylineError:
    return StaylineError("invalid_offer", f"The offer cannot be used: {problem}")
