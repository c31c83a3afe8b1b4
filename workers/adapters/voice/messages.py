"""Converts a conversation to chat messages that strict chat templates accept too.

The messages start and end with the caller's side, and no two in a row have the same role, except
for tool results. So a model is never asked to answer its own message.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from msgspec.structs import asdict

from stayline import FunctionCall, Item, Tool
from workers.adapters.voice.history import pair_calls

Message = dict[str, Any]

_CALL_BEGAN = "(The call has begun. Speak first, as your instructions say.)"
_NO_INPUT = "(There is no new message. Do what your instructions say.)"
_IDLE = "(The caller has been silent for a while. Check briefly whether they are still there.)"
_NO_WORDS = "(The caller said nothing that could be understood. Ask them to say it again.)"
_PENDING = "(This tool is still running. Its result will follow. Do not call it again for this.)"
_AFTER_RESULT = "One moment."


class Form(NamedTuple):
    """The kinds of message that a chat template accepts."""

    is_strict: bool = False
    """Only the first message is a system message, an assistant message follows each tool result,
    and a call's id has nine letters or digits. Mistral's templates have all these rules."""
    has_tool_roles: bool = True
    has_system_role: bool = True


# From the most exact form to the form that the most templates accept.
FORMS: tuple[Form, ...] = (Form(), Form(True), Form(True, False), Form(True, False, False))


def to_messages(
    instructions: str, history: Sequence[Item], form: Form, *, out_of_band: bool = False
) -> list[Message]:
    messages = [_message("system", instructions)]
    for message in _in_order(_with_notes(history), form):
        previous, role = messages[-1], message["role"]
        if role == "system" and len(messages) > 1 and form.is_strict:
            message = _message(role := "user", f"(System message: {message['content']})")
        if role == previous["role"] != "tool":
            separator = " " if role == "assistant" else "\n"
            parts = filter(None, (previous["content"].rstrip(), message["content"].lstrip()))
            messages[-1] = message | {"content": separator.join(parts)}
            continue
        if role == "assistant" and len(messages) == 1:
            messages.append(_message("user", _CALL_BEGAN))
        elif role == "user" and previous["role"] == "tool" and form.is_strict:
            messages.append(_message("assistant", _AFTER_RESULT))
        messages.append(message)
    said = [message["role"] for message in messages if message["role"] != "system"]
    if said[-1:] not in (["user"], ["tool"]):
        messages.append(_message("user", _NO_INPUT if said or out_of_band else _CALL_BEGAN))
    if not form.has_system_role:
        messages[:2] = [_message("user", f"{messages[0]['content']}\n\n{messages[1]['content']}")]
    return messages


def tool_definitions(tools: Sequence[Tool]) -> list[dict[str, Any]]:
    return [{"type": "function", "function": asdict(tool)} for tool in tools]


def _message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _with_notes(history: Sequence[Item]) -> list[Item]:
    """Drop empty items. If a turn has no words at all, a note tells the model what happened."""
    items: list[Item] = []
    wordless: Item | None = None
    for item in (*history, None):
        if item is not None and not (item.text.strip() or item.call or item.role == "tool"):
            wordless = item if item.role == "user" and item.modality == "audio" else wordless
            continue
        is_alone = not items or items[-1].role in ("assistant", "system")
        # Speech whose transcription failed had words, so the model must know that it lacks them.
        if (
            wordless
            and (is_alone or wordless.status == "incomplete")
            and (item is None or item.role == "assistant")
        ):
            text = _IDLE if wordless.is_idle else _NO_WORDS
            items.append(Item(id=wordless.id, role="user", modality="text", text=text))
        wordless = None
        items += [item] if item else []
    return items


def _in_order(history: Sequence[Item], form: Form) -> Iterator[Message]:
    """Yield a message for each item, with each tool result directly after its call.

    If the model has spoken while a tool ran, the call moves forward to its result. The model then
    sees one call, and answers the result. Otherwise the result moves back to its call.
    """
    pairs, ids = pair_calls(history), set[str]()
    calls_at: dict[int, list[tuple[FunctionCall, str]]] = {}
    position = -1
    for index, item in enumerate(history):
        if item.call is None:
            continue
        if index == 0 or history[index - 1].call is None:
            position = index
        output = pairs.get(index)
        between = history[index : output or index]
        first_other = next((n for n, other in enumerate(between) if not other.call), len(between))
        is_late = any(other.role == "assistant" for other in between[first_other:])
        result = _PENDING if output is None else history[output].text
        calls_at.setdefault(output if output and is_late else position, []).append(
            (item.call, result)
        )
    outputs = set(pairs.values())
    for index, item in enumerate(history):
        if index in calls_at:
            yield from _call_messages(calls_at[index], form, ids)
        elif item.role == "tool" and index not in outputs:
            yield _message("user", f"(A tool returned: {item.text})")
        elif item.role != "tool" and item.call is None:
            yield _message(item.role, item.text)


def _call_messages(
    calls: Sequence[tuple[FunctionCall, str]], form: Form, used_ids: set[str]
) -> Iterator[Message]:
    if not form.has_tool_roles:
        for call, result in calls:
            yield _message("user", f"(You called {call.name} with {call.arguments}: {result})")
        return
    requests, results = [], []
    for call, result in calls:
        id = call.call_id
        if form.is_strict or id in used_ids or not 0 < len(id) <= 40:
            id = hashlib.sha256(f"{len(used_ids)}/{id}".encode()).hexdigest()[:9]
        used_ids.add(id)
        function = {"name": call.name, "arguments": _as_json_object(call.arguments)}
        requests.append({"id": id, "type": "function", "function": function})
        results.append(_message("tool", result) | {"tool_call_id": id})
    yield _message("assistant", "") | {"tool_calls": requests}
    yield from results


def _as_json_object(arguments: str) -> str:
    """Servers parse the arguments for the template, and refuse the request if they are invalid."""
    try:
        if isinstance(json.loads(arguments), dict):
            return arguments
    except (ValueError, RecursionError):
        pass
    return json.dumps({"invalid_arguments": arguments})
