"""The input end of a Pipecat bot's transport."""

import asyncio
from collections.abc import Callable
from typing import Any

from pipecat.audio.utils import create_stream_resampler
from pipecat.frames import frames
from pipecat.processors.frame_processor import FrameDirection, FrameProcessor
from pipecat.transports.base_input import BaseInputTransport
from pipecat.transports.base_transport import TransportParams

from stayline import Audio
from workers.adapters.frameworks.call import Call
from workers.adapters.frameworks.pipecat.turns import Turns

_MAX_UNHEARD_SECONDS, _DETECTOR_TIMEOUT = 0.2, 1.0
_GREETINGS = (frames.LLMRunFrame, frames.LLMContextFrame, frames.TTSSpeakFrame)
_MESSAGES = (frames.LLMMessagesAppendFrame, frames.LLMMessagesUpdateFrame)


class Input(BaseInputTransport):
    """The frames that a bot queues on its worker pass here first."""

    def __init__(
        self, params: TransportParams, call: Call, turns: Turns, on_setup: Callable[[Any], None]
    ) -> None:
        super().__init__(params)
        self.drops_greeting = call.is_resumed
        self._call = call
        self._turns = turns
        self._on_setup = on_setup
        self._resampler = create_stream_resampler(clear_after_secs=None)
        self._unheard_seconds: float | None = None
        """The audio that is on its way to the detector, or `None` if that is not known."""
        self._heard = asyncio.Event()

    async def setup(self, setup: Any) -> None:
        await super().setup(setup)
        self._on_setup(self.pipeline_worker)

    async def start(self, frame: frames.StartFrame) -> None:
        await super().start(frame)
        await self.set_transport_ready(frame)

    def follow(self, detector: FrameProcessor) -> None:
        """Keep at most a little ahead of the processor that detects speech.

        A transcriber before it keeps only the last second until speech is reported.
        """
        self._unheard_seconds = 0
        detector.add_event_handler("on_after_process_frame", self._on_heard)

    def _on_heard(self, _: FrameProcessor, frame: frames.Frame) -> None:
        if isinstance(frame, frames.InputAudioRawFrame):
            seconds = frame.num_frames / frame.sample_rate
            self._unheard_seconds = max((self._unheard_seconds or 0) - seconds, 0)
            self._heard.set()

    async def _wait_for_detector(self) -> None:
        try:
            while (self._unheard_seconds or 0) > _MAX_UNHEARD_SECONDS:
                self._heard.clear()
                await asyncio.wait_for(self._heard.wait(), _DETECTOR_TIMEOUT)
        except TimeoutError:
            # A processor on the way consumes the audio.
            self._unheard_seconds = None

    async def hear(self, audio: Audio) -> None:
        await self._wait_for_detector()
        rate = self.sample_rate
        if data := await self._resampler.resample(audio.data, audio.format.sample_rate, rate):
            if self._unheard_seconds is not None:
                self._unheard_seconds += len(data) / 2 / rate
            await self.push_audio_frame(frames.InputAudioRawFrame(data, rate, num_channels=1))

    async def push_frame(
        self, frame: frames.Frame, direction: FrameDirection = FrameDirection.DOWNSTREAM
    ) -> None:
        if direction == FrameDirection.DOWNSTREAM and not isinstance(frame, frames.SystemFrame):
            if self.drops_greeting and isinstance(frame, _GREETINGS):
                return
            if self.drops_greeting and isinstance(frame, _MESSAGES):
                frame.run_llm = False
            elif isinstance(frame, frames.LLMRunFrame):
                self._turns.expect_answer()
            elif isinstance(frame, frames.EndFrame):
                self._call.will_end()
        await super().push_frame(frame, direction)
