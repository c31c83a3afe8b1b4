"""Translates the messages of each phone provider. Audio to the caller is always mu-law at 8 kHz."""

import re
from abc import ABC, abstractmethod
from typing import Annotated, Any, ClassVar, NamedTuple

import msgspec
from msgspec import Meta, Raw, Struct

from stayline import AudioFormat, StaylineError

MU_LAW, _A_LAW = AudioFormat("g711_ulaw", 8000), AudioFormat("g711_alaw", 8000)

_Id = Annotated[str, Meta(min_length=1, max_length=512)]


class Start(NamedTuple):
    call_id: str
    format: AudioFormat
    parameters: dict[str, str]
    """The custom parameters, and the numbers `from` and `to` if the provider sends them."""


class _Media(Struct):
    payload: bytes
    track: str = "inbound"


class _Mark(Struct):
    name: str


class _Key(Struct):
    digit: str


class Message(Struct):
    """Any message from any provider. The three differ in little but their `start`."""

    event: str
    media: _Media | None = None
    dtmf: _Key | None = None
    mark: _Mark | None = None
    name: str | None = None
    """The mark's name, in Plivo's `playedStream`."""
    start: Raw = Raw(b"null")
    extra_headers: Raw = Raw(b'""')
    payload: Raw = Raw(b"null")
    """The details of Telnyx's `error`."""

    @property
    def played_mark(self) -> str | None:
        return self.mark.name if self.mark else self.name


decode_message = msgspec.json.Decoder(Message).decode


class Provider(ABC):
    """One stream of one provider. The constructor raises if the `start` message is unusable."""

    name: ClassVar[str]
    hang_up_codes: ClassVar[tuple[int, ...]] = ()
    """The close codes that mean a hang-up without a `stop` message."""
    start: Start

    @abstractmethod
    def __init__(self, message: Message) -> None: ...

    @abstractmethod
    def media(self, audio: bytes) -> dict[str, Any]: ...

    @abstractmethod
    def mark(self, name: str) -> dict[str, Any]:
        """Return a message that the provider answers when it has played all earlier audio."""

    @abstractmethod
    def clear(self) -> dict[str, Any]: ...


class _Format(Struct, rename="camel"):
    encoding: str
    sample_rate: int = 8000

    def require_mu_law(self, advice: str = "") -> AudioFormat:
        if (self.encoding, self.sample_rate) != ("audio/x-mulaw", 8000):
            raise _unsupported(self.encoding, self.sample_rate, advice or "use mu-law at 8000 Hz")
        return MU_LAW


def _unsupported(encoding: str, rate: int, advice: str) -> StaylineError:
    return StaylineError("unsupported_audio_format", f"Got {encoding!r} at {rate} Hz: {advice}")


class _TwilioStart(Struct, rename="camel"):
    call_sid: _Id
    stream_sid: _Id
    media_format: _Format
    custom_parameters: dict[str, str] | None = None


class Twilio(Provider):
    name = "twilio"

    def __init__(self, message: Message) -> None:
        start = msgspec.json.decode(message.start, type=_TwilioStart)
        format = start.media_format.require_mu_law()
        self.start = Start(start.call_sid, format, start.custom_parameters or {})
        self._stream = start.stream_sid

    def media(self, audio: bytes) -> dict[str, Any]:
        return {"event": "media", "streamSid": self._stream, "media": {"payload": audio}}

    def mark(self, name: str) -> dict[str, Any]:
        return {"event": "mark", "streamSid": self._stream, "mark": {"name": name}}

    def clear(self) -> dict[str, Any]:
        return {"event": "clear", "streamSid": self._stream}


class _TelnyxFormat(Struct):
    encoding: str
    sample_rate: int = 8000


class _TelnyxStart(Struct, rename={"caller": "from"}):
    call_control_id: _Id
    media_format: _TelnyxFormat
    caller: str | None = None
    to: str | None = None
    custom_parameters: dict[str, str] | None = None


class Telnyx(Provider):
    name = "telnyx"

    def __init__(self, message: Message) -> None:
        start = msgspec.json.decode(message.start, type=_TelnyxStart)
        encoding, rate = start.media_format.encoding, start.media_format.sample_rate
        format = {"PCMU": MU_LAW, "PCMA": _A_LAW}.get(encoding)
        if format is None or rate != format.sample_rate:
            raise _unsupported(encoding, rate, 'set codec="PCMU"')
        numbers = {name: n for name, n in (("from", start.caller), ("to", start.to)) if n}
        self.start = Start(start.call_control_id, format, (start.custom_parameters or {}) | numbers)

    def media(self, audio: bytes) -> dict[str, Any]:
        return {"event": "media", "media": {"payload": audio}}

    def mark(self, name: str) -> dict[str, Any]:
        return {"event": "mark", "mark": {"name": name}}

    def clear(self) -> dict[str, Any]:
        return {"event": "clear"}


class _PlivoStart(Struct, rename="camel"):
    call_id: _Id
    stream_id: _Id
    media_format: _Format


class Plivo(Provider):
    name = "plivo"
    # Plivo has no `stop`. The code 0 stands for a close frame without a code.
    hang_up_codes = (0, 1000)

    def __init__(self, message: Message) -> None:
        start = msgspec.json.decode(message.start, type=_PlivoStart)
        format = start.media_format.require_mu_law('set contentType="audio/x-mulaw;rate=8000"')
        headers = msgspec.json.decode(message.extra_headers, type=str | None) or ""
        self.start = Start(start.call_id, format, _plivo_parameters(headers))
        self._stream = start.stream_id

    def media(self, audio: bytes) -> dict[str, Any]:
        media = {"contentType": "audio/x-mulaw", "sampleRate": 8000, "payload": audio}
        return {"event": "playAudio", "streamId": self._stream, "media": media}

    def mark(self, name: str) -> dict[str, Any]:
        return {"event": "checkpoint", "streamId": self._stream, "name": name}

    def clear(self) -> dict[str, Any]:
        return {"event": "clearAudio", "streamId": self._stream}


def _plivo_parameters(headers: str) -> dict[str, str]:
    """Plivo's documentation shows `a=1;b=2` and `a=1,b=2`, and its SDK describes JSON."""
    if headers.startswith("{"):
        return msgspec.json.decode(headers, type=dict[str, str])
    pairs = (pair.partition("=") for pair in re.split("[;,]", headers) if pair.strip())
    return {name.strip(): value for name, _, value in pairs}


PROVIDERS: dict[str, type[Provider]] = {kind.name: kind for kind in (Twilio, Telnyx, Plivo)}
