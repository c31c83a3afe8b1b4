"""One caller who streams noise to an echo, and knows each byte that should come back."""

import asyncio
import base64
import random
import time
from functools import cache

import picows

from stayline import AudioFormat, StaylineError
from stayline_cli.load.tally import Tally

FORMAT = AudioFormat()
FRAME_SECONDS = 0.02
FRAME_BYTES = FORMAT.byte_count(FRAME_SECONDS)

# So many that a frame which is lost, repeated or another call's is not the one expected.
_DIFFERENT_FRAMES = 4099
# Longer than between a gateway's own pings, so that an idle caller adds none.
_QUIET_LINK, _PONG_PATIENCE = 8, 2


@cache
def _noise() -> list[bytes]:
    chance = random.Random(0)
    frames = (chance.randbytes(FRAME_BYTES) for _ in range(_DIFFERENT_FRAMES))
    return [b'"%s"' % base64.b64encode(frame) for frame in frames]


class Caller(picows.WSListener):
    """A subclass speaks one protocol. Its frames are JSON strings of base64."""

    def __init__(self, number: int) -> None:
        self.opened: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.failure: StaylineError | None = None
        self.spoken = self.heard = 0
        self.round_trips = Tally()
        self.longest_silence = 0.0
        self.first_due = 0.0
        self._heard_at: float | None = None
        self._noise = _noise()
        self._first_frame = number * 61
        self._socket: picows.WSTransport | None = None

    async def run(self) -> None:
        """Connect, and return once the call is over."""
        raise NotImplementedError

    def send_frame(self, number: int) -> None:
        raise NotImplementedError

    def on_text(self, transport: picows.WSTransport, text: bytes) -> None:
        raise NotImplementedError

    def hang_up(self) -> None:
        if self._socket is not None:
            self._socket.disconnect()

    def frame(self, number: int) -> bytes:
        return self._noise[(self._first_frame + number) % _DIFFERENT_FRAMES]

    def speak(self, due: float) -> None:
        """Nothing that comes back decides when this is called, so a stall cannot hide itself."""
        if not self.spoken:
            self.first_due = due
        self.spoken += 1
        self.send_frame(self.spoken)

    def hear(self, frame: bytes | memoryview) -> None:
        if frame != self.frame(self.heard + 1) or self.heard >= self.spoken:
            return self.fail("wrong_audio", f"Frame {self.heard + 1} is not the one that was sent")
        now = time.monotonic()
        self.round_trips.add(now - self.first_due - self.heard * FRAME_SECONDS)
        if now - (self._heard_at or now) > self.longest_silence:
            self.longest_silence = now - (self._heard_at or now)
        self._heard_at = now
        self.heard += 1

    def stop_waiting(self) -> None:
        """What has not come back is at least as late as it is now."""
        now = time.monotonic()
        for number in range(self.heard, self.spoken):
            self.round_trips.add(now - self.first_due - number * FRAME_SECONDS)
        self.longest_silence = max(self.longest_silence, now - (self._heard_at or self.first_due))

    @property
    def is_waiting(self) -> bool:
        return self.heard < self.spoken and self.failure is None

    def fail(self, code: str, message: str, *, retryable: bool = False) -> None:
        if self.failure is None:
            self.failure = StaylineError(code, message, retryable=retryable)
            self.hang_up()

    def send(self, text: bytes) -> None:
        if self._socket is not None:
            self._socket.send(picows.WSMsgType.TEXT, text)

    def on_open(self, transport: picows.WSTransport) -> None:
        self._socket = transport
        if not self.opened.done():
            self.opened.set_result(None)

    async def use_socket(self, url: str, headers: dict[str, str] | None = None) -> None:
        socket, _ = await picows.ws_connect(
            lambda: self,
            url,
            extra_headers=headers,
            use_aiofastnet=False,
            max_redirects=0,
            enable_auto_ping=True,
            auto_ping_idle_timeout=_QUIET_LINK,
            auto_ping_reply_timeout=_PONG_PATIENCE,
        )
        try:
            await socket.wait_disconnected()
        finally:
            self._socket = None
            socket.disconnect()

    def on_ws_frame(self, transport: picows.WSTransport, frame: picows.WSFrame) -> None:
        if frame.msg_type == picows.WSMsgType.TEXT:
            self.on_text(transport, frame.get_payload_as_bytes())
        elif frame.msg_type == picows.WSMsgType.CLOSE:
            transport.send_close(frame.get_close_code())
            transport.disconnect()
