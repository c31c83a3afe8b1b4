"""Watches a pipeline's aggregators and models, and reports the caller's turns and the tool calls.

It uses the events that Pipecat awaits, so each report is made as the context changes.
"""

import json
from collections.abc import Iterator
from typing import Any

from pipecat.frames import frames
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import (
    LLMAssistantAggregator,
    LLMUserAggregator,
)
from pipecat.processors.frame_processor import FrameProcessor
from pipecat.services.llm_service import LLMService
from pipecat.services.tts_service import TTSService
from pipecat.utils.errors import ErrorCategory

from workers.adapters.frameworks.call import Call

_REQUEST, _FAILED = "stayline_request", "stayline_failed"
_ENDS_OF_ANSWER = (
    frames.LLMFullResponseEndFrame,
    frames.LLMAssistantPushAggregationFrame,
    frames.InterruptionFrame,
)


class Turns:
    def __init__(self, call: Call) -> None:
        self.user_aggregator: LLMUserAggregator | None = None
        self.speech_services: list[TTSService] = []
        self.is_aggregating = False
        """Whether the bot has said something that is not in its context yet."""
        self.has_speech_failed = False
        """Whether speech synthesis has failed since the model last ran."""
        self._call = call
        self._tools: set[str] = set()
        """The tool calls whose results are not in the context yet."""
        # Each reason to run the model is a numbered request. A run answers all earlier requests.
        self._requested = self._playing = self.answered = 0
        self._has_error = False
        self._last_turn_id = 0

    @property
    def context(self) -> LLMContext | None:
        return self.user_aggregator.context if self.user_aggregator else None

    @property
    def is_thinking(self) -> bool:
        return self.answered < self._requested

    @property
    def is_context_complete(self) -> bool:
        return not (self.is_aggregating or self._tools)

    def watch(self, pipeline: FrameProcessor) -> None:
        for processor in _all_processors(pipeline):
            if isinstance(processor, LLMUserAggregator) and self.context is None:
                self.user_aggregator = processor
                processor.add_event_handler("on_before_push_frame", self._on_user_frame)
                processor.add_event_handler("on_user_turn_stopped", self._on_user_turn_stopped)
            elif isinstance(processor, LLMAssistantAggregator):
                processor.add_event_handler("on_after_process_frame", self._on_aggregated)
            elif isinstance(processor, LLMService):
                processor.add_event_handler("on_before_push_frame", self._on_model_frame)
                processor.add_event_handler("on_error", self._on_model_error)
            elif isinstance(processor, TTSService):
                self.speech_services.append(processor)
                processor.add_event_handler("on_error", self._on_speech_error)
        if self.context is None:
            self._call.warn_once("bot has no LLMContextAggregatorPair, so its turns are not saved")

    def expect_answer(self) -> None:
        self._requested += 1

    # From the output

    def request_of(self, start: frames.LLMFullResponseStartFrame) -> int:
        return int(start.metadata.get(_REQUEST, self._requested))

    def on_response_played(self, start: frames.LLMFullResponseStartFrame) -> None:
        self._playing = self.request_of(start)

    def on_output(self) -> None:
        self.answered = max(self.answered, self._playing)

    def on_interruption(self) -> None:
        self.answered = self._requested

    def has_failed(self, end: frames.LLMFullResponseEndFrame) -> bool:
        return bool(end.metadata.get(_FAILED))

    # From the processors

    def _on_user_frame(self, _: FrameProcessor, frame: frames.Frame) -> None:
        if isinstance(frame, frames.UserStartedSpeakingFrame):
            self._call.speech_started()
        elif isinstance(frame, frames.LLMContextUserTurnFrame):
            # A broadcast pushes the frame twice, once in each direction.
            is_repeat = frame.broadcast_sibling_id == self._last_turn_id
            if not (is_repeat or frame.speculation):
                self._last_turn_id = frame.id
                self.expect_answer()
                self._call.speech_stopped(frame.text)

    def _on_user_turn_stopped(self, *_: Any) -> None:
        self._call.speech_stopped()

    async def _on_model_frame(self, _: FrameProcessor, frame: frames.Frame) -> None:
        if isinstance(frame, frames.LLMFullResponseStartFrame):
            self.expect_answer()
            frame.metadata[_REQUEST], self._has_error = self._requested, False
            self.has_speech_failed = False
        elif isinstance(frame, frames.LLMFullResponseEndFrame):
            frame.metadata[_FAILED] = self._has_error
        elif isinstance(frame, frames.FunctionCallInProgressFrame):
            await self._on_tool_call(frame)
        elif isinstance(frame, frames.FunctionCallResultFrame):
            self._on_tool_result(frame)
        elif isinstance(frame, frames.FunctionCallCancelFrame):
            self._call.tool_finished(frame.tool_call_id, "CANCELLED")

    async def _on_tool_call(self, frame: frames.FunctionCallInProgressFrame) -> None:
        if frame.tool_call_id not in self._tools:
            self._tools.add(frame.tool_call_id)
            self._call.tool_started(frame.tool_call_id, frame.function_name, _json(frame.arguments))
            # The tool starts only when this handler returns.
            await self._call.reports.wait_until_stored()

    def _on_tool_result(self, frame: frames.FunctionCallResultFrame) -> None:
        if frame.properties and not frame.properties.is_final:
            return
        choices = (frame.properties and frame.properties.run_llm, frame.run_llm, True)
        if frame.result and next(choice for choice in choices if choice is not None):
            self.expect_answer()
        output = _json(frame.result) if frame.result else "COMPLETED"
        self._call.tool_finished(frame.tool_call_id, output)

    def _on_model_error(self, _: FrameProcessor, error: frames.ErrorFrame) -> None:
        # A tool's exception is reported in this way too, but the model then answers.
        self._has_error |= error.category != ErrorCategory.APPLICATION

    def _on_speech_error(self, *_: Any) -> None:
        self.has_speech_failed = True

    def _on_aggregated(self, _: FrameProcessor, frame: frames.Frame) -> None:
        if isinstance(frame, _ENDS_OF_ANSWER):
            self.is_aggregating = False
        elif isinstance(frame, frames.FunctionCallResultFrame | frames.FunctionCallCancelFrame):
            self._tools.discard(frame.tool_call_id)
        else:
            return
        self._call.reports.save()


def _all_processors(processor: FrameProcessor) -> Iterator[FrameProcessor]:
    yield processor
    for child in processor.processors:
        yield from _all_processors(child)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
