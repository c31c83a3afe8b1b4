"""A WebRTC caller on aiortc, which stays on loopback."""

import json
from contextlib import asynccontextmanager

import numpy as np
from aiortc import RTCBundlePolicy, RTCConfiguration, RTCPeerConnection, RTCSessionDescription

from gateway.settings import WebRtcAddress
from gateway.webrtc.audio import FRAME_BYTES, Microphone, Speaker
from gateway.webrtc.port import open_port
from tests.support.sdk_types import validate
from tests.support.sound import pitch
from tests.support.waiting import until
from tests.support.wire import bearer

LOOPBACK = WebRtcAddress("127.0.0.1", "127.0.0.1")


def calls_url(url):
    return f"{url.replace('ws', 'http', 1)}/v1/realtime/calls"


class Browser:
    def __init__(self, site):
        self.connection = RTCPeerConnection(
            RTCConfiguration(iceServers=[], bundlePolicy=RTCBundlePolicy.MAX_BUNDLE)
        )
        self.unsaid, self.heard, self.seen = bytearray(), bytearray(), []
        self.session_id = self.answer = None
        self._site, self._read = site, 0
        self._sender = self.connection.addTrack(Speaker(self._next_frame))
        Microphone(self.connection.getReceivers()[0], self.heard.extend)
        self.channel = self.connection.createDataChannel("oai-events")
        self.channel.on("message", lambda text: self.seen.append(json.loads(text)))

    def _next_frame(self):
        frame, self.unsaid[:FRAME_BYTES] = bytes(self.unsaid[:FRAME_BYTES]), b""
        return frame

    async def offer(self):
        await open_port(self._sender.transport.transport.iceGatherer, LOOPBACK)
        await self.connection.setLocalDescription(await self.connection.createOffer())
        return self.connection.localDescription.sdp

    async def call(self, url, key=None, **query):
        headers = bearer(key) | {"Content-Type": "application/sdp"}
        async with self._site.http.post(
            calls_url(url),
            params={"model": "test"} | query,
            data=await self.offer(),
            headers=headers,
        ) as response:
            assert response.status == 201, await response.text()
            return await self.accept(await response.text(), response.headers["Location"])

    async def accept(self, answer, location):
        """Connect, and return the first event."""
        self.answer, self.session_id = answer, location.removeprefix("/v1/realtime/calls/")
        self._site.session_ids.add(self.session_id)
        await self.connection.setRemoteDescription(RTCSessionDescription(answer, "answer"))
        return (await until(lambda: self.seen))[0]

    def send(self, type, **fields):
        self.channel.send(json.dumps({"type": type, **fields}))

    async def until(self, type):
        """Return the next event of this type. An unexpected error fails the test."""
        while True:
            await until(lambda: len(self.seen) > self._read)
            event, self._read = self.seen[self._read], self._read + 1
            if event["type"] == type:
                return event
            assert event["type"] != "error", event

    def pitches(self):
        """Return the pitch of each loud 20 ms that was heard, to the nearest 100 Hz."""
        samples = np.frombuffer(bytes(self.heard[: len(self.heard) // 960 * 960]), "<i2") / 32768
        frames = samples.reshape(-1, 480)
        return [round(pitch(frame, 24_000), -2) for frame in frames if frame.std() > 0.2]

    def validate_events(self):
        for event in self.seen:
            validate(json.dumps(event))


@asynccontextmanager
async def browsing(site):
    browser = Browser(site)
    try:
        yield browser
    finally:
        await browser.connection.close()
