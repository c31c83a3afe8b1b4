"""Parses the entries of the commands log."""

from contextlib import suppress

import msgspec

from broker.schema import pieces
from broker.schema.backends import StoredCommand
from broker.schema.entries import Decoded, LoggedAppend
from stayline import StaylineError, events
from stayline.events import ga
from stayline.events.unknown_fields import unknown_settings

Interruption = events.ResponseCancel | events.OutputClear | events.BargeIn

_SIGNALS: dict[str, type[events.ClientEvent]] = {
    "barge_in": events.BargeIn,
    "input.cancel": events.BargeIn,
    "response.cancel": events.ResponseCancel,
    "output_audio_buffer.clear": events.OutputClear,
}


class Command(msgspec.Struct, frozen=True, gc=False):
    number: int
    size: int
    event: events.ClientEvent | ga.SessionOpen | StaylineError | None
    """`None` for an entry that is skipped."""
    event_id: str | None = None
    header: pieces.Header | None = None
    """Set if the entry is one piece of a large event."""
    unknown: dict[str, msgspec.Raw] | None = None
    """The event's settings that the parser has no field for."""
    backend: str | None = None
    """The id of the backend that sent the command. `number` then counts that backend's commands."""
    client_seq: int = 0
    """The number that a backend itself gave the command, if any."""


class _Identified(msgspec.Struct):
    event_id: str | None = None


class _Numbered(msgspec.Struct):
    client_event_seq: int | None = None


def read_command(number: int, entry: Decoded | None, dialect: str) -> Command:
    if isinstance(entry, LoggedAppend):
        return Command(number, len(entry.audio), entry, entry.event_id)
    if not isinstance(entry, str):
        return Command(number, 0, None)
    # If any setting is locked, the gateway writes the first command, so a client cannot forge it.
    if number == 1 and entry.startswith('{"type":"session.open"'):
        with suppress(msgspec.DecodeError, RecursionError):
            return Command(number, len(entry), msgspec.json.decode(entry, type=ga.SessionOpen))
    try:
        parsed = ga.parse_command(entry) if dialect == "ga" else events.decode_client_event(entry)
        event = ga.to_duplex(parsed)
    except StaylineError as error:
        return Command(number, len(entry), error, _event_id(entry))
    if isinstance(event, events.TurnSignal) and event.event in _SIGNALS:
        event = _SIGNALS[event.event](event_id=event.event_id)
    header, unknown = pieces.header_of(entry), unknown_settings(entry, parsed)
    return Command(number, len(entry), event, event.event_id, header, unknown)


def read_backend_command(stored: StoredCommand) -> Command:
    """Parse a backend's command, which is in the GA dialect whatever the caller's dialect is."""
    if not stored.body:
        return Command(stored.number, 0, None, backend=stored.backend)
    try:
        parsed = ga.parse_command(stored.body)
        event: events.ClientEvent | StaylineError = ga.to_duplex(parsed)
        event_id, unknown = parsed.event_id, unknown_settings(stored.body, parsed)
    except StaylineError as error:
        event, event_id, unknown = error, _event_id(stored.body), None
    size, client_seq = len(stored.body), 0
    with suppress(msgspec.DecodeError, RecursionError):
        client_seq = msgspec.json.decode(stored.body, type=_Numbered).client_event_seq or 0
    return Command(stored.number, size, event, event_id, None, unknown, stored.backend, client_seq)


def _event_id(entry: str) -> str | None:
    try:
        event_id = msgspec.json.decode(entry, type=_Identified).event_id
    except (msgspec.DecodeError, RecursionError):
        return None
    return event_id and event_id[:128]
