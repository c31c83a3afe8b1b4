"""Watches an `AgentSession`'s events, and reports its turns, answers and tool calls."""

import asyncio
from typing import Any

from livekit.agents import AgentSession
from livekit.agents.beta.tools import EndCallTool

from stayline import Usage
from workers.adapters.frameworks.call import Call
from workers.adapters.frameworks.livekit.media import AudioOutput, Transcript

# LiveKit has no event for the end of a turn without words.
_WORDLESS_TURN_SECONDS = 8.0


class Turns:
    def __init__(self, call: Call, session: AgentSession) -> None:
        self.audio = AudioOutput(call, self._on_cut)
        self.transcript = Transcript(call, self.audio)
        self.transcript.is_spoken = lambda: session.output.audio_enabled
        self.typed: set[str] = set()
        """The ids of user messages that did not come from speech."""
        self._call = call
        self._answers = call.answers
        self._session = session
        self._due: Any = None
        """The speech that was requested for a client, until it has output."""
        self._speech: Any = None
        """The speech whose output is not in the context yet."""
        self._tools: set[str] = set()
        """The tool calls whose results are not in the context yet."""
        self._usage = Usage()
        self._turn_timer: asyncio.TimerHandle | None = None
        session.on("user_state_changed", self._on_user_state)
        session.on("agent_state_changed", self._on_agent_state)
        session.on("agent_false_interruption", lambda _: self._end_turn())
        session.on("speech_created", self._on_speech_created)
        session.on("conversation_item_added", self._on_item)
        session.on("tool_execution_updated", self._on_tool)
        session.on("function_tools_executed", self._on_tools_executed)
        session.on("session_usage_updated", self._on_usage)
        session.on("error", self._on_error)

    @property
    def is_thinking(self) -> bool:
        return bool(self._session.agent_state == "thinking" or self._due or self._tools)

    @property
    def is_context_complete(self) -> bool:
        return not (self._speech or self._tools)

    def close(self) -> None:
        if self._turn_timer is not None:
            self._turn_timer.cancel()

    # The caller

    def _on_user_state(self, event: Any) -> None:
        self.close()
        # Clients stop playing when speech starts. Over an answer, that waits for LiveKit's verdict.
        if event.new_state == "speaking" and self._session.agent_state != "speaking":
            self._call.speech_started()
        elif event.new_state != "speaking" and self._call.is_speaking:
            loop = asyncio.get_running_loop()
            self._turn_timer = loop.call_later(_WORDLESS_TURN_SECONDS, self._end_turn)

    def _end_turn(self) -> None:
        if self._session.user_state != "speaking":
            self._call.speech_stopped()

    def _on_item(self, event: Any) -> None:
        item = event.item
        if item.type == "message" and item.role == "user" and item.id not in self.typed:
            self._call.speech_stopped(item.text_content or "")
        elif item.type == "message" and item.role == "assistant":
            self._end_answer()
        self._call.reports.save()

    # Answers

    def expect_answer(self, speech: Any) -> None:
        self._due = speech

    def _on_speech_created(self, event: Any) -> None:
        event.speech_handle.add_done_callback(self._on_speech_done)

    def _on_agent_state(self, event: Any) -> None:
        if event.new_state == "speaking":
            self._due, self._speech = None, self._session.current_speech
        elif event.old_state == "thinking" and not (self._due or self._answers.has_output):
            self._answers.end()
        self._call.reports.save()

    def _on_speech_done(self, speech: Any) -> None:
        if speech is self._speech:
            self._end_answer()
        elif self._session.current_speech in (None, speech) and self._speech is None:
            # The speech was interrupted, or failed, before it had any audio.
            self.transcript.end(was_played=False)
        if speech is self._due:
            self._due = None
            if not self._answers.has_output:
                self._answers.end()
        self._call.reports.save()

    def _end_answer(self) -> None:
        speech, self._speech = self._speech, None
        self.transcript.end(was_played=not (speech and speech.interrupted))
        if speech and speech.interrupted:
            self._answers.interrupt()
        else:
            self._answers.end()

    def _on_cut(self) -> None:
        """LiveKit has paused or dropped the answer. If it resumes, the rest is a new response."""
        if self._session.user_state == "speaking":
            self._call.speech_started()
        if not self.audio.is_paused:
            self.transcript.end(was_played=False)
        self._answers.interrupt()

    def _on_error(self, event: Any) -> None:
        has_failed = getattr(event.error, "type", "") in ("llm_error", "tts_error")
        if has_failed and not (event.error.recoverable or self._answers.has_output):
            self._answers.fail()

    def _on_usage(self, event: Any) -> None:
        models = [each for each in event.usage.model_usage if each.type == "llm_usage"]
        before, self._usage = (
            self._usage,
            Usage(
                input_tokens=sum(each.input_tokens for each in models),
                output_tokens=sum(each.output_tokens for each in models),
            ),
        )
        if self._usage != before:
            input = self._usage.input_tokens - before.input_tokens
            output = self._usage.output_tokens - before.output_tokens
            self._answers.count(Usage(input_tokens=input, output_tokens=output))

    # Tools

    def _on_tool(self, event: Any) -> None:
        update = event.update
        if update.type == "tool_call_started":
            call = update.function_call
            # The call's item must come before the answer to its result.
            if not (self._answers.has_output or self.transcript.unsaid):
                self._answers.end()
            self._tools.add(call.call_id)
            self._call.tool_started(call.call_id, call.name, call.arguments)
        elif update.type == "tool_call_ended":
            # As in LiveKit, the model is not told an exception's text, which it might repeat.
            output = "The tool failed" if update.status == "error" else update.message
            self._call.tool_finished(update.call_id, output or update.status)
            if update.status == "cancelled":
                self._tools.discard(update.call_id)

    def _on_tools_executed(self, event: Any) -> None:
        self._tools.difference_update(call.call_id for call in event.function_calls)
        # LiveKit's own tool for this shuts the session down only after the goodbye.
        tools = (*self._session.tools, *self._session.current_agent.tools)
        ending = {tool.id for each in tools if isinstance(each, EndCallTool) for tool in each.tools}
        if any(call.name in ending for call in event.function_calls):
            self._call.will_end()
        self._call.reports.save()
