"""Keeps a resumed agent from greeting the caller again."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Any

from livekit.agents import Agent, AgentSession, AgentTask

from workers.adapters.frameworks.call import Call


def drop_greeting(
    call: Call, session: AgentSession, agent: Agent, entry_task: asyncio.Task[Any]
) -> None:
    """Drop the speech that the entry point and `on_enter` ask for, until the caller's next turn."""
    greeters: set[object] = {entry_task}
    on_enter, say = agent.on_enter, session.say

    async def on_enter_as_greeter() -> None:
        agent.on_enter = on_enter
        greeters.add(asyncio.current_task())
        await on_enter()

    def unless_greeting(speak: Callable[..., Any]) -> Callable[..., Any]:
        def speak_or_drop(*arguments: Any, **options: Any) -> Any:
            if asyncio.current_task() not in greeters:
                return speak(*arguments, **options)
            # The agent may await the result, so it gets a real speech that is already over.
            return say("", audio=_no_audio(), add_to_chat_ctx=False).interrupt(force=True)

        return speak_or_drop

    def on_item(event: Any) -> None:
        if event.item.type == "message" and event.item.role == "user":
            greeters.clear()
        elif greeters and isinstance(session.current_agent, AgentTask):
            call.warn_once("a resumed agent starts an AgentTask again: check `is_resumed` first")

    agent.on_enter = on_enter_as_greeter
    session.say = unless_greeting(say)
    session.generate_reply = unless_greeting(session.generate_reply)
    session.on("conversation_item_added", on_item)


async def _no_audio() -> AsyncIterator[Any]:
    return
    yield
