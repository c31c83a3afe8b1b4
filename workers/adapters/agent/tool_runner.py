"""Runs one session's tool calls. The conversation is the record of which calls have finished.

A call is stored before its tool starts, and its output when the tool returns. So the next worker
runs exactly those calls that have no output.
"""

import asyncio
import secrets
from collections.abc import Mapping
from itertools import takewhile

import msgspec
import structlog

from stayline import FunctionCall, Item, Session, StaylineError, ToolCall
from workers.adapters.agent.tools import AgentTool

_log = structlog.get_logger()


class ToolRunner:
    def __init__(self, session: Session, tools: Mapping[str, AgentTool], timeout: float) -> None:
        self.running: dict[str, asyncio.Task[None]] = {}
        self._session = session
        self._tools = tools
        self._timeout = timeout

    def resume(self) -> None:
        """Run the calls that an earlier worker left without an output."""
        own = [item for item in self._session.conversation if item.from_adapter]
        answered = {item.call_id for item in own}
        for item in own:
            if item.call is not None and item.call.call_id not in answered:
                self._start(item.call, is_retry=True)

    def add(self, asked: FunctionCall) -> None:
        # Some servers give the same id to every call, so their ids are no idempotency keys.
        call = FunctionCall(asked.name, asked.arguments, f"call_{secrets.token_hex(12)}")
        item = Item(id=f"item_{call.call_id}", role="assistant", modality="text", call=call)
        self._session.add_item(item)
        self._start(call, is_retry=False)

    def _start(self, call: FunctionCall, *, is_retry: bool) -> None:
        self.running[call.call_id] = task = asyncio.create_task(self._run(call, is_retry))
        task.add_done_callback(lambda _: self.running.pop(call.call_id, None))

    async def _run(self, asked: FunctionCall, is_retry: bool) -> None:
        session = self._session
        try:
            await session.checkpoint()
        except StaylineError:
            return None
        metadata = dict(session.settings.metadata)
        call = ToolCall(
            id=asked.call_id, session_id=session.id, metadata=metadata, is_retry=is_retry
        )
        output = await self._output(asked, call)
        del self.running[call.id]
        # Nothing is awaited from here on, so the output and what follows it are stored together.
        try:
            self._add_output(call, output)
            if call.hang_up_reason is not None:
                if call.goodbye:
                    session.create_response(text=call.goodbye)
                return session.hang_up(call.hang_up_reason)
        except (StaylineError, TypeError, ValueError):
            _log.exception("tool failed", session=session.id, tool=asked.name)
            self._add_output(call, _error("The tool has run, but its result cannot be used"))
        if not (self.running or self._awaits_client()):
            session.create_response()

    def _awaits_client(self) -> bool:
        """Whether this turn has a client's tool call open. That client asks for the answer."""
        turn = list(takewhile(lambda item: item.role != "user", self._session.conversation[::-1]))
        answered = {item.call_id for item in turn}
        return any(item.call and item.call.call_id not in answered for item in turn)

    async def _output(self, asked: FunctionCall, call: ToolCall) -> str:
        if (tool := self._tools.get(asked.name)) is None:
            return _error("That tool is no longer available")
        try:
            async with asyncio.timeout(self._timeout):
                return await tool.run(asked.arguments, call)
        except StaylineError as error:
            return _error(error.message)
        except BaseException as error:
            if (task := asyncio.current_task()) is None or task.cancelling():
                raise
            # The model may repeat what it is told to the caller, so only the log has the details.
            _log.exception("tool failed", session=self._session.id, tool=asked.name)
            is_timeout = isinstance(error, TimeoutError)
            return _error(
                "The tool timed out. It may have taken effect" if is_timeout else "The tool failed"
            )

    def _add_output(self, call: ToolCall, text: str) -> None:
        id = f"item_{call.id}_output"
        self._session.add_item(
            Item(id=id, role="tool", modality="text", text=text, call_id=call.id)
        )


def _error(message: str) -> str:
    return msgspec.json.encode({"error": message}).decode()
