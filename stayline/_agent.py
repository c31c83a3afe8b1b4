"""A voice agent as a short class: instructions, a greeting, and tools that run in the worker."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Agent:
    """The base class of an agent that runs on the `voice` adapter.

    A worker creates one instance for all its calls. Each `-o key=value` option that the constructor
    names is passed to it, and the other options go to the `voice` adapter.
    """

    instructions: str = ""
    """The model's instructions. A session's own instructions are added after them."""
    greeting: str | None = None
    """What the agent says when a call starts."""
    version: str = ""
    """The agent's own version, which `stayline workers list` shows."""
    tool_timeout: float = 30
    """After this many seconds, the model is told that a tool has failed."""


def tool(method: _Function) -> _Function:
    """Offer a method of an `Agent` to the model.

    The model sees the method's name, its docstring and its annotated parameters. A parameter of the
    type `ToolCall` is filled in by the worker. A method that is not `async` runs in a thread. The
    result goes to the model as text or JSON, and so does the message of a `StaylineError`.
    """
    method.__stayline_tool__ = True  # type: ignore[attr-defined]
    return method


@dataclass(kw_only=True)
class ToolCall:
    """One call of a tool."""

    id: str
    """An idempotency key: it is unique, and the same if the tool runs again on another worker."""
    session_id: str
    metadata: dict[str, str]
    """The session's metadata."""
    is_retry: bool = False
    """Whether a worker was lost after this call was recorded, so that the tool may have run."""
    hang_up_reason: str | None = None
    goodbye: str | None = None

    def hang_up(self, goodbye: str | None = None, *, reason: str = "agent_hangup") -> None:
        """End the call once the tool has returned, and the caller has heard `goodbye`."""
        self.hang_up_reason, self.goodbye = reason, goodbye
