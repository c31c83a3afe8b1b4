"""The events that a gateway itself sends to a client. They are not in the events log."""

import secrets
from typing import Protocol

import msgspec

from stayline import StaylineError, events


class Replies(Protocol):
    """Where the answers to a client's events go."""

    def reply(self, event: events.ServerEvent) -> None: ...

    def acknowledge_input(self, number: int) -> None: ...

    async def wait_for_room(self) -> None: ...


def encode_event(event: events.ServerEvent) -> bytes:
    """Give a gateway event an id, and encode it. Logged events arrive already encoded."""
    event.event_id = f"evt_{secrets.token_hex(8)}"
    return msgspec.json.encode(event)


def error_event(error: StaylineError, event_id: str | None = None) -> events.Error:
    return events.Error(error=error.to_info(event_id and event_id[:128]))
