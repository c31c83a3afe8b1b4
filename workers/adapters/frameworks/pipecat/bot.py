"""One call's run of a Pipecat bot."""

import asyncio
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from typing import Any

from pipecat.frames import frames
from pipecat.processors.frame_processor import FrameDirection
from pipecat.transports.base_transport import TransportParams

from stayline import Audio, Item, StaylineError
from stayline.pipecat import StaylineRunnerArguments, StaylineTransport
from workers.adapters.frameworks.bot import Bot
from workers.adapters.frameworks.call import Call
from workers.adapters.frameworks.pipecat import messages
from workers.adapters.frameworks.pipecat.input import Input
from workers.adapters.frameworks.pipecat.loading import EntryPoint
from workers.adapters.frameworks.pipecat.output import Output
from workers.adapters.frameworks.pipecat.turns import Turns

# How long to wait for the bot's event handlers. A resumed bot's greeting is dropped meanwhile.
_NEW_CALL_SECONDS, _RESUMED_CALL_SECONDS, _DISCONNECT_SECONDS = 0.2, 2.0, 5.0
_FLUSH_TIMEOUTS = (0.05, 0.1, 0.2, 0.4, 5.0)


async def _run_handlers(
    notifying: Awaitable[None], handlers: set[asyncio.Task[Any]], timeout: float
) -> None:
    """Fire events, and collect their handlers' tasks, which Pipecat does not return."""
    earlier = asyncio.all_tasks()
    await notifying
    handlers |= asyncio.all_tasks() - earlier
    if handlers:
        await asyncio.wait(handlers, timeout=timeout)


class PipecatBot(Bot):
    _transport: StaylineTransport
    _input: Input
    _output: Output

    def __init__(self, call: Call, entry_point: EntryPoint) -> None:
        self._call = call
        self._entry_point = entry_point
        self._turns = Turns(call)
        self._worker: Any = None
        self._started, self._can_stop = asyncio.Event(), asyncio.Event()
        self._handlers: set[asyncio.Task[Any]] = set()
        self._last_handlers: set[asyncio.Task[Any]] = set()
        self._arguments = StaylineRunnerArguments(
            session_id=call.session.id,
            body=dict(call.session.settings.metadata),
            state=call.state,
            is_resumed=call.is_resumed,
            _connect=self._connect,
        )

    async def run(self) -> None:
        try:
            await self._entry_point(self._arguments)
            self._can_stop.set()
            # A handler may cancel the pipeline first, and then save the call.
            await asyncio.gather(*self._last_handlers)
        finally:
            self._can_stop.set()
            for handler in self._handlers | self._last_handlers:
                handler.cancel()
        if self._worker is None:
            message = "`bot` returned without running a pipeline on a StaylineTransport"
            raise StaylineError("bot_failed", message)

    def _connect(self, transport: StaylineTransport, params: TransportParams) -> tuple[Any, Any]:
        self._transport = transport
        self._input = Input(params, self._call, self._turns, self._on_setup)
        self._output = Output(params, self._call, self._turns)
        self._call.answers.is_muted |= self._call.is_resumed
        return self._input, self._output

    def _on_setup(self, worker: Any) -> None:
        self._worker = worker
        self._turns.watch(worker.pipeline)
        if self._turns.user_aggregator is not None:
            self._input.follow(self._turns.user_aggregator)
        for service in self._turns.speech_services:
            self._output.follow(service)
        worker.add_event_handler("on_pipeline_started", self._on_started)

    def _on_started(self, *_: object) -> None:
        self._started.set()
        self._can_stop.set()

    async def wait_until_started(self) -> None:
        call = self._call
        await self._started.wait()
        if call.is_text_only:
            await self.set_text_only(True)
        timeout = _RESUMED_CALL_SECONDS if call.is_resumed else _NEW_CALL_SECONDS
        await _run_handlers(self._notify_connected(), self._handlers, timeout)
        if not call.is_resumed:
            return
        # A bot may be muted until its first answer is over, and its idle timer starts then.
        for frame in (frames.BotStartedSpeakingFrame(), frames.BotStoppedSpeakingFrame()):
            await self._output.push_frame(frame, FrameDirection.UPSTREAM)
        # The handlers have run as on a new call. Undo their greeting, and their messages.
        await self._worker.flush_pipeline()
        if self.is_thinking or self.unsaid:
            await self.interrupt()
        if self._turns.context is not None and (saved := call.saved_context()) is not None:
            self._turns.context.set_messages([messages.from_saved(each) for each in saved])
        await self.add(await call.missed_items())
        self._input.drops_greeting = call.answers.is_muted = False

    async def _notify_connected(self) -> None:
        await self._transport.notify_connected()
        await self._input.queue_frame(frames.ClientConnectedFrame())
        # Pipecat raises a plain exception if the bot has turned RTVI off.
        with suppress(Exception):
            await self._worker.rtvi.set_client_ready()

    async def stop(self, *, has_moved: bool) -> None:
        self._arguments.has_moved = has_moved
        await self._can_stop.wait()
        if self._worker is None or self._worker.has_finished():
            return
        if not has_moved:
            notifying = self._transport.notify_disconnected()
            await _run_handlers(notifying, self._last_handlers, _DISCONNECT_SECONDS)
        await self._worker.cancel()

    async def hear(self, audio: Audio) -> None:
        await self._input.hear(audio)

    async def add(self, items: Sequence[Item]) -> None:
        if self._turns.context is not None:
            self._turns.context.add_messages([messages.from_item(item) for item in items])

    async def reply(self, instructions: str | None = None) -> None:
        if instructions:
            await self.add([Item(id="", role="system", modality="text", text=instructions)])
        self._turns.expect_answer()
        # Without a sign of the user, Pipecat would end a typed conversation as idle.
        await self._worker.queue_frames([frames.UserSpeakingFrame(), frames.LLMRunFrame()])

    async def say(self, text: str) -> None:
        await self._worker.queue_frame(frames.TTSSpeakFrame(text))

    async def interrupt(self) -> None:
        # A request that is still on its way can escape an interruption. It then delays the flush.
        for seconds in _FLUSH_TIMEOUTS:
            # While the caller is muted, the aggregator would drop an interruption from the input.
            await (self._turns.user_aggregator or self._input).broadcast_interruption()
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._worker.flush_pipeline()
                    return

    async def set_text_only(self, is_text_only: bool) -> None:
        self.is_text_only = is_text_only
        frame = frames.LLMConfigureOutputFrame(skip_tts=is_text_only)
        frame.interruptible = False
        await self._worker.queue_frame(frame)

    async def end(self) -> None:
        await self._worker.stop_when_done()

    def context(self) -> object | None:
        if self._turns.context is None or not self._turns.is_context_complete:
            return None
        return [messages.to_saved(message) for message in self._turns.context.get_messages()]

    @property
    def is_thinking(self) -> bool:
        return self._turns.is_thinking

    @property
    def unsaid(self) -> str:
        return self._output.sentences.unsaid(self._turns.answered)
