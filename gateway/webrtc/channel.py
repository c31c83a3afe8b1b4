"""Carries a call's events, apart from its audio, over the data channel."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import msgspec
import structlog
from aiortc import RTCDataChannel

from broker import Attachment
from broker.concurrency.background_tasks import Spawn
from broker.concurrency.wakeup import Wakeup
from gateway.metrics import EVENTS_SENT
from gateway.session.backpressure import MAX_BACKLOG, wait_for_worker
from gateway.session.client_events import ClientEvents
from gateway.session.envelope import binary_frame_error
from gateway.session.replies import encode_event, error_event
from gateway.settings import GatewaySettings
from stayline import StaylineError, events

_log = structlog.get_logger()

MAX_MESSAGE = 2**18

# A data channel cannot be paused, so a caller that sends more than this too fast loses its call.
_MAX_UNREAD = 8 * 2**20
_MAX_UNSENT = 2**20
_POLL = 0.05


class Outgoing:
    """Sends events, and knows which logged events the caller may still lack."""

    def __init__(self, cursor: int, *, has_channel: bool) -> None:
        self.channel: RTCDataChannel | None = None
        self.client_acks = False
        self.confirmed = self._cursor = cursor
        self._has_channel = has_channel
        self._waiting: list[str] = []
        self._unconfirmed: deque[int] = deque()

    def open(self, channel: RTCDataChannel, greeting: str) -> None:
        self.channel, waiting, self._waiting = channel, self._waiting, []
        for text in (greeting, *waiting):
            self.send(text)

    @property
    def unsent_bytes(self) -> int:
        return self.channel.bufferedAmount if self.channel else sum(map(len, self._waiting))

    @property
    def needed_from(self) -> int | None:
        return self._unconfirmed[0] if self._unconfirmed else None

    def add_logged(self, number: int, event: str) -> None:
        if number > self._cursor and self._has_channel:
            EVENTS_SENT.count += 1
            self._unconfirmed.append(number)
            self.send(event)

    def confirm(self, number: int) -> None:
        while self._unconfirmed and self._unconfirmed[0] <= number:
            self.confirmed = self._unconfirmed.popleft()

    def confirm_if_sent(self) -> None:
        """Count what has been sent as received, for a caller that sends no acks."""
        is_sent = self.channel and not self.channel.bufferedAmount
        if is_sent and self._unconfirmed and not self.client_acks:
            self.confirm(self._unconfirmed[-1])

    def send(self, text: str) -> None:
        if self.channel is None:
            self._waiting += [text] if self._has_channel else []
        elif self.channel.readyState == "open":
            try:
                self.channel.send(text)
            except ValueError:
                message = f"An event of {len(text)} characters is too large for the data channel"
                _log.warning("event dropped", cause=message)
                with suppress(ValueError):
                    error = error_event(StaylineError("event_too_large", message))
                    self.channel.send(encode_event(error).decode())

    def reply(self, event: events.ServerEvent) -> None:
        self.send(encode_event(event).decode())

    def acknowledge_input(self, number: int) -> None:
        self.reply(events.InputAck(client_event_seq=number))

    async def wait_for_room(self) -> None:
        while self.unsent_bytes > _MAX_UNSENT:
            await asyncio.sleep(_POLL)


class Incoming(ClientEvents):
    def __init__(
        self,
        attachment: Attachment,
        outgoing: Outgoing,
        settings: GatewaySettings,
        spawn: Spawn,
        on_ack: Callable[[], None],
    ) -> None:
        self.max_event_size = min(settings.max_event_size, MAX_MESSAGE)
        super().__init__(attachment, outgoing, settings, self.max_event_size, spawn)
        self._outgoing = outgoing
        self._after_ack = on_ack
        self._unread: deque[str | bytes] = deque()
        self._unread_bytes = 0
        self._arrived = Wakeup()
        self._has_warned_of_format = False

    def add(self, message: str | bytes) -> None:
        if self._unread_bytes <= _MAX_UNREAD:
            self._unread.append(message)
            self._unread_bytes += _cost(message)
            self._arrived.wake()
            if self._unread_bytes > _MAX_UNREAD:
                self._spawn(self._end_for_backpressure)

    async def _end_for_backpressure(self) -> None:
        while self._attachment.loss is None:
            with suppress(StaylineError):
                return await self._attachment.end("input_backpressure")
            await asyncio.sleep(_POLL)

    async def run(self) -> None:
        while self._unread_bytes <= _MAX_UNREAD:
            if not self._unread:
                await self._arrived.wait()
                continue
            self._unread_bytes -= _cost(message := self._unread.popleft())
            if isinstance(message, str):
                await self.handle(message)
            else:
                self._outgoing.reply(error_event(binary_frame_error()))
            if self._attachment.backlog >= MAX_BACKLOG:
                await wait_for_worker(self._attachment, self._backpressure_timeout, lambda: None)
            await self._outgoing.wait_for_room()
            if self._rate_limit.charge(len(message)):
                await self._rate_limit.pause()

    def _on_ack(self, number: int) -> None:
        self._outgoing.client_acks = True
        self._outgoing.confirm(number)
        self._attachment.acknowledge(0, by_client=True)
        self._after_ack()

    def _append(self, entry: str | None, kind: str, client_seq: int) -> None:
        if entry and kind == "session.update":
            entry = self._without_formats(entry)
        super()._append(entry, kind, client_seq)

    def _without_formats(self, text: str) -> str:
        """Remove an update's audio formats, because the tracks' codec is already agreed."""
        with suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
            audio = (event := msgspec.json.decode(text))["session"]["audio"]
            formats = [(audio.get(side) or {}).pop("format", None) for side in ("input", "output")]
            if any(one and one.get("type", "audio/pcm") != "audio/pcm" for one in formats):
                if not self._has_warned_of_format:
                    self._has_warned_of_format = True
                    session = self._attachment.session_id
                    _log.warning("fields ignored", session=session, fields=["format"])
                return msgspec.json.encode(event).decode()
        return text


def _cost(message: str | bytes) -> int:
    return len(message) + 64
