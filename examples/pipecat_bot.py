"""A Pipecat bot that takes pizza orders: stayline dev --adapter pipecat -o bot=pipecat_bot.py"""

from pipecat.audio.vad.silero import SileroVADAnalyzer
from pipecat.frames.frames import EndFrame, TTSSpeakFrame
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import (
    LLMContextAggregatorPair,
    LLMUserAggregatorParams,
)
from pipecat.runner.types import RunnerArguments
from pipecat.services.llm_service import FunctionCallParams
from pipecat.services.openai.llm import OpenAILLMService
from pipecat.services.openai.stt import OpenAISTTService
from pipecat.services.openai.tts import OpenAITTSService
from pipecat.transports.base_transport import TransportParams
from pipecat.workers.runner import WorkerRunner

from stayline.pipecat import StaylineTransport

INSTRUCTIONS = "You take pizza orders by phone. Be brief. When the caller is done, end the call."


async def bot(runner_args: RunnerArguments) -> None:
    params = TransportParams(audio_in_enabled=True, audio_out_enabled=True)
    transport = StaylineTransport(runner_args, params)
    order = runner_args.state.setdefault("order", [])

    async def add_pizza(params: FunctionCallParams, topping: str) -> None:
        """Add a pizza to the order.

        Args:
            topping: What goes on the pizza.
        """
        order.append(topping)
        await params.result_callback({"order": order})

    async def end_call(params: FunctionCallParams) -> None:
        """Say goodbye and hang up."""
        await params.result_callback(None)
        await worker.queue_frames([TTSSpeakFrame("Thank you. Goodbye!"), EndFrame()])

    context = LLMContext(tools=[add_pizza, end_call])
    user, assistant = LLMContextAggregatorPair(
        context, user_params=LLMUserAggregatorParams(vad_analyzer=SileroVADAnalyzer())
    )
    llm = OpenAILLMService(settings=OpenAILLMService.Settings(system_instruction=INSTRUCTIONS))
    stt, tts = OpenAISTTService(), OpenAITTSService()
    worker = PipelineWorker(
        Pipeline([transport.input(), stt, user, llm, tts, transport.output(), assistant])
    )

    @transport.event_handler("on_client_connected")
    async def greet(transport: StaylineTransport, client: object) -> None:
        await worker.queue_frame(TTSSpeakFrame("Hello, which pizza would you like?"))

    @transport.event_handler("on_client_disconnected")
    async def stop(transport: StaylineTransport, client: object) -> None:
        await worker.cancel()

    runner = WorkerRunner(handle_sigint=runner_args.handle_sigint)
    await runner.add_workers(worker)
    await runner.run()
