"""The commands and events in the logs of a pool session, whose dialect is `pool`."""

from collections.abc import Iterator

import msgspec
from msgspec import Struct

from stayline import ErrorInfo, StaylineError, events

DIALECT = "pool"
MAX_PAYLOAD = 32 * 2**20
# In base64, a piece still fits in a feed entry.
_PIECE_BYTES = 90 * 1024


class _Command(Struct, tag_field="type", kw_only=True, omit_defaults=True):
    pass


class Open(_Command, tag="pool.open"):
    call: str
    """The id of the session that uses the pool."""


class Request(_Command, tag="pool.request"):
    id: str
    data: bytes
    offset: int = 0
    more: bool = False
    """Whether the next piece continues this payload."""


class Cancel(_Command, tag="pool.cancel"):
    id: str | None = None
    """`None` cancels every request."""


class Ready(events.ServerEvent, tag="pool.ready", kw_only=True):
    """A worker has claimed the session. It runs no request that was sent before its claim."""

    term: int


class Output(events.ServerEvent, tag="pool.output", kw_only=True):
    id: str
    data: bytes
    more: bool = False


class Done(events.ServerEvent, tag="pool.done", kw_only=True):
    id: str
    error: ErrorInfo | None = None


Command = Open | Request | Cancel
decode_command = msgspec.json.Decoder(Command).decode
decode_event = msgspec.json.Decoder(
    Ready | Output | Done | events.Error | events.SessionClosed | events.SessionExpired
).decode


def split(payload: object) -> Iterator[tuple[int, bytes, bool]]:
    """Return a payload's pieces, each with its offset and whether more follow."""
    if not isinstance(payload, bytes):
        raise TypeError(f"A payload must be bytes, not {type(payload).__name__}")
    if (size := len(payload)) > MAX_PAYLOAD:
        raise StaylineError("payload_too_large", f"The payload is {size} bytes, over 32 MiB")
    return (
        (start, payload[start : start + _PIECE_BYTES], start + _PIECE_BYTES < size)
        for start in range(0, max(size, 1), _PIECE_BYTES)
    )
