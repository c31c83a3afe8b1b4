"""A raw WebSocket client with no automatic behaviour, so that a test controls every frame."""

import asyncio
import base64
import json
from collections import namedtuple

import aiohttp

from tests.support.sdk_types import validate
from tests.support.waiting import TIMEOUT

DELTA = "response.output_audio.delta"
SAME_FORMATS = {"audio": {"input": {"sample_rate_hz": 24_000}}}
UPGRADE = {
    "Upgrade": "websocket",
    "Connection": "Upgrade",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": base64.b64encode(bytes(16)).decode(),
}

Refusal = namedtuple("Refusal", "status error headers")


def bearer(key):
    return {"Authorization": f"Bearer {key}"} if key else {}


class Wire:
    def __init__(self, socket, session_ids, speaks_ga=False):
        self.speaks_ga = speaks_ga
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
        item = {
            "type": "message",
            "role": "user",
            "content": [{"type": "input_text", "text": text}],
        }
        await self.send("conversation.item.create", item=item)
        if respond:
            await self.send("response.create")

    async def next(self):
        """Return the next event, or `None` once the socket has closed."""
        async with asyncio.timeout(TIMEOUT):
            message = await self.socket.receive()
        if message.type is not aiohttp.WSMsgType.TEXT:
            return None
        if self.speaks_ga:
            validate(message.data)
        self.frames.append(message.data)
        self.seen.append(event := json.loads(message.data))
        self.cursor = event.get("server_event_seq", self.cursor)
        if "resume_token" in event:
            self.session_id, self.token = event["session"]["id"], event["resume_token"]
            self._session_ids.add(self.session_id)
        return event

    async def until(self, type):
        """Read up to an event of this type. An unexpected error event fails the test."""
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
        """Return once the worker has applied every event sent so far."""
        if self.speaks_ga:
            return await self.update()
        await self.send("turn.signal", event="ping")
        await self.until("turn.event")

    async def update(self, **session):
        await self.send("session.update", session={"type": "realtime"} | session)
        return (await self.until("session.updated"))["session"]

    async def stream(self, audio, frame=960):
        for start in range(0, len(audio), frame):
            await self.append(audio[start : start + frame])

    @property
    def resume_params(self):
        """The parameters that resume this wire's session."""
        return {
            "session_id": self.session_id,
            "resume_token": self.token,
            "last_received_server_event_seq": self.cursor,
        }

    def drop(self):
        """Abort the connection without a close frame."""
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
    """Creates wires, and records the ids of their sessions."""

    def __init__(self, http):
        self.http = http
        self.session_ids = set()

    async def dial(self, url, model=None, **options):
        query = options.pop("query", {}) | {"duplex": "1"} | ({"model": model} if model else {})
        socket = await self.http.ws_connect(
            f"{url}/v1/realtime", params=query, max_msg_size=0, **options
        )
        return Wire(socket, self.session_ids)

    async def ga(self, url, key=None, protocols=(), headers=(), **query):
        """Connect in the GA dialect, and read the first event. Every event is validated."""
        socket = await self.http.ws_connect(
            f"{url}/v1/realtime",
            params={"model": "test"} | query,
            headers=bearer(key) | dict(headers),
            protocols=protocols,
        )
        await (wire := Wire(socket, self.session_ids, speaks_ga=True)).next()
        return wire

    async def backend(self, url, call, key=None, **query):
        """Join the session of the wire `call` as a backend, and read the first event."""
        return await self.ga(url, key, call_id=call.session_id, **query)

    async def refusal(self, url, key=None, headers=(), **query):
        """Request an upgrade that must be refused, and return the status, error and headers."""
        async with self.http.get(
            f"{url.replace('ws', 'http', 1)}/v1/realtime",
            params={"model": "test"} | query,
            headers=UPGRADE | bearer(key) | dict(headers),
        ) as response:
            assert response.status != 101, "The upgrade was accepted"
            return Refusal(response.status, (await response.json())["error"], response.headers)

    async def rest(self, url, path, key=None, **options):
        method, url = "POST" if options else "GET", url.replace("ws", "http", 1) + path
        async with self.http.request(method, url, headers=bearer(key), **options) as response:
            return response.status, await response.json()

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
        """Ask to resume the session of the `earlier` wire, without waiting for the answer."""
        wire = await self.dial(url)
        wire.session_id, wire.token, wire.cursor = earlier.session_id, earlier.token, earlier.cursor
        await wire.send("session.resume", **wire.resume_params | fields)
        return wire
