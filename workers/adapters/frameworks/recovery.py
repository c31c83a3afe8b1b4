"""What a bot's snapshot holds, and what the next worker derives from it.

The snapshot has the framework's context from a moment at which it matched the conversation. The
next worker adds the conversation's later items. So the context may be old, or even missing.
"""

import zlib
from collections.abc import Sequence

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from stayline import Item, Progress
from workers.adapters.frameworks.words import rest_after

LOST_TOOL_OUTPUT = (
    '{"error": "The tool was cut off by a restart. It may or may not have taken effect."}'
)


class Saved(Struct, frozen=True, kw_only=True):
    state: str = "{}"
    """The bot's own state, as JSON."""
    context: bytes | None = None
    """The framework's context, as MessagePack."""
    known: tuple[str, ...] = ()
    """The ids of the conversation's items that `context` accounts for."""
    text: str = ""
    """All known text of the answer that the bot is giving, from that answer's start."""
    has_response: bool = False
    """Whether that answer's response had started."""
    is_thinking: bool = False
    is_ending: bool = False

    def encode(self) -> bytes:
        return zlib.compress(msgspec.msgpack.encode(self), level=1)

    @staticmethod
    def decode(data: bytes, progress: Progress | None) -> "Saved":
        """Read a snapshot, and keep only the text that the caller has not been sent."""
        saved = msgspec.msgpack.decode(zlib.decompress(data), type=Saved)
        if progress is None:
            return replace(saved, text="" if saved.has_response else saved.text, has_response=False)
        sent = progress.transcript or progress.text
        return replace(saved, text=rest_after(saved.text, sent).strip(), has_response=False)


def open_calls(conversation: Sequence[Item]) -> list[str]:
    """Return the ids of the bot's tool calls that have no output."""
    return [call.call.call_id for call, output in _calls(conversation) if call.call and not output]


def missed_items(conversation: Sequence[Item], known: Sequence[str]) -> list[Item]:
    """Return the items that a context lacks. Models need each call right before its output."""
    outputs = {call.id: output for call, output in _calls(conversation) if output}
    known_ids, missed = set(known), []
    for item in conversation:
        if item.id in known_ids:
            continue
        if item.id in outputs:
            missed += [item, outputs[item.id]]
        elif is_message(item):
            missed.append(item)
    return missed


def is_message(item: Item) -> bool:
    return bool(item.text) and item.role != "tool" and item.call is None


def _calls(conversation: Sequence[Item]) -> list[tuple[Item, Item | None]]:
    # Some servers use a call id again, so a call's output is the next one with its id.
    calls: list[tuple[Item, Item | None]] = []
    outputs: dict[str | None, Item] = {}
    for item in reversed(conversation):
        if item.from_adapter and item.call is not None:
            calls.append((item, outputs.pop(item.call.call_id, None)))
        elif item.from_adapter and item.role == "tool":
            outputs[item.call_id] = item
    return calls[::-1]
