"""Runs the adapter's work that goes on beside the response: transcripts and parallel responses."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

from broker.sessions.claim import Claim
from stayline import (
    Adapter,
    Audio,
    Chunk,
    EngineDead,
    FunctionCall,
    Incomplete,
    Item,
    Progress,
    Session,
    StaylineError,
    Text,
    TranscriptionContext,
)
from workers.dialects.responses import Ending
from workers.dialogue.chunks import check_chunk, plain_text
from workers.dialogue.dialogue import Dialogue
from workers.session.responder import MAX_UNACKNOWLEDGED, response_context
from workers.session.watchdog import Watchdog
from workers.state.session_state import ParallelResponse

_MAX_CHARACTERS = 2**16


class SideJobs:
    """Derives its jobs from the session's state, so the next worker starts the same ones again."""

    def __init__(
        self,
        adapter: Adapter,
        watchdog: Watchdog,
        claim: Claim,
        dialogue: Dialogue,
        session: Session,
        on_done: Callable[[], None],
    ) -> None:
        self._adapter = adapter
        self._watchdog = watchdog
        self._claim = claim
        self._dialogue = dialogue
        self._session = session
        self._on_done = on_done
        self._tasks: dict[str, asyncio.Task[None]] = {}
        """The running jobs, by the id of their item or response."""
        self._halted = False

    def __bool__(self) -> bool:
        return bool(self._tasks)

    def sync(self) -> None:
        """Start the jobs that are due, and stop those whose item or response is gone."""
        dialogue = self._dialogue
        dialogue.transcripts.fail_dropped()
        waiting, parallel = dialogue.transcripts.waiting(), dialogue.state.parallel
        if self._halted or not (waiting or parallel or self._tasks):
            return
        for id in self._tasks.keys() - {*waiting[:1], *parallel}:
            self._watchdog.stop(self._tasks.pop(id))
        for id in waiting[:1]:
            if (item := dialogue.conversation.get(id)) and item.audio:
                self._start(id, partial(self._transcribe, id, item.audio))
        for id, response in parallel.items():
            if not any(item in waiting for item in response.history):
                self._start(id, partial(self._respond, response))

    def halt(self) -> list[asyncio.Task[None]]:
        """Stop permanently. Return the tasks that are still ending."""
        tasks, self._tasks, self._halted = list(self._tasks.values()), {}, True
        for task in tasks:
            self._watchdog.stop(task)
        return tasks

    def _start(self, id: str, job: Callable[[], Coroutine[Any, Any, None]]) -> None:
        async def run() -> None:
            # A dead engine leaves the job unfinished, for the next worker.
            with suppress(EngineDead):
                await job()
                self._tasks.pop(id, None)
                self._on_done()

        if id not in self._tasks:
            self._tasks[id] = asyncio.create_task(self._claim.guarded(run))

    async def _transcribe(self, item_id: str, audio: Audio) -> None:
        transcripts, text = self._dialogue.transcripts, ""
        context = TranscriptionContext(session=self._session, item_id=item_id, audio=audio)
        pieces = self._watchdog.iterate(self._adapter.transcribe, context, plain_text)
        try:
            async with aclosing(pieces):
                async for piece in pieces:
                    text = (text + piece)[:_MAX_CHARACTERS]
                    if item_id not in self._tasks or len(text) == _MAX_CHARACTERS:
                        break
                    transcripts.add(item_id, text)
                    await self._claim.wait_for_room(MAX_UNACKNOWLEDGED)
        except StaylineError as error:
            if item_id in self._tasks:
                transcripts.fail(item_id, error)
        else:
            if item_id in self._tasks:
                transcripts.complete(item_id, text)

    async def _respond(self, parallel: ParallelResponse) -> None:
        requests, id = self._dialogue.requests, parallel.response.id
        context = response_context(
            parallel.response,
            parallel.settings,
            session=self._session,
            request_id=f"req_{secrets.token_hex(12)}",
            history=requests.history_of(parallel),
            progress=Progress(),
            input=_no_input(),
        )
        output: list[Chunk] = []
        size, failure = 0, None
        chunks = self._watchdog.iterate(self._adapter.respond, context, check_chunk)
        try:
            async with aclosing(chunks):
                async for chunk in chunks:
                    output.append(Text(chunk.transcript) if isinstance(chunk, Audio) else chunk)
                    if (size := size + _characters(output[-1])) > _MAX_CHARACTERS:
                        output[-1] = Incomplete()
                        break
        except StaylineError as error:
            failure = error
        if id in self._tasks and id in self._dialogue.state.parallel:
            if failure is None:
                return requests.complete_parallel(id, output)
            requests.end_parallel(id, Ending("failed", failure.code, failure))


def _characters(chunk: Chunk) -> int:
    if isinstance(chunk, FunctionCall):
        return len(chunk.name) + len(chunk.arguments) + 1
    return len(chunk.text) if isinstance(chunk, Text) else 0


async def _no_input() -> AsyncIterator[Audio | Item]:
    return
    yield
