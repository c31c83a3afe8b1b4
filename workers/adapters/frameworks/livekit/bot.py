"""One call's run of a LiveKit agent."""

import asyncio
import contextvars
from collections.abc import Sequence
from typing import Any

from livekit.agents import Agent, AgentSession, ConversationItemAddedEvent

from stayline import Audio, Item
from workers.adapters.frameworks.bot import Bot
from workers.adapters.frameworks.call import Call
from workers.adapters.frameworks.livekit import history
from workers.adapters.frameworks.livekit.greeting import drop_greeting
from workers.adapters.frameworks.livekit.job import Job
from workers.adapters.frameworks.livekit.loading import Program
from workers.adapters.frameworks.livekit.media import AudioInput
from workers.adapters.frameworks.livekit.turns import Turns


class LiveKitBot(Bot):
    _session: AgentSession

    def __init__(self, call: Call, program: Program) -> None:
        self._call = call
        self._job = Job(call, program, self._start_session)
        self._input = AudioInput()
        self._turns: Turns | None = None
        self._playback: asyncio.Task[None] | None = None
        self._started = asyncio.Event()
        self._job_variables = contextvars.Context()
        """LiveKit's tasks inherit the job from the task that asks for a reply."""

    async def run(self) -> None:
        try:
            await self._job.run()
        finally:
            if self._turns is not None and self._playback is not None:
                self._playback.cancel()
                self._turns.close()
                await self._turns.transcript.synchronizer.aclose()

    async def _start_session(self, session: AgentSession, agent: Agent, **options: Any) -> Any:
        self._session, self._job_variables = session, contextvars.copy_context()
        self._turns = turns = Turns(self._call, session)
        self._playback = asyncio.create_task(turns.audio.run())
        session.input.audio = self._input
        session.output.audio = turns.transcript.synchronizer.audio_output
        session.output.transcription = turns.transcript
        if self._call.is_text_only:
            await self.set_text_only(True)
        session.on("close", self._on_close)
        self._watch_shutdown()
        if self._call.is_resumed:
            agent = await history.restore(self._call, session, agent)
            if self._job.has_ended:
                raise asyncio.CancelledError
            drop_greeting(self._call, session, agent, self._job.entry_task)
        result = await session.start(agent, **options)
        self._started.set()
        return result

    def _watch_shutdown(self) -> None:
        """LiveKit has no event for a shutdown until the goodbye is over."""
        shutdown = self._session.shutdown

        def noting_shutdown(**options: Any) -> None:
            self._call.will_end()
            shutdown(**options)

        self._session.shutdown = noting_shutdown

    def _on_close(self, event: Any) -> None:
        self._call.hang_up("engine_error" if event.error else "agent_hangup")
        self._job.shutdown(event.reason.value)

    async def wait_until_started(self) -> None:
        await self._started.wait()

    async def stop(self, *, has_moved: bool) -> None:
        self._job.has_moved = has_moved
        if has_moved and self._turns is not None:
            # The next worker transcribes the caller's last words.
            self._session.options.session_close_transcript_timeout = 0
        self._job.shutdown("moved" if has_moved else "participant disconnected")

    async def hear(self, audio: Audio) -> None:
        self._input.add(audio)

    async def add(self, items: Sequence[Item]) -> None:
        assert self._turns is not None
        agent = self._session.current_agent
        for item in await history.append(self._session, agent, agent.chat_ctx.copy(), items):
            self._turns.typed.add(item.id)
            event = ConversationItemAddedEvent(item=item)
            self._job_variables.run(self._session.emit, "conversation_item_added", event)

    async def reply(self, instructions: str | None = None) -> None:
        assert self._turns is not None
        options = {"instructions": instructions} if instructions else {}
        self._turns.expect_answer(self._job_variables.run(self._session.generate_reply, **options))

    async def say(self, text: str) -> None:
        self._job_variables.run(self._session.say, text)

    async def interrupt(self) -> None:
        speech = self._session.current_speech
        stopped = self._session.interrupt(force=True)
        # LiveKit lets a running tool finish before the speech is done. Its output has ended by now.
        if speech is not None:
            await asyncio.wait([stopped], timeout=1)

    async def set_text_only(self, is_text_only: bool) -> None:
        self.is_text_only = is_text_only
        self._session.output.set_audio_enabled(not is_text_only)

    async def end(self) -> None:
        self._session.shutdown(drain=True)

    def context(self) -> object | None:
        is_complete = self._turns is not None and self._turns.is_context_complete
        return history.save(self._session) if is_complete else None

    @property
    def is_thinking(self) -> bool:
        return self._turns is not None and self._turns.is_thinking

    @property
    def unsaid(self) -> str:
        # A paused answer has been interrupted, unless the caller's speech turns out to be noise.
        return (
            "" if not self._turns or self._turns.audio.is_paused else self._turns.transcript.unsaid
        )
