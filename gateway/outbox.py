"""What waits to be written to one socket. Nothing that reads ever waits for a write."""

import asyncio
from collections import deque
from collections.abc import Callable

from aiohttp import WSMsgType

from gateway.metrics import EVENTS_SENT
from gateway.receipts import Receipts
from gateway.socket import Socket, render
from stayline import events

_MOST_REPLIES = 64
_INPUT_ACK_INTERVAL = 0.25


class Outbox:
    """Logged events are bounded by the worker, which pauses at 8 MiB unacknowledged. Replies are
    bounded by `wait_for_room`. Of pings, pongs and input acks only the newest is kept."""

    def __init__(self, socket: Socket, receipts: Receipts, greeting: Callable[[], bytes | None]):
        self.greeted = False
        self._socket = socket
        self._receipts = receipts
        self._greeting = greeting
        self._logged: deque[str] = deque()
        self._replies: deque[bytes] = deque()
        self._control: dict[WSMsgType, bytes] = {}
        self._input_stored = 0
        self._input_ack_timer: asyncio.TimerHandle | None = None
        self._input_ack_due = False
        self._close_frame: bytes | None = None
        self._finished = False
        self._work = asyncio.Event()
        self._room = asyncio.Event()

    def add_logged(self, entries: list[str]) -> None:
        self._logged.extend(entries)
        self._work.set()

    def reply(self, event: events.ServerEvent) -> None:
        self._replies.append(render(event))
        self._work.set()

    def control(self, kind: WSMsgType, payload: bytes) -> None:
        self._control[kind] = payload
        self._work.set()

    def acknowledge_input(self, number: int) -> None:
        """The first ack goes at once. Those that follow it closely are merged."""
        self._input_stored = max(self._input_stored, number)
        if self._input_ack_timer is None:
            self._release_input_ack(0)

    def _release_input_ack(self, released: int) -> None:
        self._input_ack_timer = None
        if self._input_stored > released:
            self._input_ack_due = True
            self._work.set()
            self._input_ack_timer = asyncio.get_running_loop().call_later(
                _INPUT_ACK_INTERVAL, self._release_input_ack, self._input_stored
            )

    def say_goodbye(self, code: int) -> None:
        """Send a close frame next, and nothing after it. The socket can still be read."""
        self._close_frame = code.to_bytes(2) + b"resume"
        self._work.set()

    def finish(self) -> None:
        """Make `run` return once it has written what it has."""
        self._finished = True
        self._work.set()

    @property
    def full(self) -> bool:
        return len(self._replies) >= _MOST_REPLIES

    async def wait_for_room(self) -> None:
        while self.full:
            self._room.clear()
            await self._room.wait()

    async def run(self) -> None:
        while True:
            self._work.clear()
            while (frame := self._next_frame()) is not None:
                await self._socket.send_frame(*frame)
                if frame[1] is WSMsgType.CLOSE:
                    await asyncio.Event().wait()
            if self._finished:
                return
            await self._work.wait()

    def _next_frame(self) -> tuple[bytes, WSMsgType] | None:
        if self._control:
            kind, payload = self._control.popitem()
            return payload, kind
        if not self.greeted:
            greeting = self._greeting()
            self.greeted = greeting is not None
            return None if greeting is None else (greeting, WSMsgType.TEXT)
        if self._input_ack_due:
            self._input_ack_due = False
            return render(events.InputAck(client_event_seq=self._input_stored)), WSMsgType.TEXT
        if self._close_frame is not None:
            return self._close_frame, WSMsgType.CLOSE
        if self._replies:
            self._room.set()
            return self._replies.popleft(), WSMsgType.TEXT
        if self._logged:
            self._receipts.sent += 1
            EVENTS_SENT.inc()
            return self._logged.popleft().encode(), WSMsgType.TEXT
        return None
