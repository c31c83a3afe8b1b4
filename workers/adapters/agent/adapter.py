"""The `voice` adapter with an agent's instructions, greeting and tools."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from itertools import takewhile
from typing import Any

from msgspec.structs import replace

from stayline import (
    Agent,
    Chunk,
    CloseContext,
    FunctionCall,
    ResponseContext,
    Session,
    SessionContext,
    StaylineError,
    Text,
)
from workers.adapters.agent.tool_runner import ToolRunner
from workers.adapters.agent.tools import tools_of
from workers.adapters.voice import Voice

# After this many calls since the caller last spoke, the model must answer without these tools.
_MAX_CALLS_PER_TURN = 16


class AgentVoice(Voice):
    def __init__(self, agent: Agent, **options: Any) -> None:
        super().__init__(**options)
        if not (isinstance(agent.instructions, str) and isinstance(agent.greeting, str | None)):
            raise StaylineError("invalid_adapter", "An agent's instructions and greeting are text")
        self.version = agent.version
        self._agent = agent
        self._tools = tools_of(agent)
        self._runners: dict[Session, ToolRunner] = {}
        self._finishing: set[asyncio.Task[None]] = set()

    async def on_open(self, context: SessionContext) -> None:
        await super().on_open(context)
        session = context.session
        self._runners[session] = ToolRunner(session, self._tools, self._agent.tool_timeout)
        self._runners[session].resume()
        if self._agent.greeting and not session.conversation:
            session.create_response(text=self._agent.greeting, once="greeting")

    async def respond(self, context: ResponseContext) -> AsyncGenerator[Chunk]:
        context, own = self._with_agent(context)
        held: list[Chunk] = []
        async with aclosing(super().respond(context)) as chunks:
            async for chunk in chunks:
                is_own = isinstance(chunk, FunctionCall) and chunk.name in own
                if is_own or (held and chunk != Text("")):
                    held.append(chunk)
                else:
                    yield chunk
        calls = [chunk for chunk in held if isinstance(chunk, FunctionCall) and chunk.name in own]
        for chunk in held:
            if isinstance(chunk, FunctionCall) and chunk not in calls:
                yield chunk
        # The calls are stored with the response's end, so the next worker cannot add them again.
        for call in calls:
            self._runners[context.session].add(call)
        for chunk in held:
            if not isinstance(chunk, FunctionCall):
                yield chunk

    def _with_agent(self, context: ResponseContext) -> tuple[ResponseContext, set[str]]:
        """Return the context with the agent's instructions and tools, and those tools' names."""
        if context.out_of_band:
            return context, set()
        instructions = "\n\n".join(filter(None, (self._agent.instructions, context.instructions)))
        turn = takewhile(lambda item: item.role != "user", reversed(context.history))
        is_looping = sum(bool(item.call) for item in turn) >= _MAX_CALLS_PER_TURN
        own = {} if is_looping or context.settings.required_tool else self._tools
        tools = (
            *(tool.description for tool in own.values()),
            *(tool for tool in context.tools if tool.name not in own),
        )
        return replace(context, instructions=instructions, tools=tools), set(own)

    async def on_close(self, context: CloseContext) -> None:
        runner = self._runners.pop(context.session, None)
        for task in runner.running.values() if runner else ():
            if context.reason == "moved":
                task.cancel()
            # If the call has ended, a tool still finishes what the caller asked for.
            self._finishing.add(task)
            task.add_done_callback(self._finishing.discard)
        await super().on_close(context)
