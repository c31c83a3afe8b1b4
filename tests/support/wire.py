"""A client that does nothing by itself, so that a test sees and chooses every frame."""

import asyncio
import base64
import json

import aiohttp

from tests.support.waiting import PATIENCE

DELTA = "response.output_audio.delta"
SAME_FORMATS = {"audio": {"input": {"sample_rate_hz": 24_000}}}


class Wire:
    def __init__(self, socket, session_ids):
        self.socket = socket
        self.seen = []
        self.frames = []
        self.session_id = self.token = None
        self.cursor = 0
        self._session_ids = session_ids

    async def send(self, type, **fields):
        await self.socket.send_json({"type": type, **fields})

    async def append(self, audio, **fields):
        encoded = base64.b64encode(audio).decode()
        await self.send("input_audio_buffer.append", audio=encoded, **fields)

    async def commit(self, **fields):
        await self.send("input_audio_buffer.commit", response_create=True, **fields)

    async def say(self, text, *, respond=True):
        item = {"role": "user", "content": [{"type": "input_text", "text": text}]}
        await self.send("conversation.item.create", item=item)
        if respond:
            await self.send("response.create")

    async def next(self):
        """The next event, or `None` once the socket has closed."""
        async with asyncio.timeout(PATIENCE):
            message = await self.socket.receive()
        if message.type is not aiohttp.WSMsgType.TEXT:
            return None
        self.frames.append(message.data)
        self.seen.append(event := json.loads(message.data))
        self.cursor = event.get("server_event_seq", self.cursor)
        if "resume_token" in event:
            self.session_id, self.token = event["session"]["id"], event["resume_token"]
            self._session_ids.add(self.session_id)
        return event

    async def until(self, type):
        """Read up to an event of this type. An error that was not asked for fails the test."""
        while event := await self.next():
            if event["type"] == type:
                return event
            assert event["type"] != "error", event
        raise AssertionError(f"Closed with {self.socket.close_code} before {type}: {self.types}")

    async def error(self):
        return (await self.until("error"))["error"]

    async def closed(self):
        """Read to the end, and return the close code."""
        while await self.next():
            pass
        return self.socket.close_code

    async def settle(self):
        """Return once the worker has applied all that was sent before."""
        await self.send("turn.signal", event="ping")
        await self.until("turn.event")

    def drop(self):
        """Lose the connection without a goodbye."""
        self.socket._response.connection.transport.abort()

    @property
    def types(self):
        return [event["type"] for event in self.seen]

    @property
    def numbers(self):
        return [event["server_event_seq"] for event in self.seen if "server_event_seq" in event]

    def all(self, type):
        return [event for event in self.seen if event["type"] == type]

    @property
    def audio(self):
        return b"".join(base64.b64decode(event["delta"]) for event in self.all(DELTA))

    @property
    def text(self):
        return "".join(event["delta"] for event in self.all("response.output_text.delta"))


class Wires:
    """Makes wires, and knows which sessions they were given."""

    def __init__(self, http):
        self.http = http
        self.session_ids = set()

    async def dial(self, url, model=None, **options):
        query = {"duplex": "1"} | ({"model": model} if model else {})
        socket = await self.http.ws_connect(
            f"{url}/v1/realtime", params=query, max_msg_size=0, **options
        )
        return Wire(socket, self.session_ids)

    async def ask(self, url, model="test", **session):
        """Ask for a session without waiting for the answer."""
        wire = await self.dial(url, model)
        await wire.send("session.update", session=SAME_FORMATS | session)
        return wire

    async def open(self, url, model="test", **session):
        wire = await self.ask(url, model, **session)
        await wire.until("session.updated")
        return wire

    async def resume(self, url, earlier, **fields):
        """Ask to go on where another wire stopped."""
        wire = await self.dial(url)
        wire.session_id, wire.token, wire.cursor = earlier.session_id, earlier.token, earlier.cursor
        request = {
            "session_id": wire.session_id,
            "resume_token": wire.token,
            "last_received_server_event_seq": wire.cursor,
        }
        await wire.send("session.resume", **request | fields)
        return wire
