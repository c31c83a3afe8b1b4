"""Plays the part of a phone provider, as Twilio's, Telnyx's and Plivo's documentation describe it.

Each wire class builds the messages that its provider sends, and accepts only the documented ones.
"""

import asyncio
import base64
import itertools
import random
import time
import uuid
from collections import deque
from contextlib import asynccontextmanager, suppress

import aiohttp

from stayline import Audio, AudioFormat

PHONE = AudioFormat("g711_ulaw", 8000)
FRAME, SILENCE = 160, b"\xff"


def words(*texts, seconds=0.2):
    """Return a chunk of distinct noise for each word."""
    size = PHONE.byte_count(seconds)
    return [Audio(random.Random(text).randbytes(size), PHONE, f"{text} ") for text in texts]


def sound(chunks):
    return b"".join(chunk.data for chunk in chunks)


class Twilio:
    name, encoding, returns_cleared_marks = "twilio", "audio/x-mulaw", True

    def __init__(self):
        self.stream, self._numbers = f"MZ{uuid.uuid4().hex}", itertools.count(1)

    def message(self, event, **body):
        number = str(next(self._numbers))
        return {"event": event, "sequenceNumber": number, "streamSid": self.stream, event: body}

    def opening(self, call, parameters):
        yield {"event": "connected", "protocol": "Call", "version": "1.0.0"}
        yield self.message(
            "start",
            accountSid="AC1",
            streamSid=self.stream,
            callSid=call,
            tracks=["inbound"],
            customParameters=parameters,
            mediaFormat={"encoding": self.encoding, "sampleRate": 8000, "channels": 1},
        )

    def media(self, payload):
        return self.message("media", track="inbound", chunk="1", timestamp="5", payload=payload)

    def key(self, digit):
        return self.message("dtmf", track="inbound_track", digit=digit)

    def played(self, name):
        return self.message("mark", name=name)

    def stop(self, call):
        return self.message("stop", accountSid="AC1", callSid=call)

    def read(self, message):
        assert message.pop("streamSid") == self.stream
        return Telnyx.read(self, message)


class Telnyx(Twilio):
    name, encoding = "telnyx", "PCMU"

    def message(self, event, **body):
        number = str(next(self._numbers))
        return {"event": event, "sequence_number": number, "stream_id": self.stream, event: body}

    def opening(self, call, parameters):
        yield {"event": "connected", "version": "1.0.0"}
        yield self.message(
            "start",
            user_id="user",
            call_control_id=call,
            call_session_id="session",
            tags=[],
            custom_parameters=parameters,
            media_format={"encoding": self.encoding, "sample_rate": 8000, "channels": 1},
            **{"from": "+15550100", "to": "+15550199"},
        )

    def key(self, digit):
        return self.message("dtmf", digit=digit) | {"occurred_at": "2026-01-01T00:00:00Z"}

    def stop(self, call):
        return self.message("stop", user_id="user", call_control_id=call)

    def read(self, message):
        """Return audio as bytes, a mark as its name, and a clear as `None`."""
        match message:
            case {"event": "media", "media": {"payload": payload, **others}} if not others:
                audio = base64.b64decode(payload, validate=True)
                assert len(audio) >= FRAME
                return audio
            case {"event": "mark", "mark": {"name": str(name)}}:
                return name
        assert message == {"event": "clear"}
        return None


class Plivo(Twilio):
    name, returns_cleared_marks = "plivo", False

    def message(self, event, **body):
        head = {"event": event, "sequenceNumber": next(self._numbers), "streamId": self.stream}
        return head | ({event: body} if body else {})

    def opening(self, call, parameters):
        start = self.message(
            "start",
            callId=call,
            streamId=self.stream,
            accountId="MA1",
            tracks=["inbound"],
            mediaFormat={"encoding": self.encoding, "sampleRate": 8000},
        )
        yield start | {"extra_headers": ";".join(f"{k}={v}" for k, v in parameters.items())}

    def key(self, digit):
        return self.message("dtmf", track="inbound", digit=digit, timestamp="5")

    def played(self, name):
        return self.message("playedStream") | {"name": name}

    def stop(self, call):
        return None

    def read(self, message):
        assert message.pop("streamId") == self.stream
        match message:
            case {"event": "playAudio", "media": media}:
                assert (media["contentType"], media["sampleRate"]) == ("audio/x-mulaw", 8000)
                return base64.b64decode(media["payload"], validate=True)
            case {"event": "checkpoint", "name": str(name)}:
                return name
        assert message == {"event": "clearAudio"}
        return None


PROVIDERS = {wire.name: wire for wire in (Twilio, Telnyx, Plivo)}


class Stream:
    """One WebSocket of a call. It sends and plays one frame every 20 ms until it closes."""

    def __init__(self, phone, wire, socket):
        self.wire, self.socket = wire, socket
        self.heard, self.received = bytearray(), bytearray()
        self.clears, self.reason = [], None
        """`clears` has the length of `heard` at each clear."""
        self._phone, self._queue = phone, deque()

    async def run(self):
        playing = asyncio.create_task(self._play())
        try:
            while (message := await self.socket.receive()).type is aiohttp.WSMsgType.TEXT:
                await self._take(self.wire.read(message.json()))
            self.reason = message.extra
        finally:
            playing.cancel()

    async def _take(self, item):
        if isinstance(item, bytes):
            self.received += item
            self._queue.extend(Audio(item, PHONE).frames(0.02))
        elif item is not None:
            self._queue.append(item)
        else:
            self.clears.append(len(self.heard))
            marks = [each for each in self._queue if isinstance(each, str)]
            self._queue.clear()
            for name in marks if self.wire.returns_cleared_marks else ():
                await self.send(self.wire.played(name))

    async def send(self, message):
        with suppress(ConnectionError):
            await self.socket.send_json(message)

    async def _play(self):
        began = time.monotonic()
        for index in itertools.count():
            await asyncio.sleep(began + index * 0.02 - time.monotonic())
            await self.send(self.wire.media(base64.b64encode(self._phone.microphone()).decode()))
            if self._queue and isinstance(self._queue[0], bytes):
                self.heard += self._queue.popleft()
            while self._queue and isinstance(self._queue[0], str):
                name = self._queue.popleft()
                if self._phone.returns_marks:
                    await self.send(self.wire.played(name))


class Phone:
    """One call. Each `dial` is a new stream with the same call id."""

    def __init__(self, http, provider="twilio", **parameters):
        self.call, self.parameters = f"CA{uuid.uuid4().hex}", {"model": "test"} | parameters
        self.wire = PROVIDERS[provider]
        self.returns_marks = True
        self.streams, self.unsaid = [], bytearray()
        self._http, self._running = http, None

    @property
    def stream(self):
        return self.streams[-1]

    def microphone(self):
        frame, self.unsaid[:FRAME] = bytes(self.unsaid[:FRAME]), b""
        return frame.ljust(FRAME, SILENCE)

    async def dial(self, url, **query):
        socket = await self._http.ws_connect(f"{url}/v1/phone/{self.wire.name}", params=query)
        self.streams.append(stream := Stream(self, self.wire(), socket))
        for message in stream.wire.opening(self.call, self.parameters):
            await stream.send(message)
        self._running = asyncio.create_task(stream.run())
        return stream

    async def closed(self):
        """Wait until the stream has closed, and return the close frame's code and reason."""
        await self._running
        return self.stream.socket.close_code, self.stream.reason

    async def press(self, digits):
        for digit in digits:
            await self.stream.send(self.stream.wire.key(digit))

    async def hang_up(self):
        if (stop := self.stream.wire.stop(self.call)) is not None:
            await self.stream.send(stop)
        await self.stream.socket.close()
        await self._running

    def drop(self):
        """Lose the stream without a close frame."""
        if self.streams and (connection := self.stream.socket._response.connection):
            connection.transport and connection.transport.abort()


@asynccontextmanager
async def phoning(provider="twilio", **parameters):
    async with aiohttp.ClientSession() as http:
        phone = Phone(http, provider, **parameters)
        try:
            yield phone
            if phone.streams:
                await phone.hang_up()
        finally:
            phone.drop()


def overlap(first, second, whole):
    """Check that two streams played all of `whole` between them. Returns the repeated seconds."""
    assert whole.startswith(first)
    assert whole.endswith(second)
    repeated = len(first) + len(second) - len(whole)
    assert repeated >= 0
    return PHONE.seconds(repeated)
