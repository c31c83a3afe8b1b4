"""A caller that speaks for 3 s in every 12, and notes when the bot's audio arrives."""

import asyncio
import itertools
import time

import aiohttp
import msgspec

from stayline import Audio, AudioFormat
from stayline_cli.recording import SENTENCE, read_recording
from workers.audio.conversion import join

TURN_SECONDS = 12
_FORMAT = AudioFormat()
_FRAME_SECONDS = 0.02
_SPEECH_STARTS = 4

_SPEECH = join([read_recording(SENTENCE)], _FORMAT)
_TURN = (bytes(_FORMAT.byte_count(_SPEECH_STARTS)) + _SPEECH.data).ljust(
    _FORMAT.byte_count(TURN_SECONDS), b"\0"
)
_APPENDS = [
    msgspec.json.encode({"type": "input_audio_buffer.append", "audio": frame}).decode()
    for frame in Audio(_TURN, _FORMAT).frames(_FRAME_SECONDS)
]


class Caller:
    def __init__(self) -> None:
        self.arrivals: list[float] = []
        self._began = 0.0

    async def run(self, http: aiohttp.ClientSession, url: str) -> None:
        async with http.ws_connect(f"{url}/v1/realtime?model=bot") as socket:
            self._began = time.monotonic()
            speaking = asyncio.create_task(self._speak(socket))
            try:
                async for message in socket:
                    if '"response.output_audio.delta"' in message.data:
                        self.arrivals.append(time.monotonic())
            finally:
                speaking.cancel()

    async def _speak(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        for number, append in enumerate(itertools.cycle(_APPENDS), 1):
            await socket.send_str(append)
            await asyncio.sleep(self._began + number * _FRAME_SECONDS - time.monotonic())

    def speech_ends(self, turn: int) -> float:
        return self._began + turn * TURN_SECONDS + _SPEECH_STARTS + _SPEECH.seconds

    def wait_after(self, turn: int) -> float:
        """Return the seconds from the end of a turn's recording to the next audio."""
        end = self.speech_ends(turn)
        return next((at for at in self.arrivals if at > end), time.monotonic()) - end

    def longest_gap(self, since: float) -> float:
        return max(b - a for a, b in itertools.pairwise(self.arrivals) if b > since)
