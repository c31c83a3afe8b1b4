"""Events that a client sends."""

import re
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from stayline._errors import StaylineError
from stayline.events._objects import Count, Name, NewItem, ResponseConfig, SessionConfig

_T = TypeVar("_T")

MAX_EVENT_BYTES = 15 * 2**20

_SERVER_REASONS = frozenset(
    {
        *("abandoned", "crash_loop", "engine_error", "input_backpressure", "internal_error"),
        *("disconnect_grace_expired", "idle_ttl_expired", "session_expired", "moved", "displaced"),
        *("operator_close", "resource_exhausted", "state_lost", "worker_unavailable"),
        *("agent_hangup", "backend_hangup"),
    }
)
_MAX_VALUES = 2**18
_BLOCK = 2**16
_SURROGATE_SEARCH_LENGTH = 2**17
_ESCAPE = re.compile(r"\\(?:ud[89ab]..\\ud[c-f]..|(ud[89a-f]..)|.)", re.IGNORECASE)

Milliseconds = Annotated[float, Meta(ge=0, le=2**53)]


class ClientEvent(Struct, tag_field="type", kw_only=True, omit_defaults=True):
    event_id: Name | None = None
    """An id that the client chooses. If the event is rejected, the error carries this id."""
    client_event_seq: Count | None = None
    """The event's sequence number, counted from 1. `Call` sets it."""


# The gateway handles the next three events itself, so they have no sequence number.


class SessionResume(ClientEvent, tag="session.resume", kw_only=True):
    """Continues a session on a new socket, and replays the events that the client missed."""

    session_id: Name
    resume_token: Name
    last_received_server_event_seq: Count = 0
    attachment_generation: Count | None = None
    """If set, the resume succeeds only if the session is still at this generation."""


class SessionHeartbeat(ClientEvent, tag="session.heartbeat", kw_only=True):
    """Prevents the session from expiring as idle."""


class EventAck(ClientEvent, tag="session.event_ack", kw_only=True):
    """Acknowledges all events up to `server_event_seq`, so that the server can discard them."""

    server_event_seq: int


# The other events are commands, which reach the worker through the commands log.


class SessionUpdate(ClientEvent, tag="session.update", kw_only=True):
    """Changes the settings that are set in `session`. A rejected update changes nothing."""

    session: SessionConfig


class SessionClose(ClientEvent, tag="session.close", kw_only=True):
    """Ends the session. A running response gets 10 s to finish."""

    reason: Name | None = None

    @property
    def final_reason(self) -> str:
        """The reason to record: `reason`, or `client_close` if `reason` is empty or reserved.

        The server's own reasons are reserved, so that a client cannot fake a service failure.
        """
        return self.reason if self.reason and self.reason not in _SERVER_REASONS else "client_close"


class InputAppend(ClientEvent, tag="input_audio_buffer.append", kw_only=True):
    """Adds audio to the input buffer. The format defaults to the session's input format."""

    audio: bytes
    format: str | None = None
    sample_rate_hz: int | None = None


class InputCommit(ClientEvent, tag="input_audio_buffer.commit", kw_only=True):
    """Turns the buffered audio into a user item. `response_create` requests a response."""

    response_create: bool | None = None


class InputClear(ClientEvent, tag="input_audio_buffer.clear", kw_only=True):
    """Discards the audio that has not been committed."""


class KeyPress(ClientEvent, tag="input_audio_buffer.dtmf", kw_only=True):
    """Reports that the caller has pressed a key of a phone. The model gets it as a message."""

    key: Annotated[str, Meta(pattern=r"^[0-9*#A-D]\Z")]


class ItemCreate(ClientEvent, tag="conversation.item.create", kw_only=True):
    """Adds an item to the conversation, without requesting a response."""

    item: NewItem
    previous_item_id: Name | None = None
    """The item to insert after, or `root` to insert first. By default the new item goes last."""


class ItemRetrieve(ClientEvent, tag="conversation.item.retrieve", kw_only=True):
    """Requests a copy of an item, without its audio."""

    item_id: Name


class ItemDelete(ClientEvent, tag="conversation.item.delete", kw_only=True):
    item_id: Name


class ItemTruncate(ClientEvent, tag="conversation.item.truncate", kw_only=True):
    """Cuts a response's item at `audio_end_ms`, so that the history holds only what was played."""

    item_id: Name
    content_index: Count = 0
    audio_end_ms: Milliseconds


class ResponseCreate(ClientEvent, tag="response.create", kw_only=True):
    """Requests a response. In the duplex dialect, the new response replaces a running response."""

    response: ResponseConfig | None = None


class ResponseCancel(ClientEvent, tag="response.cancel", kw_only=True):
    """Cancels the response `response_id`, or by default the running response."""

    response_id: Name | None = None


class OutputClear(ClientEvent, tag="output_audio_buffer.clear", kw_only=True):
    """Cancels the running response. The server confirms with `OutputCleared`."""

    response_id: Name | None = None


class BargeIn(ClientEvent, tag="barge_in", kw_only=True):
    """Cancels the running response, if there is one, and discards uncommitted audio."""


class PlaybackAck(ClientEvent, tag="playback.ack", kw_only=True):
    """Reports how much of a response has been played. The default is the latest response."""

    played_ms: Milliseconds
    committed_ms: Milliseconds | None = None
    response_id: Name | None = None
    item_id: Name | None = None
    truncate: bool = False
    """Whether playback has stopped for good, at `committed_ms` if given, as in `ItemTruncate`."""


class TurnSignal(ClientEvent, tag="turn.signal", kw_only=True):
    """Interrupts the response if `event` names an interruption. Otherwise gets a `TurnEvent`."""

    event: Name


class _TurnCommit(InputCommit, tag="input.commit", kw_only=True):
    response_create: bool | None = True


_ALIASES = {
    "close": SessionClose,
    "close_session": SessionClose,
    "input.cancel": BargeIn,
    "audio.playback_ack": PlaybackAck,
    "signal_turn": TurnSignal,
}


def _event_union() -> object:
    union: object = _TurnCommit
    aliases = [
        msgspec.defstruct(original.__name__, [], bases=(original,), tag=alias, kw_only=True)
        for alias, original in _ALIASES.items()
    ]
    for kind in (*ClientEvent.__subclasses__(), *aliases):
        union = kind | union
    return union


_decoder: msgspec.json.Decoder[ClientEvent] = msgspec.json.Decoder(_event_union())


def decode_client_event(text: str | bytes) -> ClientEvent:
    """Parse one client event, ignoring unknown fields. Raises `StaylineError` if it is invalid."""
    return parse(_decoder, text)


def parse(decoder: msgspec.json.Decoder[_T], text: str | bytes) -> _T:
    # Parsing millions of JSON values would stall other sessions. Audio counts as one value.
    if len(text) > _MAX_VALUES and _count_values(text) > _MAX_VALUES:
        raise StaylineError("event_too_large", f"An event holds at most {_MAX_VALUES} JSON values")
    try:
        return decoder.decode(text)
    except msgspec.ValidationError as error:
        problem = str(error)
        if problem.startswith("Invalid value") and problem.endswith("`$.type`"):
            name = problem.removeprefix("Invalid value ").removesuffix(" - at `$.type`")
            raise StaylineError("unknown_event", f"Unknown event type {name}") from None
        code = "bad_audio" if problem.startswith("Invalid base64") else "bad_event"
        raise StaylineError(code, problem) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise StaylineError("invalid_json", _surrogate_error(text) or str(error)) from None
    except RecursionError:
        raise StaylineError("invalid_json", "JSON is nested too deeply") from None


def _count_values(text: str | bytes) -> int:
    """Return an upper bound on the number of JSON values, without parsing the text."""
    marks: Any = (",", "[", "{") if isinstance(text, str) else (b",", b"[", b"{")
    # Search first: `find` is much faster than `count`, and audio has none of these characters.
    return sum(
        text.count(mark, start, start + _BLOCK)
        for start in range(0, len(text), _BLOCK)
        for mark in marks
        if text.find(mark, start, start + _BLOCK) >= 0
    )


def _surrogate_error(text: str | bytes) -> str | None:
    """Return an error message if the text contains half of a surrogate pair.

    JavaScript produces this when it cuts a string in the middle of an emoji. The JSON parser would
    wrongly report that the input is truncated.
    """
    start = text[:_SURROGATE_SEARCH_LENGTH]
    escapes = _ESCAPE.finditer(start if isinstance(start, str) else start.decode(errors="replace"))
    half = next((escape[0] for escape in escapes if escape[1]), None)
    return half and f"{half} is half of a surrogate pair"
