"""Reads a WAV file while it arrives. soundfile can read only a whole file."""

import asyncio
import io
import struct
from collections.abc import AsyncIterator

import aiohttp
import soundfile

from stayline import Audio, AudioFormat, Encoding
from workers.adapters.voice.remote.failures import RequestFailed, read_body

# By the format tag and the bits per sample.
_ENCODINGS: dict[tuple[int, int], Encoding] = {(1, 16): "pcm16", (3, 32): "pcm_f32le"}
_MAX_HEADER_BYTES = 2**16
_MAX_CHUNK_SECONDS, _MAX_SECONDS = 1, 300


async def read_wav(response: aiohttp.ClientResponse) -> AsyncIterator[Audio]:
    """Stream mono 16-bit or float audio. Read any other audio file to its end first."""
    start, header = b"", None
    while header is None and len(start) < _MAX_HEADER_BYTES:
        if not (piece := await response.content.readany()):
            break
        header = _parse_header(start := start + piece)
    if header is None:
        audio = await asyncio.to_thread(_decode, await read_body(response, start))
        for data in audio.frames(_MAX_CHUNK_SECONDS):
            yield Audio(data, audio.format)
        return
    format, offset, size = header
    # A server that streams does not know the size yet, and writes 0 or the largest number.
    left, received = min(size or 2**32, format.byte_count(_MAX_SECONDS)), start[offset:]
    while True:
        whole = min(len(received), left) // format.sample_width * format.sample_width
        for data in Audio(received[:whole], format).frames(_MAX_CHUNK_SECONDS):
            yield Audio(data, format)
        left -= whole
        if not (piece := await response.content.readany()):
            return
        received = received[whole:] + piece if left >= format.sample_width else b""


def _parse_header(start: bytes) -> tuple[AudioFormat, int, int] | None:
    """Return the format, and the offset and size of the samples, if they can be streamed."""
    format, offset = None, 12
    while start[:4] == b"RIFF" and start[8:12] == b"WAVE" and len(start) >= offset + 8:
        name, size = struct.unpack_from("<4sI", start, offset)
        offset += 8
        if name == b"data":
            return (format, offset, size) if format else None
        if name == b"fmt " and len(start) >= offset + 16:
            tag, channels, rate, _, _, bits = struct.unpack_from("<HHIIHH", start, offset)
            if channels == 1 and (tag, bits) in _ENCODINGS:
                format = AudioFormat(_ENCODINGS[tag, bits], rate)
        offset += size + size % 2
    return None


def _decode(file: bytes) -> Audio:
    try:
        samples, rate = soundfile.read(io.BytesIO(file), dtype="float32", always_2d=True)
    except soundfile.LibsndfileError:
        raise RequestFailed("sent an invalid WAV file") from None
    return Audio(samples.mean(axis=1).astype("<f4").tobytes(), AudioFormat("pcm_f32le", rate))
