"""Turns a large event into small log entries, without blocking other sockets for long."""

import asyncio
from collections.abc import AsyncIterator

import msgspec
import structlog

from broker.schema import pieces
from stayline import StaylineError, events
from stayline.events import ga
from stayline.events.unknown_fields import unknown_settings

_log = structlog.get_logger()

# Smaller events are stored unchanged, without being parsed. Only audio or unknown fields can
# make a valid event larger.
LARGE_EVENT = 2**20
# Every piece of an append repeats its other fields. Only an invalid format can be longer than this.
_APPEND_FIELDS = 1024
# About 30 ms for the largest event.
_PAUSE_PER_BYTE = 2e-9


async def let_others_run(size: int) -> None:
    """Pause between two steps that block the loop, so that other sessions' frames get through."""
    await asyncio.sleep(size * _PAUSE_PER_BYTE)


async def small_entries(text: str, dialect: str, layout: int) -> AsyncIterator[str]:
    """Yield the entries to store for an event. If the event is invalid, raise before any."""
    await let_others_run(len(text))
    event = ga.parse_command(text) if dialect == "ga" else events.decode_client_event(text)
    await let_others_run(len(text))
    if dropped := unknown_settings(text, event):
        _log.warning("settings ignored", fields=list(dropped), cause="the event is over 1 MiB")
        await let_others_run(len(text))
    audio = _take_audio(event)
    rest = msgspec.json.encode(event)
    if len(rest) > (_APPEND_FIELDS if isinstance(event, events.InputAppend) else LARGE_EVENT):
        raise _too_large(event)
    if not (audio and isinstance(event, events.InputAppend | events.ItemCreate)):
        yield rest.decode()
    elif layout > 1:
        for entry in pieces.split(event, audio):
            yield entry
            await asyncio.sleep(0)
    else:
        yield text


def _take_audio(event: object) -> bytes:
    """Remove an event's audio, and return the part of it that a worker would use."""
    if isinstance(event, events.InputAppend):
        audio, event.audio = event.audio, b""
        return audio
    if not isinstance(event, events.ItemCreate):
        return b""
    item, parts = event.item, event.item.content or []
    audio = b"".join(part.audio or b"" for part in parts if part.type == "input_audio")
    for part in parts:
        part.audio = None
    return audio if (item.type, item.role) == ("message", "user") else b""


def _too_large(event: object) -> StaylineError:
    """Return the error that a worker would have given."""
    if isinstance(event, events.InputAppend):
        return StaylineError("unsupported_audio_format", "The format or sample rate is unknown")
    if isinstance(event, events.ItemCreate):
        return StaylineError("item_too_large", "An item's text is at most 256 KiB of JSON")
    settings = getattr(event, "session", None) or getattr(event, "response", None)
    if isinstance(settings, events.Steering):
        settings.check_tools()
    return StaylineError("event_too_large", "Apart from its audio, an event may be at most 1 MiB")
