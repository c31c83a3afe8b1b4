"""Finds the lines of a session's transcript that have changed since the last checkpoint.

The transcript keeps an item even after it has left the conversation.
"""

from broker.schema.record import Line
from workers.dialogue.dialogue import Dialogue
from workers.state.checkpoint import encode
from workers.state.playback import heard
from workers.state.session_state import Entry

_MAX_BYTES = 4 * 2**20
# What Redis needs for a field, besides its value. It limits a transcript to about 16,000 lines.
_OVERHEAD = 224
_LAST_LINE = encode(Line(role="system", text="The transcript reached its limit of 4 MiB"))
_NO_MORE_OF_CALLER = encode(Line(role="system", text="The caller's lines after 2 MiB are left out"))


class TranscriptWriter:
    def __init__(self, dialogue: Dialogue) -> None:
        self._state = dialogue.state
        self._conversation = dialogue.conversation
        self._metadata: dict[str, str] | None = None
        self._sizes: dict[str, int] = {}

    def changes(self) -> dict[str, str]:
        """Return the fields to set. Call this before the checkpoint clears the changed keys."""
        state, turn, fields = self._state, self._state.turn, {}
        if state.settings.metadata != self._metadata:
            self._metadata = state.settings.metadata
            fields["metadata"] = encode(self._metadata)
        for key in sorted(state.changed_keys):
            entry = state.entries.get(key) or self._conversation.deleted_unsaved.get(key)
            if turn.transcript_bytes > _MAX_BYTES or entry is None or not (line := _line(entry)):
                continue
            name, value = f"{key}:{entry.item.id}", encode(line)
            # An untrusted caller's own lines must leave room for the answers and the tool calls.
            if turn.restricted and line.role == "user" and turn.transcript_bytes > _MAX_BYTES / 2:
                fields["caller"] = _NO_MORE_OF_CALLER
                continue
            size = len(value.encode()) + _OVERHEAD
            turn.transcript_bytes += size - self._sizes.get(name, 0)
            self._sizes[name] = size
            if turn.transcript_bytes > _MAX_BYTES:
                name, value = "last", _LAST_LINE
            fields[name] = value
        return fields


def _line(entry: Entry) -> Line | None:
    item, call = entry.item, entry.item.call
    if entry.hidden or item.is_idle or item.status == "in_progress":
        return None
    if call is not None:
        name, arguments = call.name, call.arguments
        return Line(role=item.role, text="", call_id=call.call_id, name=name, arguments=arguments)
    text = item.text
    if entry.marks and item.played_ms is not None:
        text = heard(text, entry.marks, item.played_ms)
    return Line(
        role=item.role,
        text=text,
        generated=None if text == item.text else item.text,
        incomplete=item.status == "incomplete",
        call_id=item.call_id,
    )
