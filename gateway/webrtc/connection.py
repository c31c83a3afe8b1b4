"""Serves one peer connection, from the answer until the call ends or moves."""

import asyncio
from collections.abc import Callable

import anyio
import msgspec
from aiohttp import web
from aiortc import RTCDataChannel

from broker import Loss
from broker.schema.entries import AudioFrame, Decoded
from gateway.metrics import MEDIA_CALLS, SOCKETS
from gateway.session.backpressure import MAX_BACKLOG, wait_for_worker
from gateway.session.caller_connection import CallerConnection
from gateway.session.handshake import Admission
from gateway.session.playback import Playback, seconds_to_play_out
from gateway.session.replies import new_event_id
from gateway.settings import GatewaySettings
from gateway.webrtc.audio import FORMAT, FRAME_BYTES, Microphone, Speaker
from gateway.webrtc.channel import Incoming, Outgoing
from gateway.webrtc.peer import Peer
from stayline import events

_TICK = 0.5
# The last audio needs this long to get through the caller's jitter buffer.
_LAST_AUDIO_SECONDS = 0.2
_CLOSE_TIMEOUT = 2.0
# A track cannot be paused, so audio is dropped if this much input is waiting for the worker.
_MAX_AUDIO_BACKLOG = MAX_BACKLOG + 2**20


class WebRtcConnection(CallerConnection):
    def __init__(
        self,
        peer: Peer,
        admission: Admission,
        settings: GatewaySettings,
        on_start_or_end: Callable[[str], None],
    ) -> None:
        super().__init__(admission, settings, on_start_or_end)
        self._peer = peer
        attachment, spawn = self._attachment, self._background.start
        self._playback = Playback(attachment, FORMAT, self._on_clear)
        has_channel = peer.connection.sctp is not None
        self._outgoing = Outgoing(admission.resumed_from or 0, has_channel=has_channel)
        self._incoming = Incoming(attachment, self._outgoing, settings, spawn, self._store_position)
        self._has_connected = self._is_behind = False
        self._playing: str | None = None
        """The id of the response that the caller is hearing."""

    @property
    def will_resume(self) -> bool:
        knows_how = self._is_resumed or self._outgoing.client_acks
        return self._outgoing.channel is not None and knows_how

    @property
    def unsent_bytes(self) -> int:
        return self._playback.unsent + self._outgoing.unsent_bytes

    async def run(self, request: web.Request, send_answer: Callable[[str, str], None]) -> None:
        """Serve the call. `send_answer` gets the session's id and the SDP of the answer."""
        attachment, connection = self._attachment, self._peer.connection
        attachment.listen_decoded(self._deliver, self._on_loss)
        connection.on("connectionstatechange", self._on_state)
        connection.on("datachannel", self._on_channel)
        Microphone(self._peer.receiver, self._on_audio)
        try:
            await self._wait_for_worker(request)
            send_answer(attachment.session_id, await self._peer.answer(Speaker(self._next_frame)))
            in_progress = MEDIA_CALLS.labels("webrtc").track_inprogress()
            self._scope.deadline = anyio.current_time() + self._settings.handshake_timeout
            with self._scope, SOCKETS.track_inprogress(), in_progress:
                self._background.start(self._incoming.run)
                await self._watch()
        finally:
            loss = attachment.loss
            if not self._has_connected and loss is None:
                advice = "check --webrtc-host, and that callers can reach the gateway's UDP ports"
                self._log.warning("WebRTC did not connect", advice=advice)
            await self._release_session(has_started=self._has_connected)
            with anyio.move_on_after(_CLOSE_TIMEOUT, shield=True):
                await self._send_last_event(loss)

    async def _watch(self) -> None:
        """Return once the session has ended, and the caller has heard all of it."""
        while not (self._has_connected and self._attachment.loss and self._playback.is_idle):
            with anyio.move_on_after(_TICK) as tick:
                await self._wakeup.wait()
            if tick.cancelled_caught:
                self._outgoing.confirm_if_sent()
                self._store_position()
        await asyncio.sleep(_LAST_AUDIO_SECONDS)

    async def _send_last_event(self, loss: Loss | None) -> None:
        """Tell a client that resumes why it must not. A data channel closes without a reason."""
        attachment, outgoing = self._attachment, self._outgoing
        if self._playback.closing_event is not None:
            outgoing.send(self._playback.closing_event)
        elif self.will_resume and loss is not None and loss.kind == "replaced":
            id, generation = attachment.session_id, attachment.fence.number
            outgoing.reply(events.SessionReplaced(session_id=id, attachment_generation=generation))
        elif self.will_resume and loss is not None and loss.kind != "dropped":
            outgoing.reply(
                events.SessionClosed(session_id=attachment.session_id, reason=loss.reason)
            )
        if (channel := outgoing.channel) is not None and channel.readyState == "open":
            closed = asyncio.Event()
            channel.on("close", closed.set)
            channel.close()
            await closed.wait()

    # The peer connection

    def _on_state(self) -> None:
        state = self._peer.connection.connectionState
        if state == "connected" and not self._has_connected:
            self._has_connected = True
            self._note_start()
            self._scope.deadline = float("inf")
            if (loss := self._attachment.loss) is not None:
                self._on_loss(loss)
        elif state in ("closed", "failed"):
            self._on_closed(is_clean=state == "closed")

    def _on_closed(self, *, is_clean: bool = True) -> None:
        if not self._scope.cancel_called:
            # A client that resumes also closes a connection that it has given up on.
            self._hung_up = is_clean and self._has_connected and not self.will_resume
            self._scope.cancel()

    def _on_channel(self, channel: RTCDataChannel) -> None:
        if self._outgoing.channel is not None:
            self._log.warning("data channel refused", cause="a call has only one")
            return channel.close()
        channel.on("message", self._incoming.add)
        channel.on("close", self._on_closed)
        greeting = self._greeting(self._incoming.max_event_size)
        self._outgoing.open(channel, msgspec.json.encode(greeting).decode())

    # Audio from the caller

    def _on_audio(self, audio: bytes) -> None:
        attachment = self._attachment
        if attachment.backlog >= MAX_BACKLOG and not self._is_behind:
            self._is_behind = True
            self._background.start(self._wait_until_caught_up)
        is_over = self._incoming.is_closing or attachment.loss is not None
        if attachment.backlog < _MAX_AUDIO_BACKLOG and not (is_over or self._scope.cancel_called):
            attachment.writer.append_audio(AudioFrame("input_audio_buffer.append", audio))

    async def _wait_until_caught_up(self) -> None:
        await wait_for_worker(self._attachment, self._settings.backpressure_timeout, lambda: None)
        self._is_behind = False

    # Events and audio to the caller

    def _deliver(self, first: int, entries: list[Decoded]) -> None:
        for number, entry in enumerate(entries, first):
            if (event := self._playback.add(number, entry)) is not None:
                self._outgoing.add_logged(number, event)
        if not self._has_connected:
            self._wakeup.wake()

    def _on_loss(self, loss: Loss) -> None:
        self._playback.running = None
        self._wakeup.wake()
        if self._has_connected:
            self._scope.deadline = anyio.current_time() + seconds_to_play_out(loss)

    def _next_frame(self) -> bytes:
        playback, audio = self._playback, b""
        if self._playing not in (None, playback.next_response, playback.running):
            self._report("stopped", self._playing or "")
            self._playing = None
        is_ready = playback.unsent >= (FRAME_BYTES if playback.running else 1)
        if is_ready and not self._scope.cancel_called:
            if self._playing != playback.next_response:
                self._playing = playback.next_response
                self._report("started", self._playing or "")
            audio = playback.take(FRAME_BYTES)
            playback.mark_played(playback.sent)
            self._store_position()
        return audio

    def _store_position(self) -> None:
        self._attachment.events_confirmed = self._outgoing.confirmed
        self._playback.store(self._outgoing.needed_from)

    def _on_clear(self, response_id: str) -> None:
        self._playing = None
        self._store_position()
        self._report("cleared", response_id)

    def _report(self, change: str, response_id: str) -> None:
        event = {
            "type": f"output_audio_buffer.{change}",
            "event_id": new_event_id(),
            "response_id": response_id,
        }
        self._outgoing.send(msgspec.json.encode(event).decode())
