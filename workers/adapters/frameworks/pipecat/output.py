"""The output end of a Pipecat bot's transport, which turns frames into answers."""

import asyncio
from collections.abc import Callable

from pipecat.frames import frames
from pipecat.metrics.metrics import LLMUsageMetricsData
from pipecat.processors.frame_processor import FrameDirection, FrameProcessor
from pipecat.transports.base_output import BaseOutputTransport
from pipecat.transports.base_transport import TransportParams

from stayline import AudioFormat, Usage
from workers.adapters.frameworks.call import Call
from workers.adapters.frameworks.pipecat.sentences import Sentences
from workers.adapters.frameworks.pipecat.turns import Turns

# Sound that is not speech has no frame for its end.
_SOUND_GAP_SECONDS = 0.35
_TRANSCRIPTS = (
    frames.TranscriptionFrame,
    frames.InterimTranscriptionFrame,
    frames.EagerTranscriptionFrame,
    frames.TranslationFrame,
)


class Output(BaseOutputTransport):
    """A frame passes `process_frame` when it arrives, and `push_frame` when it has been played."""

    def __init__(self, params: TransportParams, call: Call, turns: Turns) -> None:
        super().__init__(params.model_copy(update={"audio_out_end_silence_secs": 0}))
        self.sentences = Sentences()
        self._call = call
        self._answers = call.answers
        self._turns = turns
        self._has_mixer = bool(params.audio_out_mixer)
        self._in_response = self._is_speaking = self._expects_audio = False
        self._awaits_audio_end = False
        self._timed_frames: set[int] = set()
        self._sound_timer: asyncio.TimerHandle | None = None

    async def start(self, frame: frames.StartFrame) -> None:
        await super().start(frame)
        self._answers.format = AudioFormat("pcm16", self.sample_rate)
        await self.set_transport_ready(frame)

    async def cleanup(self) -> None:
        self._set_sound_timer(None)
        await super().cleanup()

    def follow(self, speech: FrameProcessor) -> None:
        """Track the model's text as it is queued for a speech service, which may be far behind."""
        if speech.previous is not None:
            speech.previous.add_event_handler("on_before_push_frame", self._on_written)

    def _on_written(self, _: FrameProcessor, frame: frames.Frame) -> None:
        if isinstance(frame, frames.LLMFullResponseStartFrame):
            self.sentences.start_writing(self._turns.request_of(frame))
        elif isinstance(frame, frames.LLMTextFrame) and not frame.skip_tts:
            self.sentences.write(frame.text)
        elif isinstance(frame, frames.LLMFullResponseEndFrame):
            self.sentences.finish_writing()
            self._call.reports.save()

    async def process_frame(self, frame: frames.Frame, direction: FrameDirection) -> None:
        if direction == FrameDirection.DOWNSTREAM and type(frame) is not frames.InputAudioRawFrame:
            self._on_arrival(frame)
        await super().process_frame(frame, direction)

    def _on_arrival(self, frame: frames.Frame) -> None:
        if isinstance(frame, frames.OutputAudioRawFrame):
            self._expects_audio = True
            self.sentences.add_audio(frame.num_frames / frame.sample_rate)
        elif isinstance(frame, frames.TTSTextFrame):
            self.sentences.complete()
            self._timed_frames.update([frame.id] if frame.pts else [])
        elif _is_announcement(frame):
            self.sentences.announce(frame.id, frame.text, has_timestamps=bool(frame.pts))
            self._awaits_audio_end = True
            self._call.reports.save()
        elif isinstance(frame, frames.LLMFullResponseStartFrame):
            self.sentences.start_announcing(self._turns.request_of(frame))
        elif isinstance(frame, frames.LLMFullResponseEndFrame):
            self.sentences.finish_announcing()
        elif isinstance(frame, frames.MetricsFrame):
            for tokens in (m.value for m in frame.data if isinstance(m, LLMUsageMetricsData)):
                input, output = tokens.prompt_tokens, tokens.completion_tokens
                self._answers.count(Usage(input_tokens=input, output_tokens=output))
        elif isinstance(frame, frames.InterruptionFrame):
            self.sentences, self._timed_frames = Sentences(), set()
            self._in_response = self._expects_audio = False
            self._turns.on_interruption()
            self._answers.interrupt()

    async def write_audio_frame(self, frame: frames.OutputAudioRawFrame) -> bool:
        # A frame that had already left the queue can arrive after an interruption.
        is_stale = frame.interruptible and not self._expects_audio
        if is_stale or (self._has_mixer and not self._is_speaking):
            await self._answers.wait_as_if_playing(frame.audio)
            return True
        if isinstance(frame, frames.TTSAudioRawFrame):
            self._turns.on_output()
            words = self.sentences.play(frame.num_frames / frame.sample_rate)
            self._answers.write(words, is_spoken=True)
        self._set_sound_timer(None)
        await self._answers.play(frame.audio)
        if not self._is_speaking:
            self._set_sound_timer(self._end_if_quiet)
        return True

    def _set_sound_timer(self, callback: Callable[[], None] | None) -> None:
        if self._sound_timer is not None:
            self._sound_timer.cancel()
        loop = asyncio.get_running_loop()
        self._sound_timer = loop.call_later(_SOUND_GAP_SECONDS, callback) if callback else None

    async def push_frame(
        self, frame: frames.Frame, direction: FrameDirection = FrameDirection.DOWNSTREAM
    ) -> None:
        if direction == FrameDirection.DOWNSTREAM and not isinstance(frame, frames.AudioRawFrame):
            self._on_played(frame)
        await super().push_frame(frame, direction)

    def _on_played(self, frame: frames.Frame) -> None:
        if _is_announcement(frame):
            self.sentences.begin(frame.id)
        elif isinstance(frame, frames.TextFrame) and not isinstance(frame, _TRANSCRIPTS):
            self._on_text(frame)
        elif isinstance(frame, frames.BotStartedSpeakingFrame):
            self._is_speaking = True
        elif isinstance(frame, frames.BotStoppedSpeakingFrame):
            self._is_speaking = self._awaits_audio_end = False
            self._end_if_quiet()
        elif isinstance(frame, frames.TTSStoppedFrame | frames.LLMAssistantPushAggregationFrame):
            self._awaits_audio_end = False
            self._end_if_quiet()
        elif isinstance(frame, frames.LLMFullResponseStartFrame):
            self._in_response = True
            self._turns.on_response_played(frame)
        elif isinstance(frame, frames.LLMFullResponseEndFrame):
            self._in_response = False
            self._turns.on_output()
            is_silent = self._turns.has_speech_failed and not self._answers.has_output
            if is_silent or self._turns.has_failed(frame):
                self._answers.fail()
            elif not self._answers.has_output:
                self._answers.end()
            self._end_if_quiet()
            self._call.reports.save()
        elif isinstance(frame, frames.EndFrame | frames.CancelFrame):
            self._call.hang_up()

    def _on_text(self, frame: frames.TextFrame) -> None:
        text, is_spoken = frame.text, isinstance(frame, frames.TTSTextFrame)
        if not (is_spoken or frame.append_to_context):
            return
        if is_spoken:
            is_lost = self._turns.has_speech_failed and not self.sentences.has_audio
            text = self.sentences.confirm(text, frame.segment_id)
            text = "" if is_lost else text
        is_new_word = text == frame.text and not frame.includes_inter_frame_spaces
        self._turns.on_output()
        self._turns.is_aggregating |= frame.append_to_context
        self._answers.write(text, is_spoken=is_spoken, is_new_word=is_new_word)
        self._timed_frames.discard(frame.id)
        # A timed word can be played before its audio has begun, or after that audio has ended.
        if not is_spoken or (frame.pts and not self._awaits_audio_end):
            self._end_if_quiet()

    def _end_if_quiet(self) -> None:
        is_active = self._in_response or self._is_speaking or self._timed_frames
        if self._answers.has_output and not is_active:
            self.sentences.end()
            self._answers.end()


def _is_announcement(frame: frames.Frame) -> bool:
    return (
        isinstance(frame, frames.AggregatedTextFrame)
        and frame.will_be_spoken
        and not isinstance(frame, frames.TTSTextFrame)
    )
