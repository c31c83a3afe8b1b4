"""Negotiates one peer connection: an Opus track in each direction, and a data channel."""

from aiortc import (
    MediaStreamTrack,
    RTCConfiguration,
    RTCPeerConnection,
    RTCRtpReceiver,
    RTCSessionDescription,
)

from gateway.settings import WebRtcAddress
from gateway.webrtc.offer import invalid_offer
from gateway.webrtc.port import open_port


class Peer:
    def __init__(self) -> None:
        # With the default, aiortc would contact a public STUN server.
        self.connection = RTCPeerConnection(RTCConfiguration(iceServers=[]))
        self._audio = self.connection.addTransceiver("audio")
        capabilities = RTCRtpReceiver.getCapabilities("audio")
        codecs = capabilities.codecs if capabilities else []
        self._audio.setCodecPreferences([one for one in codecs if one.mimeType == "audio/opus"])

    @property
    def receiver(self) -> RTCRtpReceiver:
        return self._audio.receiver

    async def accept(self, sdp: str, address: WebRtcAddress) -> None:
        try:
            await self.connection.setRemoteDescription(RTCSessionDescription(sdp, "offer"))
            # An answer that cannot be made would otherwise fail only after a session has opened.
            await self.connection.createAnswer()
        except Exception as error:
            raise invalid_offer(str(error) or type(error).__name__) from None
        await open_port(self._audio.sender.transport.transport.iceGatherer, address)

    async def answer(self, speaker: MediaStreamTrack) -> str:
        self._audio.sender.replaceTrack(speaker)
        await self.connection.setLocalDescription(await self.connection.createAnswer())
        return self.connection.localDescription.sdp
