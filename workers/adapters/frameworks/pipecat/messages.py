"""Converts the messages of a Pipecat context to and from what Stayline stores."""

from typing import Any

from pipecat.processors.aggregators.llm_context import LLMSpecificMessage

from stayline import Item


def from_item(item: Item) -> dict[str, Any]:
    if item.call is not None:
        function = {"name": item.call.name, "arguments": item.call.arguments}
        call = {"id": item.call.call_id, "type": "function", "function": function}
        return {"role": "assistant", "tool_calls": [call]}
    if item.role == "tool":
        return {"role": "tool", "content": item.text, "tool_call_id": item.call_id}
    # Pipecat turns a developer's message into whatever role each model takes in mid-conversation.
    return {"role": "developer" if item.role == "system" else item.role, "content": item.text}


def to_saved(message: Any) -> Any:
    return [message.llm, message.message] if isinstance(message, LLMSpecificMessage) else message


def from_saved(saved: Any) -> Any:
    return LLMSpecificMessage(*saved) if isinstance(saved, list) else saved
