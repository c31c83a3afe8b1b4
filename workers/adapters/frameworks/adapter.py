"""The base class of the adapters that run another framework's bot, one instance for each call."""

import importlib.util
from abc import abstractmethod
from collections.abc import AsyncIterator

from msgspec.structs import replace

from stayline import (
    Adapter,
    Capabilities,
    Chunk,
    CloseContext,
    InputContext,
    InterruptContext,
    LoadContext,
    Progress,
    ResponseContext,
    RestoreContext,
    Session,
    SessionContext,
    SnapshotContext,
    StaylineError,
)
from workers.adapters.frameworks.bot import Bot
from workers.adapters.frameworks.call import Call
from workers.adapters.frameworks.exits import catch_exits
from workers.adapters.frameworks.recovery import Saved
from workers.adapters.frameworks.runner import INPUT_FORMAT, Runner


def require_extra(extra: str, module: str) -> None:
    try:
        is_installed = importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        is_installed = False
    if not is_installed:
        message = f"The {extra} adapter needs {module}: install Stayline with its extra `{extra}`"
        raise StaylineError("invalid_adapter", message)


class FrameworkAdapter(Adapter):
    capabilities = Capabilities(
        input_format=INPUT_FORMAT,
        handles_overlap=True,
        detects_turns=True,
        settings=("transcription",),
    )

    @abstractmethod
    def new_bot(self, call: Call) -> Bot: ...

    async def load(self, context: LoadContext) -> None:
        catch_exits()

    async def on_open(self, context: SessionContext) -> None:
        conversation = context.session.conversation
        is_unanswered = bool(conversation) and conversation[-1].role in ("user", "tool")
        self._start(context.session, Saved(is_thinking=is_unanswered), None)

    async def restore(self, context: RestoreContext) -> None:
        saved = Saved.decode(context.snapshot, context.progress)
        self._start(context.session, saved, context.progress)

    def _start(self, session: Session, saved: Saved, progress: Progress | None) -> None:
        has_output = progress is not None and bool(
            progress.audio_bytes or progress.transcript or progress.text
        )
        if progress is not None and not (has_output or saved.text):
            saved = replace(saved, is_thinking=True)
        # If nobody has said anything yet, the bot starts afresh and greets the caller.
        is_resumed = has_output or bool(session.conversation)
        call = Call(session, saved if is_resumed else Saved(), is_resumed=is_resumed)
        session.state = Runner(call, self.new_bot(call))

    async def on_settings(self, context: SessionContext) -> None:
        await _runner(context).on_settings()

    async def on_input(self, context: InputContext) -> None:
        await _runner(context).on_input(context.input)

    def respond(self, context: ResponseContext) -> AsyncIterator[Chunk]:
        return _runner(context).respond(context)

    async def on_interrupt(self, context: InterruptContext) -> None:
        await _runner(context).on_interrupt(context.response_id)

    async def snapshot(self, context: SnapshotContext) -> bytes:
        return _runner(context).snapshot(context.max_bytes)

    async def on_close(self, context: CloseContext) -> None:
        if context.session.state is not None:
            await _runner(context).close(has_moved=context.reason == "moved")


def _runner(context: SessionContext) -> Runner:
    runner: Runner = context.session.state
    return runner
