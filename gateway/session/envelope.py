"""Parses what the gateway needs of a client event: its type, number and id, and its audio."""

import re

import msgspec

from broker.schema.entries import AudioFrame
from stayline import StaylineError
from stayline.events import decode_client_event

_NUMBER = re.compile(r'"client_event_seq"\s*:\s*([0-9]{1,15})\b')


class Envelope(msgspec.Struct, gc=False):
    type: str
    client_event_seq: int | None = None
    event_id: str | None = None


class Rejected(Exception):
    """The gateway rejects an event. The event's sequence number, if any, is still used up."""

    def __init__(self, error: StaylineError, envelope: Envelope) -> None:
        self.error = error
        self.envelope = envelope


_decode = msgspec.json.Decoder(Envelope).decode
decode_text_append = msgspec.json.Decoder(AudioFrame).decode
decode_binary_append = msgspec.msgpack.Decoder(AudioFrame).decode


def parse_envelope(text: str, limit: int) -> Envelope:
    try:
        envelope = _decode(text)
    except (msgspec.DecodeError, RecursionError):
        envelope = None
    # A character is at most four bytes.
    if len(text) * 4 > limit and (len(text) if text.isascii() else len(text.encode())) > limit:
        raise Rejected(too_large(limit), envelope or _recover_envelope(text))
    if envelope is None:
        raise Rejected(_parse_error(text), _recover_envelope(text))
    return envelope


def reject_binary(data: bytes, limit: int) -> Rejected:
    """Explain why a binary frame is not an append of at most `limit` bytes."""
    try:
        envelope = msgspec.msgpack.decode(data, type=Envelope)
    except (ValueError, RecursionError):
        return Rejected(binary_frame_error(), Envelope(""))
    return Rejected(too_large(limit) if len(data) > limit else binary_frame_error(), envelope)


def binary_frame_error() -> StaylineError:
    message = "Binary frames can only append audio, as MessagePack: send JSON in text frames"
    return StaylineError("bad_event", message)


def too_large(limit: int) -> StaylineError:
    return StaylineError("event_too_large", f"An event may be at most {limit / 2**20:.3g} MiB")


def _parse_error(text: str) -> StaylineError:
    try:
        decode_client_event(text)
    except StaylineError as error:
        return error
    return StaylineError("invalid_json", "JSON is nested too deeply")


def _recover_envelope(text: str) -> Envelope:
    """Find the number of an unparsable event. Without it, every later event would be a gap."""
    match = _NUMBER.search(text)
    return Envelope("", int(match[1]) if match else None)


class InputNumbers:
    """Checks that a client numbers its events 1, 2, 3 and so on."""

    def __init__(self, last: int) -> None:
        self._last = last

    def admit(self, number: int) -> bool:
        """Use up the next number. Returns false for a duplicate, and raises for a gap."""
        if 0 < number <= self._last:
            return False
        if number != self._last + 1:
            message = f"Expected client_event_seq {self._last + 1}, got {number}"
            raise StaylineError("client_event_seq_gap", message)
        self._last = number
        return True
