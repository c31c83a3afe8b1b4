"""Saves an `AgentSession`'s history and its current agent, and puts them back."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

from livekit.agents import Agent, AgentSession, AgentTask, llm

from stayline import Item
from workers.adapters.frameworks.call import Call


def save(session: AgentSession) -> dict[str, Any]:
    agent = session.current_agent
    return {
        "agent": type(agent).__qualname__,
        "chat_ctx": agent.chat_ctx.to_dict(exclude_timestamp=False, exclude_metrics=True),
        "history": session.history.to_dict(exclude_timestamp=False, exclude_metrics=True),
    }


async def restore(call: Call, session: AgentSession, first_agent: Agent) -> Agent:
    """Return the agent that continues the call."""
    agent, context = first_agent, first_agent.chat_ctx.copy()
    if (saved := call.saved_context()) is not None:
        agent = _agent_named(saved["agent"], first_agent, call)
        context = llm.ChatContext.from_dict(saved["chat_ctx"])
        session.history.items[:] = llm.ChatContext.from_dict(saved["history"]).items
    await append(session, agent, context, await call.missed_items())
    return agent


async def append(
    session: AgentSession, agent: Agent, context: llm.ChatContext, items: Sequence[Item]
) -> list[Any]:
    """Give the agent this context, followed by the items. Returns the items in LiveKit's form."""
    added = list(_chat_items(items))
    context.items.extend(added)
    session.history.items.extend(added)
    await agent.update_chat_ctx(context, exclude_invalid_function_calls=False)
    return added


def _chat_items(items: Sequence[Item]) -> Iterator[Any]:
    name = ""
    for item in items:
        if (call := item.call) is not None:
            name = call.name
            yield llm.FunctionCall(call_id=call.call_id, name=name, arguments=call.arguments)
        elif item.role == "tool":
            yield llm.FunctionCallOutput(
                call_id=item.call_id, name=name, output=item.text, is_error=False
            )
        else:
            yield llm.ChatMessage(id=item.id, role=item.role, content=[item.text])


def _agent_named(name: str, first_agent: Agent, call: Call) -> Agent:
    """Build the agent that the call was handed off to, if its constructor needs no arguments."""
    if type(first_agent).__qualname__ == name:
        return first_agent
    found = {cls for cls in _subclasses(Agent) if cls.__qualname__ == name}
    if len(found) == 1 and not issubclass(cls := found.pop(), AgentTask):
        try:
            inspect.signature(cls).bind()
        except TypeError:
            pass
        else:
            return cls()
    call.warn_once("agent cannot be rebuilt, so the first agent continues the call", agent=name)
    return first_agent


def _subclasses(cls: type[Any]) -> Iterator[type[Any]]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
