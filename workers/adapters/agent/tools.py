"""Describes an agent's tools to the model, and calls them with the model's arguments."""

import asyncio
import contextvars
import inspect
import typing
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import msgspec

from stayline import Agent, StaylineError, Tool, ToolCall

# Slow tools must not fill the event loop's own pool, which every call's audio needs.
_THREADS = ThreadPoolExecutor(max_workers=256, thread_name_prefix="tool")


class AgentTool:
    def __init__(self, name: str, method: Callable[..., Any]) -> None:
        self._method = method
        self._call_parameters: list[str] = []
        try:
            self._arguments = msgspec.defstruct(name, self._fields(), kw_only=True)
            schema = msgspec.json.schema(self._arguments)
        except (TypeError, NameError) as error:
            raise StaylineError("invalid_adapter", f"Cannot use the tool {name}: {error}") from None
        others = schema["$defs"]
        parameters = others.pop(name) | ({"$defs": others} if others else {})
        parameters.pop("title", None)
        description = inspect.getdoc(method) or ""
        self.description = Tool(name=name, description=description, parameters=parameters)

    def _fields(self) -> list[Any]:
        hints, fields = typing.get_type_hints(self._method, include_extras=True), list[Any]()
        for name, parameter in inspect.signature(self._method).parameters.items():
            is_named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            if name not in hints or not is_named:
                raise TypeError(f"its parameter {name} must be a named parameter with a type")
            if hints[name] is ToolCall:
                self._call_parameters.append(name)
            elif parameter.default is parameter.empty:
                fields.append((name, hints[name]))
            else:
                fields.append((name, hints[name], parameter.default))
        return fields

    async def run(self, arguments: str, call: ToolCall) -> str:
        """Return the output for the model. Raises `StaylineError` if the arguments do not fit."""
        try:
            parsed = msgspec.json.decode(arguments or "{}", type=self._arguments, strict=False)
        except msgspec.DecodeError as error:
            raise StaylineError("invalid_arguments", f"Invalid arguments: {error}") from None
        values = msgspec.structs.asdict(parsed) | dict.fromkeys(self._call_parameters, call)
        if inspect.iscoroutinefunction(self._method):
            result = await self._method(**values)
        else:
            job = partial(contextvars.copy_context().run, self._method, **values)
            result = await asyncio.get_running_loop().run_in_executor(_THREADS, job)
        if result is None or isinstance(result, str):
            return "Done" if result is None else result
        return msgspec.json.encode(result).decode()


def tools_of(agent: Agent) -> dict[str, AgentTool]:
    members = inspect.getmembers(type(agent), lambda member: hasattr(member, "__stayline_tool__"))
    return {name: AgentTool(name, getattr(agent, name)) for name, _ in members}
