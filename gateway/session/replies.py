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


def new_event_id() -> str:
    return f"evt_{secrets.token_hex(8)}"


def first_event(
    session_id: str,
    session: str | None,
    resume_token: str | None,
    max_event_size: int,
    resumed_after: int | None,
) -> dict[str, object]:
    """Return `session.created`, or `session.resumed` if `resumed_after` is set.

    `resumed_after` is the number of the last event that was received from the client.
    """
    event: dict[str, object] = {
        "type": "session.created" if resumed_after is None else "session.resumed",
        "event_id": new_event_id(),
        "session": msgspec.Raw(session or ""),
        "resume_token": resume_token,
        "max_event_size": max_event_size,
    }
    if resumed_after is not None:
        event |= {"session_id": session_id, "last_received_client_event_seq": resumed_after}
    return event


def encode_event(event: events.ServerEvent) -> bytes:
    """Give a gateway event an id, and encode it. Logged events arrive already encoded."""
    event.event_id = new_event_id()
    return msgspec.json.encode(event)


def error_event(error: StaylineError, event_id: str | None = None) -> events.Error:
    return events.Error(error=error.to_info(event_id and event_id[:128]))
