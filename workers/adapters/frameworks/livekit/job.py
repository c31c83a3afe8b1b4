"""A LiveKit job without a server. Its room is never connected."""

import asyncio
import json
import shutil
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import structlog
from livekit import rtc
from livekit.agents import Agent, AgentSession
from livekit.agents.job import JobAcceptArguments, RunningJobInfo, _JobContextVar
from livekit.agents.utils import http_context
from livekit.protocol import agent as agent_protocol
from livekit.protocol import models

from stayline import StaylineError
from stayline.livekit import StaylineJobContext
from workers.adapters.frameworks.call import Call
from workers.adapters.frameworks.livekit.loading import Program

_log = structlog.get_logger()

_NOT_STARTED = "The agent must call `stayline.livekit.start(session, agent)`, not `session.start`"


@dataclass(frozen=True)
class Caller:
    """The fields of a `RemoteParticipant` that agents commonly read."""

    identity: str
    metadata: str
    attributes: dict[str, str]
    name: str = ""
    kind: int = rtc.ParticipantKind.PARTICIPANT_KIND_STANDARD


class Job(StaylineJobContext):
    entry_task: asyncio.Task[Any]

    def __init__(self, call: Call, program: Program, start: Callable[..., Awaitable[Any]]) -> None:
        id, metadata = call.session.id, dict(call.session.settings.metadata)
        self.state, self.is_resumed = call.state, call.is_resumed
        self._call = call
        self._program = program
        self._start = start
        self._session: AgentSession | None = None
        self._caller = Caller(id, json.dumps(metadata), metadata)
        self._end: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        room = rtc.Room()
        room._info.name = id
        job = agent_protocol.Job(id=id, room=models.Room(name=id), metadata=self._caller.metadata)
        accepted = JobAcceptArguments(identity="agent", name="", metadata="")
        super().__init__(
            proc=program.process,
            info=RunningJobInfo(accepted, job, url="", token="", worker_id="", fake_job=True),
            room=room,
            on_connect=lambda: None,
            on_shutdown=self._on_end,
            inference_executor=program.inference,
        )

    async def run(self) -> None:
        """Run the entry point, and then wait for the job's shutdown."""
        _JobContextVar.set(self)
        async with http_context.open():
            self.entry_task = entry = asyncio.create_task(self._enter())
            try:
                either: list[asyncio.Future[Any]] = [entry, self._end]
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
                if entry.done() and (error := entry.result()):
                    self._call.hang_up("engine_error")
                    raise error
                await asyncio.shield(self._end)
                self._call.hang_up()
            finally:
                await self._shut_down(entry)

    async def _enter(self) -> BaseException | None:
        try:
            await self._program.entry_point(self)
        # In a task, `SystemExit` would stop the worker's event loop.
        except (Exception, SystemExit) as error:
            return error
        has_acted = self._session is not None or self._end.done()
        return None if has_acted else StaylineError("bot_failed", _NOT_STARTED)

    async def _shut_down(self, entry: asyncio.Task[Any]) -> None:
        reason = self._end.result() if self._end.done() else "job crashed"
        try:
            if self._session is None:
                # Otherwise the entry point could still start a session, which nothing would close.
                entry.cancel()
            else:
                await self._session.aclose()
            if self._program.on_session_end and self._session and not self.has_moved:
                await self._logging_errors(self._program.on_session_end(self))
            callbacks = (callback(reason) for callback in self._shutdown_callbacks)
            await asyncio.gather(*map(self._logging_errors, callbacks))
        finally:
            entry.cancel()
            shutil.rmtree(self.session_directory, ignore_errors=True)

    async def _logging_errors(self, callback: Awaitable[object]) -> None:
        try:
            await callback
        except (Exception, SystemExit):
            _log.exception("agent's shutdown callback failed", session=self.job.id)

    @property
    def has_ended(self) -> bool:
        return self._end.done()

    def _on_end(self, reason: str) -> None:
        if not self._end.done():
            self._end.set_result(reason)

    async def start_session(self, session: AgentSession, agent: Agent, **options: Any) -> Any:
        if self._session is not None:
            raise StaylineError("bot_failed", "A call has only one AgentSession")
        self._session = session
        if ignored := [name for name in options if name.startswith("room_")]:
            self._call.warn_once("room options ignored", fields=ignored)
        kept = {name: value for name, value in options.items() if not name.startswith("room")}
        return await self._start(session, agent, **kept)

    # What `JobContext` would ask of a server

    def init_recording(self, options: Any) -> None:
        """`AgentSession.start` calls this. Without the check, the agent would only stay silent."""
        if self._session is None:
            raise StaylineError("bot_failed", _NOT_STARTED)

    async def connect(self, **_: Any) -> None:
        pass

    async def wait_for_participant(self, **_: Any) -> Caller:
        return self._caller

    def delete_room(self, room_name: str | None = None) -> asyncio.Future[None]:
        self.shutdown("room deleted")
        deleted = asyncio.get_running_loop().create_future()
        deleted.set_result(None)
        return deleted
