"""Callers that cost their machine little, so that a benchmark measures the stack and not them.

Each does on the wire what `stayline.connect` does: it numbers its input, acknowledges events,
resumes on the next gateway and sends again what was not stored.
"""

import asyncio
import base64
import itertools
import random
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

import msgspec
import picows

from bench.callers import FORMAT, FRAME_BYTES, FRAME_SECONDS, Listener, all_hear_more

_ACK_EVERY = 32
_APPEND = b'{"type":"input_audio_buffer.append","client_event_seq":%d,"audio":%s}'
_ACK = b'{"type":"session.event_ack","server_event_seq":%d}'
_STREAM = {"sample_rate_hz": FORMAT.sample_rate}
_OPENING = {"type": "session.update", "session": {"audio": {"input": _STREAM, "output": _STREAM}}}
# So many that a frame which is lost, repeated or another call's is not the one expected.
_NOISE = [b'"%s"' % base64.b64encode(random.Random(n).randbytes(FRAME_BYTES)) for n in range(4099)]


class _Session(msgspec.Struct):
    id: str


class _Event(msgspec.Struct):
    type: str
    server_event_seq: int | None = None
    delta: msgspec.Raw = msgspec.Raw()
    session: _Session | None = None
    resume_token: str = ""
    last_received_client_event_seq: int = 0


_decode = msgspec.json.Decoder(_Event).decode


class LightCaller(Listener, picows.WSListener):
    """Streams noise to `echo` in real time, and compares each delta with what it sent."""

    def __init__(self, urls: Sequence[str], seed: int) -> None:
        super().__init__()
        self._loop = asyncio.get_running_loop()
        self.opened = asyncio.Event()
        self.done: asyncio.Future[None] = self._loop.create_future()
        self._urls = itertools.cycle(urls)
        self._chance = random.Random(seed)
        self._first_frame = self._chance.randrange(len(_NOISE))
        self._socket: picows.WSTransport | None = None
        self._session_id = self._token = ""
        self._spoken = self._cursor = 0

    async def run(self) -> None:
        while not self.done.done():
            url = f"{next(self._urls)}/v1/realtime?duplex=1&model=echo"
            socket, _ = await picows.ws_connect(lambda: self, url, use_aiofastnet=False)
            try:
                await socket.wait_disconnected()
            finally:
                socket.disconnect()
        await self.done

    def speak(self) -> None:
        # Real callers are not in step with each other.
        self._began = time.monotonic() + self._chance.uniform(0, FRAME_SECONDS)
        self._speak_what_is_due()

    def _speak_what_is_due(self) -> None:
        while (wait := self._began + self._spoken * FRAME_SECONDS - time.monotonic()) < 0.001:
            self._spoken += 1
            self._send_frame(self._spoken)
        if not self.finishing:
            self._loop.call_later(wait, self._speak_what_is_due)

    def _frame(self, number: int) -> bytes:
        return _NOISE[(self._first_frame + number) % len(_NOISE)]

    def _send_frame(self, number: int) -> None:
        self._send(_APPEND % (number, self._frame(number)))

    def _send(self, event: bytes) -> None:
        if self._socket is not None:
            self._socket.send(picows.WSMsgType.TEXT, event)

    def on_ws_connected(self, transport: picows.WSTransport) -> None:
        resume = {
            "type": "session.resume",
            "session_id": self._session_id,
            "resume_token": self._token,
            "last_received_server_event_seq": self._cursor,
        }
        first = msgspec.json.encode(resume if self._token else _OPENING)
        transport.send(picows.WSMsgType.TEXT, first)

    def on_ws_disconnected(self, transport: picows.WSTransport) -> None:
        self._socket = None

    def on_ws_frame(self, transport: picows.WSTransport, frame: picows.WSFrame) -> None:
        if frame.msg_type == picows.WSMsgType.CLOSE:
            transport.send_close(frame.get_close_code())
        elif frame.msg_type == picows.WSMsgType.TEXT and not self.done.done():
            text = frame.get_payload_as_bytes()
            if not self._accept(transport, _decode(text)):
                self.done.set_exception(AssertionError(f"Did not expect {text[:200]!r}"))
            elif self.finishing and len(self.arrivals) == self._spoken:
                self.done.set_result(None)
            if self.done.done():
                transport.disconnect()

    def _accept(self, transport: picows.WSTransport, event: _Event) -> bool:
        if event.server_event_seq is not None:
            self._cursor += 1
            if event.server_event_seq != self._cursor:
                return False
            if self._cursor % _ACK_EVERY == 0:
                self._send(_ACK % self._cursor)
        if event.type == "response.output_audio.delta":
            self.arrivals.append(time.monotonic())
            return bytes(event.delta) == self._frame(len(self.arrivals))
        if event.resume_token and event.session is not None:
            self._socket, self._session_id = transport, event.session.id
            self._token = event.resume_token
            self.opened.set()
            for number in range(event.last_received_client_event_seq, self._spoken):
                self._send_frame(number + 1)
        return event.type not in ("error", "response.done", "session.closed")


@asynccontextmanager
async def calling_lightly(urls: Sequence[str], count: int) -> AsyncIterator[list[LightCaller]]:
    """Calls that are all under way. Leaving the block waits until each has had every frame back."""
    async with asyncio.TaskGroup() as tasks:
        callers = [LightCaller(urls, seed) for seed in range(count)]
        for caller in callers:
            tasks.create_task(caller.run())
            await caller.opened.wait()
        for caller in callers:
            caller.speak()
        await all_hear_more(callers)
        yield callers
        for caller in callers:
            caller.finishing = True
