"""Serves one media stream of a phone call."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio
import msgspec
import structlog
from aiohttp import WSCloseCode, WSMsgType, web

from broker import Loss
from broker.schema.entries import AudioFrame, Decoded
from gateway.metrics import EVENTS_RECEIVED, MEDIA_CALLS, SOCKETS
from gateway.phone.line import Line
from gateway.phone.providers import Message, Provider, decode_message
from gateway.session.backpressure import MAX_BACKLOG, wait_for_worker
from gateway.session.caller_connection import CallerConnection
from gateway.session.handshake import Admission
from gateway.session.playback import seconds_to_play_out
from gateway.session.rate_limit import RateLimit
from gateway.settings import GatewaySettings
from gateway.websocket.socket import Socket, to_frame
from stayline import StaylineError, events

_log = structlog.get_logger()

_TICK = 0.5
_RECORD_TIMEOUT = 3.0
_MAX_SILENT_PINGS = 3


async def refuse(socket: Socket, provider: str, error: StaylineError) -> None:
    """Close a stream. Also log the cause, because providers rarely show a close frame's reason."""
    log = _log.info if error.code == "session_closed" else _log.warning
    log("phone stream refused", provider=provider, code=error.code, cause=error.message)
    code = WSCloseCode.TRY_AGAIN_LATER if error.retryable else WSCloseCode.POLICY_VIOLATION
    await socket.close_gracefully(code, f"{error.code}: {error.message}")


class PhoneConnection(CallerConnection):
    # A provider dials again only a few times, and speech in the gap is lost. So a drain waits.
    will_resume = False

    def __init__(
        self,
        socket: Socket,
        provider: Provider,
        admission: Admission,
        settings: GatewaySettings,
        on_start_or_end: Callable[[str], None],
        record_call: Callable[[], Awaitable[None]],
    ) -> None:
        super().__init__(admission, settings, on_start_or_end)
        self._socket = socket
        self._provider = provider
        self._record_call = record_call
        self._line = Line(socket, provider, self._attachment)
        self._rate_limit = RateLimit(
            settings.max_event_rate, self._attachment.lease, lambda e: self._warn_once(e.code)
        )
        self._has_started = False
        self._heard_at = time.monotonic()
        self._warned: set[str] = set()

    @property
    def unsent_bytes(self) -> int:
        return self._line.playback.unsent

    async def run(self, request: web.Request) -> None:
        attachment, refusal = self._attachment, None
        attachment.listen_decoded(self._deliver, self._on_loss)
        # A new call must not take this session's slot while the provider dials again.
        attachment.acknowledge(0, by_client=True)
        if self._is_resumed:
            self._line.clear()
        in_progress = MEDIA_CALLS.labels(self._provider.name).track_inprogress()
        try:
            with self._scope, SOCKETS.track_inprogress(), in_progress:
                self._background.start(self._read)
                await self._wait_for_worker(request)
                self._has_started = True
                self._note_start()
                # Even a call that ends at once needs its record, or a redial would open it again.
                with anyio.move_on_after(_RECORD_TIMEOUT, shield=True), suppress(StaylineError):
                    await self._record_call()
                self._background.start(self._keep_recorded)
                await self._watch()
        except StaylineError as error:
            refusal = error
        finally:
            loss = attachment.loss
            await self._release_session(has_started=self._has_started)
        if refusal is not None:
            await refuse(self._socket, self._provider.name, refusal)
        elif self._hung_up or (loss and loss.kind in ("ended", "state_lost")):
            reason = loss.reason if loss else "client_close"
            await self._socket.close_gracefully(WSCloseCode.OK, reason)

    async def _keep_recorded(self) -> None:
        while True:
            await asyncio.sleep(self._settings.ping_interval)
            with suppress(StaylineError):
                await self._record_call()

    async def _watch(self) -> None:
        """Return when the provider has stopped answering."""
        interval, pinged_at = self._settings.ping_interval, time.monotonic()
        while (now := time.monotonic()) - self._heard_at < interval * _MAX_SILENT_PINGS:
            if now - pinged_at >= interval:
                pinged_at = now
                self._socket.write_frames(to_frame(b"", WSMsgType.PING))
            self._line.check_marks()
            self._stop_if_played_out()
            await asyncio.sleep(min(_TICK, interval))
        self._why_detached = "missed_pongs"

    # From the session

    def _deliver(self, first: int, entries: list[Decoded]) -> None:
        for number, event in enumerate(entries, first):
            if (text := self._line.playback.add(number, event)) is not None:
                self._log_if_error(text)
        self._line.fill()
        if not self._has_started:
            self._wakeup.wake()

    def _log_if_error(self, event: str) -> None:
        """A phone cannot show an `error` event, such as a worker's refusal of a key press."""
        with suppress(msgspec.DecodeError):
            code = msgspec.json.decode(event, type=events.Error).error.code
            self._warn_once("phone call had an error", code=code)

    def _on_loss(self, loss: Loss) -> None:
        self._wakeup.wake()
        if self._has_started or loss.kind != "ended":
            self._line.playback.running = None
            self._scope.deadline = anyio.current_time() + seconds_to_play_out(loss)
            self._stop_if_played_out()

    def _stop_if_played_out(self) -> None:
        if self._attachment.loss is not None and self._line.playback.is_idle:
            self._scope.cancel()

    # From the provider

    async def _read(self) -> None:
        attachment, timeout = self._attachment, self._settings.backpressure_timeout
        with suppress(ConnectionError):
            while not self._hung_up:
                kind, data, _ = await self._socket.receive()
                self._mark_alive()
                if kind is WSMsgType.PING:
                    self._socket.try_write(to_frame(bytes(data), WSMsgType.PONG))
                elif kind in (WSMsgType.TEXT, WSMsgType.BINARY):
                    self._handle(data)
                elif kind is not WSMsgType.PONG:
                    self._hung_up = kind is WSMsgType.CLOSE and data in self._provider.hang_up_codes
                    break
                if attachment.backlog >= MAX_BACKLOG:
                    await wait_for_worker(attachment, timeout, self._mark_alive)
                if self._rate_limit.charge(len(data)):
                    await self._rate_limit.pause()
        self._scope.cancel()

    def _mark_alive(self) -> None:
        self._heard_at = time.monotonic()

    def _handle(self, data: bytes) -> None:
        EVENTS_RECEIVED.count += 1
        try:
            self._apply(decode_message(data))
        except (ValueError, RecursionError) as error:
            self._warn_once("phone message ignored", cause=str(error)[:200])

    def _apply(self, message: Message) -> None:
        if message.event == "media" and message.media:
            if message.media.track.startswith("inbound") and self._attachment.loss is None:
                format = self._provider.start.format.encoding
                frame = AudioFrame(
                    "input_audio_buffer.append", message.media.payload, format=format
                )
                self._attachment.writer.append_audio(frame)
        elif message.event in ("mark", "playedStream"):
            self._line.on_mark(message.played_mark or "")
            self._stop_if_played_out()
        elif message.event == "dtmf" and message.dtmf:
            press = {"type": "input_audio_buffer.dtmf", "key": message.dtmf.digit.upper()}
            command = msgspec.json.encode(msgspec.convert(press, events.KeyPress))
            self._attachment.append(command.decode())
        elif message.event == "stop":
            self._hung_up = True
        elif message.event == "error":
            cause = bytes(message.payload)[:200].decode(errors="replace")
            self._warn_once("phone provider reported an error", cause=cause)
        elif message.event != "clearedAudio":
            self._warn_once("phone message ignored", cause=f"unexpected {message.event[:32]!r}")

    def _warn_once(self, event: str, **fields: str) -> None:
        if event not in self._warned:
            self._warned.add(event)
            self._log.warning(event, provider=self._provider.name, **fields)
