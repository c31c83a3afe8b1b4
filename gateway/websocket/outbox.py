"""Queues one socket's output, so that code that reads never waits for a write."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from aiohttp import WSMsgType

from broker.concurrency.background_tasks import Spawn
from broker.schema.entries import Decoded
from gateway.metrics import EVENTS_SENT
from gateway.session.replies import encode_event
from gateway.websocket.receipts import Receipts
from gateway.websocket.socket import Socket, to_frame
from stayline import events

_MAX_REPLIES = 64
_INPUT_ACK_INTERVAL = 0.25
_WRITE_BYTES = 64 * 1024
# A client that reads a long answer slowly answers a ping only when it reaches it. So pings are also
# spread through the output, and the pongs show that the client is still reading.
_BYTES_PER_PING = 128 * 1024


class Outbox:
    """Writes output at once, or queues it while the client is behind.

    The worker bounds logged events: it pauses at 8 MiB unacknowledged. `wait_for_room` bounds
    replies. Only the newest ping, pong and input ack are kept.
    """

    def __init__(
        self,
        socket: Socket,
        receipts: Receipts,
        *,
        greeting: Callable[[], bytes | None],
        spawn: Spawn,
        on_done: Callable[[], None],
    ) -> None:
        self.greeted = False
        self._socket = socket
        self._receipts = receipts
        self._greeting = greeting
        self._spawn = spawn
        self._on_done = on_done
        self._logged: deque[bytes] = deque()
        self._replies: deque[bytes] = deque()
        self._control: dict[WSMsgType, bytes] = {}
        self._input_stored = self._since_ping = 0
        self._input_ack_timer: asyncio.TimerHandle | None = None
        self._input_ack_due = False
        self._close_code: int | None = None
        self._open = self._congested = self._finished = False
        self._room = asyncio.Event()

    def open(self) -> None:
        self._open = True
        self._write()

    def close(self) -> None:
        self._open = False

    def add_logged(self, logged: list[Decoded]) -> None:
        # After the greeting, the queues are empty unless the socket is congested.
        if len(logged) == 1 and self.greeted and self._open and not self._congested:
            if self._socket.try_write(frame := self._socket.frame_of(logged[0])):
                self._count_sent(frame)
            else:
                self._logged.append(frame)
        else:
            self._logged.extend(map(self._socket.frame_of, logged))
        if self._logged or self._control:
            self._write()

    def _count_sent(self, frame: bytes) -> None:
        self._receipts.sent += 1
        EVENTS_SENT.count += 1
        self._since_ping += len(frame)
        if self._since_ping >= _BYTES_PER_PING:
            self._queue_ping()

    def ping(self) -> None:
        self._queue_ping()
        self._write()

    def _queue_ping(self) -> None:
        self._since_ping, self._control[WSMsgType.PING] = 0, b"%d" % self._receipts.sent

    def reply(self, event: events.ServerEvent) -> None:
        self._replies.append(encode_event(event))
        self._write()

    def control(self, kind: WSMsgType, payload: bytes) -> None:
        self._control[kind] = payload
        self._write()

    def acknowledge_input(self, number: int) -> None:
        """Send an input ack. Acks that follow within the interval are merged into one."""
        self._input_stored = max(self._input_stored, number)
        if self._input_ack_timer is None:
            self._release_input_ack(0)

    def _release_input_ack(self, released: int) -> None:
        self._input_ack_timer = None
        if self._input_stored > released:
            self._input_ack_due = True
            self._input_ack_timer = asyncio.get_running_loop().call_later(
                _INPUT_ACK_INTERVAL, self._release_input_ack, self._input_stored
            )
            self._write()

    def queue_close(self, code: int) -> None:
        """Send a close frame next, and nothing after it. The socket can still be read."""
        self._close_code = code
        self._write()

    def finish(self) -> None:
        """Call `on_done` once everything has been written."""
        self._finished = True
        self._write()

    @property
    def unsent_bytes(self) -> int:
        return sum(map(len, self._logged))

    @property
    def full(self) -> bool:
        return len(self._replies) >= _MAX_REPLIES

    async def wait_for_room(self) -> None:
        while self.full:
            self._room.clear()
            await self._room.wait()

    def _write(self) -> None:
        while self._open and not self._congested:
            if self._socket.is_congested:
                self._congested = True
                self._spawn(self._write_when_drained)
            elif not (frames := self._next_frames()):
                return self._on_done() if self._finished else None
            elif not self._socket.write_frames(frames):
                self._open = False
                self._on_done()

    async def _write_when_drained(self) -> None:
        with suppress(ConnectionError):
            await self._socket.drained()
        self._congested = False
        self._write()

    def _next_frames(self) -> bytes:
        """Join several frames for one write, because the system call is the largest cost here."""
        frames, size = [], 0
        while self._open and size < _WRITE_BYTES and (frame := self._next_frame()) is not None:
            frames.append(frame)
            size += len(frame)
        return b"".join(frames)

    def _next_frame(self) -> bytes | None:
        if self._control:
            kind, payload = self._control.popitem()
            return to_frame(payload, kind)
        if not self.greeted:
            greeting = self._greeting()
            self.greeted = greeting is not None
            return None if greeting is None else to_frame(greeting)
        if self._input_ack_due:
            self._input_ack_due = False
            return to_frame(encode_event(events.InputAck(client_event_seq=self._input_stored)))
        if self._close_code is not None:
            self._open = False
            return self._socket.close_frame(self._close_code, "resume")
        if self._replies:
            self._room.set()
            return to_frame(self._replies.popleft())
        if self._logged:
            self._count_sent(frame := self._logged.popleft())
            return frame
        return None
