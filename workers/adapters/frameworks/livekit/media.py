"""An `AgentSession`'s audio input, audio output and transcript output."""

import asyncio
import time
from collections import deque
from collections.abc import Callable

from livekit import rtc
from livekit.agents.voice import TranscriptSynchronizer, io

from stayline import Audio
from workers.adapters.frameworks.call import Call
from workers.adapters.frameworks.words import end_of_word_at

_LABEL = "Stayline"
_FRAME_SECONDS = 0.05


class AudioInput(io.AudioInput):
    def __init__(self) -> None:
        super().__init__(label=_LABEL)
        self._frames: asyncio.Queue[rtc.AudioFrame] = asyncio.Queue()
        self._is_attached = True

    def add(self, audio: Audio) -> None:
        if self._is_attached:
            samples = len(audio.data) // audio.format.sample_width
            self._frames.put_nowait(
                rtc.AudioFrame(audio.data, audio.format.sample_rate, 1, samples)
            )

    async def __anext__(self) -> rtc.AudioFrame:
        return await self._frames.get()

    def on_attached(self) -> None:
        self._is_attached = True

    def on_detached(self) -> None:
        self._is_attached = False


class AudioOutput(io.AudioOutput):
    """Plays a segment, which is all the audio up to a `flush`."""

    def __init__(self, call: Call, on_cut: Callable[[], None]) -> None:
        super().__init__(
            label=_LABEL,
            capabilities=io.AudioOutputCapabilities(pause=True),
            sample_rate=call.answers.format.sample_rate,
        )
        self.is_paused = False
        self._answers = call.answers
        self._on_cut = on_cut
        self._frames: deque[bytes] = deque()
        self._in_segment = self._is_flushed = False
        self._played_seconds = 0.0
        self._changed = asyncio.Event()

    async def capture_frame(self, frame: rtc.AudioFrame) -> None:
        await super().capture_frame(frame)
        self._frames += Audio(bytes(frame.data), self._answers.format).frames(_FRAME_SECONDS)
        self._in_segment, self._is_flushed = True, False
        self._changed.set()

    def flush(self) -> None:
        super().flush()
        self._is_flushed = True
        self._changed.set()

    def clear_buffer(self) -> None:
        if self._in_segment:
            self._on_cut()
            self._finish(interrupted=True)

    def pause(self) -> None:
        if not self.is_paused:
            self.is_paused = True
            self._on_cut()

    def resume(self) -> None:
        self.is_paused = False
        self._changed.set()

    async def run(self) -> None:
        while True:
            self._changed.clear()
            if self._frames and not self.is_paused:
                await self._play(self._frames.popleft())
            elif self._in_segment and self._is_flushed and not (self._frames or self.is_paused):
                self._finish(interrupted=False)
            else:
                await self._changed.wait()

    async def _play(self, data: bytes) -> None:
        if not self._played_seconds:
            self.on_playback_started(created_at=time.time())
        self._played_seconds += self._answers.format.seconds(len(data))
        await self._answers.play(data)

    def _finish(self, *, interrupted: bool) -> None:
        position, self._played_seconds, self._in_segment = self._played_seconds, 0, False
        self._frames.clear()
        self.on_playback_finished(playback_position=position, interrupted=interrupted)


class Transcript(io.TextOutput):
    """Gets an answer's text as it is generated, and passes it on as its audio is played."""

    def __init__(self, call: Call, audio: AudioOutput) -> None:
        self.synchronizer = TranscriptSynchronizer(
            next_in_chain_audio=audio, next_in_chain_text=_PlayedWords(self._on_played)
        )
        super().__init__(label=_LABEL, next_in_chain=self.synchronizer.text_output)
        self.unsaid = ""
        self.is_spoken: Callable[[], bool] = lambda: True
        self._call = call
        self._audio = audio
        self._is_flushed = False
        self._ahead: int | None = None
        """How many more characters of this answer were sent than the synchronizer has passed."""

    async def capture_text(self, text: str) -> None:
        if not self.is_spoken():
            return self._call.answers.write(str(text), is_spoken=False)
        await self.synchronizer.text_output.capture_text(text)
        if self._is_flushed and not self._call.answers.has_output:
            self.end(was_played=False)
        self._is_flushed = False
        self.unsaid, self._ahead = self.unsaid + text, self._ahead or 0

    def flush(self) -> None:
        self.synchronizer.text_output.flush()
        self._is_flushed = True
        self._call.reports.save()

    def end(self, *, was_played: bool) -> None:
        """End the answer. The synchronizer may still hold the last words of one that was played."""
        if was_played:
            self._send(len(self.unsaid))
        self.unsaid, self._ahead = "", None

    def _on_played(self, words: str) -> None:
        if self._ahead is None:
            return
        self._ahead -= len(words)
        # The audio is sent early, so the transcript stays one word ahead of the synchronizer.
        if self._ahead <= 0 and not self._audio.is_paused:
            length = end_of_word_at(self.unsaid, 1 - self._ahead)
            self._ahead += length
            self._send(length)

    def _send(self, length: int) -> None:
        words, self.unsaid = self.unsaid[:length], self.unsaid[length:]
        self._call.answers.write(words, is_spoken=True)


class _PlayedWords(io.TextOutput):
    def __init__(self, on_words: Callable[[str], None]) -> None:
        super().__init__(label=_LABEL, next_in_chain=None)
        self._on_words = on_words

    async def capture_text(self, text: str) -> None:
        self._on_words(text)

    def flush(self) -> None:
        pass
