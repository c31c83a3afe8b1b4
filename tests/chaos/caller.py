"""The base class of both workloads' clients. It numbers input, resumes, and records events."""

import asyncio
import base64
import json
import random
from abc import ABC, abstractmethod
from contextlib import suppress
from functools import partial

import aiohttp

from tests.chaos.backend import Backend
from tests.chaos.sockets import SOCKET_ERRORS, Refused, abort

STALE_AUDIO = base64.b64encode(b"from a replaced socket").decode()

LINK_TIMEOUT = 1.0
ANSWER_TIMEOUT = 15

_ENDS = ("session.closed", "session.expired", "session.resync_required")


def append(audio):
    return {"type": "input_audio_buffer.append", "audio": audio}


class Caller(ABC):
    model: str

    def __init__(self, world, name):
        self.gateway = None
        """The gateway of the current socket, or None until that gateway sends its greeting."""
        self._world = world
        self._name = name
        self._note = partial(world.history.note, call=name)
        self._random = random.Random(f"{world.seed} {name}")
        self._inputs = []
        self._socket = self._token = self._session_id = self._reading = None
        self._sockets = self._sent = 0
        self._cursor = self._socket_cursor = self._acked = 0
        self._unsent = asyncio.Event()
        self._abandoned = []
        self._finished = False
        self._configured = asyncio.Event()

    @abstractmethod
    async def _speak(self):
        """Produce the call's input with `_add`, whether or not a socket is attached."""

    @abstractmethod
    async def _connect(self, gateway, resume):
        """Return a socket that opens a session, or resumes one if `resume` has parameters."""

    @abstractmethod
    def _react(self, event):
        """Handle a numbered event. A replayed event is not passed again."""

    def _as_recorded(self, text, event):
        return text

    def _is_end(self, event):
        return event["type"] in _ENDS

    async def run(self):
        self._note("began", model=self.model)
        async with asyncio.TaskGroup() as tasks:
            speaking = tasks.create_task(self._speak())
            backend = tasks.create_task(self._run_backend())
            try:
                while not self._finished:
                    await self._use_a_socket()
                    await asyncio.sleep(0.05)
            finally:
                speaking.cancel()
                backend.cancel()
                for socket in (self._socket, *self._abandoned):
                    abort(socket)

    async def _run_backend(self):
        if (
            self._world.has_backends
            and random.Random(f"{self._world.seed} {self._name}!").random() < 0.5
        ):
            await self._configured.wait()
            await Backend(self._world, self._name, self._session_id).run()

    def drop(self):
        """Abort the socket without a close frame."""
        self._note("abandoned", socket=self._sockets)
        abort(self._socket)
        self.gateway = None
        self._reading.cancel()

    def abandon_socket(self):
        """Resume on a new socket, then send input on the old one, which must have no effect."""
        self._note("abandoned", socket=self._sockets)
        self._abandoned.append(self._socket)
        self._socket = self.gateway = None
        self._reading.cancel()

    def _add(self, event, *, record=True):
        self._inputs.append(event := event | {"client_event_seq": len(self._inputs) + 1})
        if record:
            self._note("sent", event=event)
        self._unsent.set()

    async def _use_a_socket(self):
        self._sockets += 1
        gateway = self._random.choice(self._world.gateways)
        note = partial(self._note, socket=self._sockets)
        self._reading = asyncio.create_task(self._converse(gateway, note))
        try:
            await asyncio.wait([self._reading])
        finally:
            self._reading.cancel()
            self.gateway = None
        if not self._reading.cancelled():
            self._reading.result()
            note("closed", code=self._socket and self._socket.close_code)
        abort(self._socket)
        # Without a token there is nothing to resume.
        self._finished |= self._token is None

    async def _converse(self, gateway, note):
        self._socket = writing = None
        try:
            with suppress(*SOCKET_ERRORS):
                connected = partial(
                    note, "connected", gateway=gateway.name, cursor=self._choose_cursor()
                )
                try:
                    self._socket = socket = await self._connect(gateway, self._resume_parameters())
                except Refused as refused:
                    # Record the refusal as the event that a duplex client would get.
                    connected()
                    self._accept(json.dumps({"type": "error", "error": refused.error}), note)
                    return
                connected()
                while not self._finished and (text := await self._receive(socket)):
                    if self._accept(text, note):
                        self.gateway = gateway
                        replaced, self._abandoned = self._abandoned, []
                        writing = asyncio.create_task(self._write(socket, replaced))
        finally:
            if writing is not None:
                writing.cancel()

    def _choose_cursor(self):
        """Pick the resume cursor. Half the time it goes back, so that replays can be compared."""
        goes_back = self._random.random() < 0.5 and not self._world.may_have_lost_writes
        # A resume acknowledges the events up to its cursor.
        self._socket_cursor = self._acked = self._acked if goes_back else self._cursor
        return self._socket_cursor

    def _resume_parameters(self):
        if self._token is None:
            return {}
        return {
            "session_id": self._session_id,
            "resume_token": self._token,
            "last_received_server_event_seq": self._socket_cursor,
        }

    async def _receive(self, socket):
        pinged = False
        while True:
            try:
                message = await socket.receive(LINK_TIMEOUT if self.gateway else ANSWER_TIMEOUT)
            except TimeoutError:
                if self.gateway is None:
                    return None
                if pinged:
                    return self.abandon_socket()
                pinged = True
                await socket.ping()
                continue
            pinged = False
            if message.type is aiohttp.WSMsgType.PING:
                # Until this socket has sent an ack, its pongs count as acks.
                self._acked = max(self._acked, self._socket_cursor)
                await socket.pong(message.data)
            elif message.type is not aiohttp.WSMsgType.PONG:
                return message.data if message.type is aiohttp.WSMsgType.TEXT else None

    def _accept(self, text, note):
        """Record and process a server event, and return whether it is a greeting."""
        event = json.loads(text)
        note("received", frame=self._as_recorded(text, event))
        number = event.get("server_event_seq", 0)
        if number > self._cursor:
            self._react(event)
        if event["type"] == "session.updated":
            self._configured.set()
        self._cursor, self._socket_cursor = (
            max(self._cursor, number),
            max(self._socket_cursor, number),
        )
        is_refusal = event["type"] == "error" and self.gateway is None
        self._finished |= not event["error"].get("retryable") if is_refusal else self._is_end(event)
        if "resume_token" not in event:
            return False
        self._session_id, self._token = event["session"]["id"], event["resume_token"]
        self._sent = event.get("last_received_client_event_seq", 0)
        return True

    async def _write(self, socket, replaced):
        await self._send_stale_audio(replaced)
        with suppress(*SOCKET_ERRORS):
            while True:
                self._unsent.clear()
                while self._sent < len(self._inputs):
                    self._sent += 1
                    await socket.send_json(self._inputs[self._sent - 1])
                if self._socket_cursor > self._acked + 20:
                    self._acked = self._socket_cursor
                    ack = {"type": "session.event_ack", "server_event_seq": self._acked}
                    await socket.send_json(ack)
                await self._unsent.wait()

    async def _send_stale_audio(self, replaced):
        for socket in replaced:
            asyncio.get_running_loop().call_later(5, abort, socket)
        for socket in replaced:
            with suppress(*SOCKET_ERRORS):
                async with asyncio.timeout(LINK_TIMEOUT):
                    for _ in range(100):
                        await socket.send_json(append(STALE_AUDIO))
