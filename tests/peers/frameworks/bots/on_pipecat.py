import re
import sys

import common
from pipecat.audio.mixers.base_audio_mixer import BaseAudioMixer
from pipecat.audio.vad.silero import SileroVADAnalyzer
from pipecat.frames.frames import EndFrame, LLMContextFrame, LLMRunFrame, TTSSpeakFrame
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineParams, PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import (
    LLMContextAggregatorPair,
    LLMUserAggregatorParams,
)
from pipecat.processors.frame_processor import FrameProcessor
from pipecat.services.openai.llm import OpenAILLMService
from pipecat.services.openai.stt import OpenAISTTService
from pipecat.services.openai.tts import OpenAITTSService
from pipecat.transports.base_transport import TransportParams
from pipecat.turns.user_mute import MuteUntilFirstBotCompleteUserMuteStrategy
from pipecat.workers.runner import WorkerRunner

from stayline.pipecat import StaylineTransport


class TimedSpeech(OpenAITTSService):
    """Reports when each word is spoken, as many streaming speech services do."""

    context_id, seconds = None, 0

    async def run_tts(self, text, context_id):
        start = self.seconds if context_id == self.context_id else 0
        self.context_id, self.seconds = context_id, start
        async for frame in super().run_tts(text, context_id):
            self.seconds += frame.num_frames / frame.sample_rate
            yield frame
        pace = (self.seconds - start) / len(text)
        words = [(word[0], start + word.start() * pace) for word in re.finditer(r"\S+", text)]
        await self.add_word_timestamps(words, context_id)


class Mixer(BaseAudioMixer):
    """With any mixer, Pipecat plays audio all the time."""

    async def start(self, sample_rate): ...
    async def stop(self): ...
    async def process_frame(self, frame): ...

    async def mix(self, audio):
        return audio


class Filler(FrameProcessor):
    """Says these words before the model is asked for a story."""

    words = None

    async def process_frame(self, frame, direction):
        await super().process_frame(frame, direction)
        messages = frame.context.get_messages() if isinstance(frame, LLMContextFrame) else [{}]
        if self.words and messages[-1].get("content") == "Story":
            await self.push_frame(TTSSpeakFrame(self.words, append_to_context=False))
        await self.push_frame(frame, direction)


async def bot(runner_args):
    if failure := runner_args.body.get("failure"):
        raise ValueError(failure)
    params = TransportParams(audio_in_enabled=True, audio_out_enabled=True)
    if "timestamps" in runner_args.body:
        params.audio_out_mixer = Mixer()
    transport = StaylineTransport(runner_args, params)

    async def book(params, name: str):
        """Book a table."""
        await params.result_callback(await common.book(runner_args.state, name))

    async def count_resources(params):
        """Count resources."""
        await params.result_callback(await common.count_resources())

    async def quit(params):
        """Exit."""
        sys.exit("No database")

    async def end_call(params):
        """Hang up."""
        await params.result_callback(None)
        await worker.queue_frames([TTSSpeakFrame(common.GOODBYE), EndFrame()])

    context = LLMContext(tools=[book, count_resources, quit, end_call])
    user, assistant = LLMContextAggregatorPair(
        context,
        user_params=LLMUserAggregatorParams(
            vad_analyzer=SileroVADAnalyzer(),
            user_mute_strategies=[MuteUntilFirstBotCompleteUserMuteStrategy()],
        ),
    )
    llm = OpenAILLMService(
        settings=OpenAILLMService.Settings(system_instruction=common.INSTRUCTIONS), **common.LLM
    )
    stt, tts = OpenAISTTService(**common.STT), OpenAITTSService()
    if "timestamps" in runner_args.body:
        tts = TimedSpeech(push_text_frames=False)
    filler = Filler()
    filler.words = None if runner_args.is_resumed else runner_args.body.get("filler")
    worker = PipelineWorker(
        Pipeline([transport.input(), stt, user, filler, llm, tts, transport.output(), assistant]),
        params=PipelineParams(
            audio_in_sample_rate=8000 if "timestamps" in runner_args.body else 16_000,
            enable_metrics=True,
            enable_usage_metrics=True,
        ),
    )

    @worker.rtvi.event_handler("on_client_ready")
    async def greet(rtvi):
        context.add_message({"role": "developer", "content": "Greet"})
        await worker.queue_frame(LLMRunFrame())

    @transport.event_handler("on_client_disconnected")
    async def note_end(transport, client):
        await worker.cancel()
        await common.tell_test(ended=client["id"])

    runner = WorkerRunner()
    await runner.add_workers(worker)
    await runner.run()
    if runner_args.has_moved:
        print("The call has moved", file=sys.stderr)
