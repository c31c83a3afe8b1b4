"""Runs the adapter's `respond` for the dialogue's open response."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from broker.concurrency.background_tasks import ends_task
from broker.concurrency.wakeup import Wakeup
from broker.sessions.claim import Claim
from stayline import (
    Adapter,
    Audio,
    EngineDead,
    InterruptContext,
    Item,
    Progress,
    ResponseContext,
    Session,
    Settings,
    StaylineError,
    Usage,
)
from workers.audio.conversion import join
from workers.dialogue.chunks import check_chunk
from workers.dialogue.dialogue import Dialogue
from workers.metrics import BARGE_IN, FIRST_AUDIO
from workers.session.inbox import Inbox
from workers.session.response_timer import ResponseTimer
from workers.session.watchdog import Step, StepTimeout, Watchdog, error_to_raise
from workers.state.session_state import OpenResponse

MAX_UNACKNOWLEDGED = 8 * 2**20
CANCEL_TIMEOUT = 2.0
# Longer audio is converted in a thread.
_MAX_INLINE_SECONDS = 5.0


@dataclass(eq=False)
class Request:
    """One call of `respond`. It is submitted only after the previous request has stopped."""

    response: OpenResponse
    history: Sequence[Item]
    id: str = field(default_factory=lambda: f"req_{secrets.token_hex(12)}")
    created_at: float = field(default_factory=time.monotonic)
    submitted: bool = False
    returned: bool = False
    error: StaylineError | None = None


def response_context(response: OpenResponse, settings: Settings, **fields: Any) -> ResponseContext:
    return ResponseContext(
        response_id=response.id,
        item_id=response.item_id,
        instructions=settings.instructions,
        tools=tuple(t for t in settings.tools if settings.required_tool in (None, t.name)),
        tool_choice=settings.tool_choice,
        max_output_tokens=settings.max_output_tokens,
        modalities=response.modalities,
        settings=settings,
        out_of_band=response.is_out_of_band,
        text=response.words,
        **fields,
    )


class Responder:
    def __init__(
        self,
        adapter: Adapter,
        watchdog: Watchdog,
        claim: Claim,
        dialogue: Dialogue,
        session: Session,
        inbox: Inbox,
        timer: ResponseTimer,
    ) -> None:
        self.unfinished: dict[Request, asyncio.Task[None]] = {}
        self._adapter = adapter
        self._watchdog = watchdog
        self._claim = claim
        self._dialogue = dialogue
        self._session = session
        self._inbox = inbox
        self._timer = timer
        self._current: Request | None = None
        self._stop_task: asyncio.Task[None] | None = None
        self._input_changed = Wakeup()
        self.on_input = self._input_changed.wake
        self._halted = False
        self.ends_after_snapshot = False
        """Whether `response.done` waits for a snapshot, so that both are in the same commit."""

    def stop_if_ended(self) -> None:
        """Stop the request if its response has ended. Call this before any await after a change."""
        request = self._current
        if request is not None and request.response is not self._dialogue.state.turn.response:
            self._interrupt(request)

    def sync(self) -> None:
        """Signal new input to the running request, or start a request for a new response."""
        self.on_input()
        response = self._dialogue.state.turn.response
        if self._current is None and response is not None and not self._halted:
            if self._dialogue.transcripts.waiting(before=response.item_id):
                return
            history = self._dialogue.conversation.history_of(response.item_id)
            self._current = request = Request(response, history)
            self.unfinished[request] = task = self._start(self._run, request)
            task.add_done_callback(lambda _: self.unfinished.pop(request))
            # A proactive response may never end, so it must not suspend the idle timeout.
            if not self._adapter.capabilities.proactive:
                self._claim.writer.begin_operation(response.id)

    def _start(
        self, job: Callable[[Request], Coroutine[Any, Any, None]], request: Request
    ) -> asyncio.Task[None]:
        return asyncio.create_task(self._claim.guarded(partial(job, request)))

    def halt(self) -> list[asyncio.Task[None]]:
        """Stop permanently, but leave the response open. Return the tasks that are still ending."""
        self._halted = True
        tasks = [self._stop_task] if self._stop_task else []
        self.finish_if_returned()
        if self._current is not None:
            # If the engine died, the response is still open but its task has ended.
            if (task := self.unfinished.get(self._current)) is not None:
                tasks.append(task)
                self._watchdog.keep_as_probe(task)
                self._watchdog.stop(task)
            self._release(self._current)
        return tasks

    def _release(self, request: Request) -> None:
        self._current = None
        self.on_input()
        if not self._adapter.capabilities.proactive:
            self._claim.writer.end_operation(request.response.id)

    def _interrupt(self, request: Request) -> None:
        self._release(request)
        if request.returned or (task := self.unfinished.get(request)) is None:
            return
        if request.submitted:
            self._watchdog.keep_as_probe(task)
            notifying = self._start(self._notify_interrupt, request)
            self._stop_task = asyncio.create_task(self._stop_request(notifying, task))
            self._time_barge_in(request, self._stop_task)
        else:
            task.cancel()

    def _time_barge_in(self, request: Request, stop_task: asyncio.Task[None]) -> None:
        if request.response.end_reason != "superseded":
            # Only the caller's own interruptions pass through the inbox.
            arrived = self._inbox.interrupted_at
            start = arrived if arrived > request.created_at else time.monotonic()
            stop_task.add_done_callback(lambda _: BARGE_IN.observe(time.monotonic() - start))

    async def _stop_request(self, notifying: asyncio.Task[None], task: asyncio.Task[None]) -> None:
        await self._watchdog.wait_for_probe(self._session.id)
        self._watchdog.stop(task)
        await asyncio.wait([notifying, task], timeout=CANCEL_TIMEOUT)
        self._watchdog.stop(notifying)

    async def _notify_interrupt(self, request: Request) -> None:
        await self._watchdog.wait_for_probe(self._session.id)
        context = InterruptContext(
            session=self._session,
            response_id=request.response.id,
            request_id=request.id,
            reason=request.response.end_reason or "",
        )
        # The response has ended, so the client is not told of a failure. The watchdog logs it.
        with suppress(StaylineError, EngineDead):
            await self._watchdog.call(self._adapter.on_interrupt, context)

    async def _run(self, request: Request) -> None:
        if self._stop_task is not None:
            await asyncio.wait([self._stop_task])
        request.submitted = True
        step = self._watchdog.step("respond", self._session.id)
        try:
            await self._relay(request, step)
        except EngineDead as death:
            # The response stays open, so that the next worker can continue it.
            self._watchdog.death = self._watchdog.death or death
            return
        except BaseException as error:
            if isinstance(error, GeneratorExit) and ends_task(error, step.task):
                raise
            if self._current is not request:
                return
            if not isinstance(failure := error_to_raise(error, step), StaylineError):
                failure = StaylineError("engine_error", "The model cancelled its own response")
            request.error = failure
        if self._current is request:
            request.returned = True
            if not self.ends_after_snapshot:
                self.finish_if_returned()
            self._inbox.wake()

    @property
    def has_returned(self) -> bool:
        return self._current is not None and self._current.returned

    def finish_if_returned(self) -> None:
        """End the response whose `respond` has returned, unless it was interrupted meanwhile."""
        if (request := self._current) is not None and request.returned:
            self._release(request)
            if request.error is not None:
                self._dialogue.output.fail(request.error)
            else:
                self._dialogue.output.complete(request.response)

    async def _relay(self, request: Request, step: Step) -> None:
        context = self._context(request, step)
        chunks = self._adapter.respond(context)
        silent_since = None if context.progress.audio_bytes else request.created_at
        usage_of_output = request.response.usage
        try:
            while self._current is request:
                with step:
                    chunk = await anext(chunks)
                self._watchdog.note_output()
                chunk = check_chunk(chunk)
                converted = None
                if isinstance(chunk, Audio):
                    if silent_since is not None:
                        FIRST_AUDIO.observe(time.monotonic() - silent_since)
                        silent_since = None
                    if chunk.seconds > _MAX_INLINE_SECONDS:
                        format = self._session.settings.output_format
                        # A commit meanwhile must not store the audio's `Usage` without the audio.
                        usage, request.response.usage = request.response.usage, usage_of_output
                        converted = await asyncio.to_thread(join, [chunk], format)
                        request.response.usage = usage
                if self._current is request:
                    self._dialogue.output.add(request.response, chunk, converted)
                    if self._dialogue.state.turn.response is not request.response:
                        # The response has reached its character limit.
                        self._release(request)
                        return self._inbox.wake()
                    if isinstance(chunk, Usage):
                        # Do not wait for room, so that the next chunk is in the same commit.
                        continue
                    usage_of_output = request.response.usage
                    if self._claim.writer.lacks_room(MAX_UNACKNOWLEDGED):
                        await self._claim.wait_for_room(MAX_UNACKNOWLEDGED)
        except StopAsyncIteration:
            self._watchdog.note_output()
        except Exception as error:
            if not isinstance(error, StepTimeout):
                self._watchdog.note_output()
            raise
        finally:
            with step:
                if (close := getattr(chunks, "aclose", None)) is not None:
                    await close()

    def _context(self, request: Request, step: Step) -> ResponseContext:
        response, history = request.response, request.history
        ids = [item.id for item in history] if response.resumes else []
        resumed = self._dialogue.conversation.entry(response.resumes or "")
        if resumed is not None and resumed.item.id in ids:
            history = history[: ids.index(resumed.item.id) + 1]
        return response_context(
            response,
            self._dialogue.output.settings,
            session=self._session,
            request_id=request.id,
            history=history,
            progress=self._dialogue.output.progress or Progress(),
            input=self._live_input(request, step),
            note_first_token=partial(self._timer.note_first_token, response.id),
            resumes=resumed.item if resumed and resumed.item.id in ids else None,
        )

    async def _live_input(self, request: Request, step: Step) -> AsyncIterator[Audio | Item]:
        input_buffer, turn = self._dialogue.input_buffer, self._dialogue.state.turn
        is_proactive = self._adapter.capabilities.proactive
        while self._current is request and is_proactive:
            if input_buffer.live_is_full:
                self._inbox.wake()
            if not turn.hang_up and (input := input_buffer.take_live()) is not None:
                yield input
            elif turn.closing or turn.hang_up:
                return
            else:
                self._watchdog.note_output()
                step.pause()
                try:
                    await self._input_changed.wait()
                finally:
                    step.resume()
