"""Converts between a call's Opus tracks and its session's PCM, and paces the playback."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from fractions import Fraction

import av
from aiortc import MediaStreamTrack, RTCRtpReceiver
from aiortc.jitterbuffer import JitterFrame

from stayline import AudioFormat

FORMAT = AudioFormat("pcm16", 24_000)
FRAME_SECONDS = 0.02
FRAME_BYTES = FORMAT.byte_count(FRAME_SECONDS)

_SAMPLES = FRAME_BYTES // FORMAT.sample_width
_TIME_BASE = Fraction(1, FORMAT.sample_rate)
_BIT_RATE = 32_000
# Encoding is a call's largest cost, and the default of 10 would double it.
_COMPLEXITY = 3
# An Opus packet of 20 ms of silence, and the number of silent frames that empty the encoder.
_SILENT_PACKET, _FLUSH_FRAMES = b"\xf8\xff\xfe", 2
# After a longer stall, playback goes on from the present and does not catch up.
_MAX_LATE_SECONDS = 0.2
# A caller cannot speak faster than real time, so audio beyond this margin is dropped.
_MAX_AHEAD_SECONDS = 5.0


class Speaker(MediaStreamTrack):
    """The track to the caller. Every 20 ms, it plays what `next_frame` returns."""

    kind = "audio"

    def __init__(self, next_frame: Callable[[], bytes]) -> None:
        super().__init__()
        self._next_frame = next_frame
        self._encoder = encoder = av.CodecContext.create("libopus", "w")
        assert isinstance(encoder, av.AudioCodecContext)
        encoder.format, encoder.layout, encoder.sample_rate = "s16", "mono", FORMAT.sample_rate
        encoder.bit_rate, encoder.time_base = _BIT_RATE, _TIME_BASE
        encoder.options = {"application": "voip", "compression_level": str(_COMPLEXITY)}
        self._began: float | None = None
        self._frames = 0
        self._silent_frames = _FLUSH_FRAMES

    async def recv(self) -> "av.Packet[av.stream.Stream]":
        """Return the next packet. aiortc would encode a frame in stereo, in another thread."""
        self._began = self._began or time.monotonic()
        late = time.monotonic() - (self._began + self._frames * FRAME_SECONDS)
        if late > _MAX_LATE_SECONDS:
            self._frames += int(late / FRAME_SECONDS)
        await asyncio.sleep(-late)
        audio = self._next_frame()
        self._silent_frames = 0 if audio else self._silent_frames + 1
        is_silent = self._silent_frames > _FLUSH_FRAMES
        packet = av.Packet(_SILENT_PACKET if is_silent else self._encode(audio))
        packet.pts, packet.time_base = self._frames * _SAMPLES, _TIME_BASE
        self._frames += 1
        return packet

    def _encode(self, audio: bytes) -> bytes:
        frame = av.AudioFrame(format="s16", layout="mono", samples=_SAMPLES)
        frame.planes[0].update(audio.ljust(FRAME_BYTES, b"\0"))
        frame.sample_rate = FORMAT.sample_rate
        packets = self._encoder.encode(frame)
        return bytes(packets[0]) if packets else _SILENT_PACKET


class Microphone:
    """Passes the caller's audio to `on_audio`, in `FORMAT`.

    It takes the packets from aiortc's jitter buffer. aiortc would decode them in a thread for each
    call, and the switches between threads cost more than the decoding.
    """

    def __init__(self, receiver: RTCRtpReceiver, on_audio: Callable[[bytes], None]) -> None:
        self._on_audio = on_audio
        self._decoder = decoder = av.CodecContext.create("libopus", "r")
        assert isinstance(decoder, av.AudioCodecContext)
        decoder.format, decoder.layout = "s16", "mono"
        self._resampler = av.AudioResampler(format="s16", layout="mono", rate=FORMAT.sample_rate)
        self._heard_until = 0.0
        receiver._handle_encoded_frames = self._take  # type: ignore[method-assign, assignment]

    async def _take(self, _: object, __: int, packets: list[JitterFrame], pli_flag: bool) -> None:
        for packet in packets:
            if packet.data and self._heard_until < time.monotonic() + _MAX_AHEAD_SECONDS:
                with suppress(av.FFmpegError):
                    self._decode(packet.data)

    def _decode(self, packet: bytes) -> None:
        for frame in self._decoder.decode(av.Packet(packet)):
            # The factor allows for a caller whose clock runs fast.
            seconds = 0.9 * frame.samples / frame.sample_rate
            self._heard_until = max(self._heard_until, time.monotonic()) + seconds
            for converted in self._resampler.resample(frame):
                size = converted.samples * FORMAT.sample_width
                self._on_audio(bytes(converted.planes[0])[:size])
