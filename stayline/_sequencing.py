"""Tracks the client's input and event sequence numbers. This module does no I/O."""

from collections import deque
from itertools import islice

import msgspec

from stayline._errors import StaylineError
from stayline.events import MAX_EVENT_BYTES, ClientEvent, InputAppend

# The limit on unacknowledged input. The client's acks wait behind its input on the socket, so this
# limit must stay below the server's 8 MiB limit on unacknowledged events.
_WINDOW_BYTES = 4 * 2**20
# Longer audio is sent as JSON, which has a higher size limit.
_MAX_BINARY_AUDIO = 2**19
_FRAME_OVERHEAD = 256


def _size_as_json(frame: bytes) -> int:
    """Return a frame's size as the server's limits count it, whatever its encoding."""
    return (len(frame) if frame.startswith(b"{") else len(frame) * 4 // 3) + _FRAME_OVERHEAD


class UnackedInput:
    """Numbers the client's events, and keeps each event until the server has stored it."""

    def __init__(self) -> None:
        self.acked = 0
        self._max_size = MAX_EVENT_BYTES
        self._sent = 0
        self._frames: deque[bytes] = deque()
        self._bytes = 0

    @property
    def full(self) -> bool:
        return self._bytes >= _WINDOW_BYTES

    @property
    def head(self) -> int:
        return self.acked + len(self._frames)

    def set_size_limit(self, max_event_size: int | None) -> None:
        """Refuse events of twice the gateway's `max_event_size` or more.

        Below that size, the gateway answers an oversized event with an error. From that size on,
        the gateway closes the socket, and every resume would resend the same event.
        """
        self._max_size = min(2 * (max_event_size or MAX_EVENT_BYTES) - 1, MAX_EVENT_BYTES)

    def add(self, event: ClientEvent | bytes) -> None:
        if isinstance(event, bytes):
            frame = b'{"client_event_seq":%d,%b' % (self.head + 1, event.lstrip()[1:])
        else:
            event = msgspec.structs.replace(event, client_event_seq=self.head + 1)
            encode = msgspec.msgpack.encode if self._is_short_audio(event) else msgspec.json.encode
            frame = encode(event)
        if len(frame) > self._max_size:
            message = f"The event is {len(frame)} bytes; the gateway reads at most {self._max_size}"
            raise StaylineError("event_too_large", message)
        self._frames.append(frame)
        self._bytes += _size_as_json(frame)

    def _is_short_audio(self, event: ClientEvent) -> bool:
        audio = event.audio if isinstance(event, InputAppend) else None
        # Stay well below the limit, because a later gateway may need this frame as JSON.
        return isinstance(audio, bytes) and len(audio) <= min(_MAX_BINARY_AUDIO, self._max_size / 4)

    @property
    def has_unsent(self) -> bool:
        return self._sent < self.head

    def take_unsent(self) -> list[bytes]:
        """Return the frames to send. Short appends are MessagePack, and the others are JSON."""
        unsent = list(islice(reversed(self._frames), self.head - self._sent))
        self._sent = self.head
        return unsent[::-1]

    def acknowledge(self, number: int) -> None:
        while self.acked < number and self._frames:
            self._bytes -= _size_as_json(self._frames.popleft())
            self.acked += 1

    def rewind(self, received: int) -> None:
        """After a resume, mark everything after the sequence number `received` as unsent."""
        if received < self.acked:
            raise StaylineError("state_lost", "The server has lost input that it had acknowledged")
        self.acknowledge(received)
        self._sent = self.acked


class MissedEvent(Exception):
    """A sequence number was skipped. A resume replays the event, if Redis still has the event."""


class EventCursor:
    """Accepts numbered events in order. It drops duplicates and raises `MissedEvent` at a gap."""

    def __init__(self, *, allows_gaps: bool = False) -> None:
        self._allows_gaps = allows_gaps
        self.received = 0
        self.consumed = 0

    def admit(self, number: int | None) -> bool:
        if number is None:
            return True
        if number <= self.received:
            return False
        if number > self.received + 1 and not self._allows_gaps:
            raise MissedEvent(f"expected event {self.received + 1}, got {number}")
        self.received = number
        return True
