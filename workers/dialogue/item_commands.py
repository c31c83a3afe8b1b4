"""The commands that create, retrieve, delete and truncate items, and acknowledge playback."""

from collections import deque

import msgspec
from msgspec.structs import replace

from stayline import Audio, FunctionCall, Item, StaylineError, events
from workers.dialects.dialect import Dialect
from workers.dialects.responses import item_info
from workers.dialogue import settings
from workers.dialogue.conversation import Conversation
from workers.dialogue.input_buffer import BUFFER_SECONDS, InputBuffer
from workers.dialogue.playback_clock import set_unplayed
from workers.dialogue.restrictions import forbidden
from workers.state.input_history import Span
from workers.state.session_state import Entry, State, new_id

_TEXT_PARTS = ("input_text", "output_text", "text")
_SPOKEN_PARTS = ("input_audio", "output_audio", "audio")
# An item's events must stay under the 1 MiB that common WebSocket clients accept.
_MAX_ITEM_BYTES = 2**18


class ItemCommands:
    def __init__(
        self, state: State, conversation: Conversation, input_buffer: InputBuffer, dialect: Dialect
    ) -> None:
        self.pending_playback: deque[Item] = deque()
        self._state = state
        self._conversation = conversation
        self._input_buffer = input_buffer
        self._dialect = dialect
        self._is_private = conversation.is_private

    def create(
        self, event: events.ItemCreate, backend: str | None, pieces: tuple[Span, int] | None = None
    ) -> None:
        """Add an item. `pieces` is the span and size of audio that arrived before the event."""
        item, after = self._read(event.item), event.previous_item_id
        speech, size = pieces or (None, len(item.audio.data) if item.audio else 0)
        format = self._state.settings.input_format
        settings.check_samples(size, format)
        if format.seconds(size) > BUFFER_SECONDS:
            raise StaylineError("item_too_large", f"An item's audio is at most {BUFFER_SECONDS} s")
        item = replace(item, modality="audio") if size else item
        characters = self._check(item, backend)
        if backend and item.role == "tool":
            self._check_is_open(item.call_id)
        if self._conversation.entry(item.id) is not None:
            raise StaylineError("item_exists", f"There is already an item {item.id!r}")
        if after not in (None, "root"):
            self._find(after, backend)
        self._conversation.check_room(characters)
        if after is not None:
            self._conversation.keep_history()
        entry = Entry(item, speech, in_pieces=speech is not None)
        self.announce(item, self._input_buffer.add_item(entry, after))
        self._state.turn.item_seconds += format.seconds(size)

    def _check(self, item: Item, backend: str | None) -> int:
        """Raise if the client may not add this item. Returns the length of its text."""
        turn = self._state.turn
        if not backend and turn.restricted and item.role != "user":
            raise forbidden("add only user messages")
        if not backend and item.role == "system" and "instructions" in turn.locked:
            raise settings.lock_error(["instructions"])
        if item.role != "tool":
            self._input_buffer.require(item.modality)
        return checked_length(item)

    def _check_is_open(self, call_id: str | None) -> None:
        """Refuse a second output, because several backends may answer the same call."""
        calls = (item for item in self._conversation.open_calls() if not item.from_adapter)
        if not any(item.call and item.call.call_id == call_id for item in calls):
            message = f"No function call with the id {call_id!r} is waiting for an output"
            raise StaylineError("invalid_tool_call_id", message)

    def read_input(self, new: events.InputItem, backend: str | None) -> str | Item:
        """Return an item of a response's own input, or its id if it is in the conversation."""
        if new.type == "item_reference":
            return self._find(_required_field(new, "id"), backend).id
        if (item := self._read(new)).audio is not None:
            message = "A response's input cannot hold audio: add the item, and refer to its id"
            raise StaylineError("invalid_input_modality", message)
        self._check(item, backend)
        return replace(item, id=new_id("item"))

    def announce(self, item: Item, evicted: list[str]) -> None:
        info, previous = item_info(item), self._conversation.id_before(item.id)
        self._dialect.emit(*(events.ItemDeleted(item_id=item_id) for item_id in evicted))
        self._dialect.emit(
            events.ItemAdded(item=info, previous_item_id=previous),
            events.ItemDone(item=info),
            private=self._is_private(item),
        )

    def _read(self, new: events.NewItem) -> Item:
        id = new.id or new_id("item")
        if new.type == "function_call":
            name, arguments = _required_field(new, "name"), _required_field(new, "arguments")
            call = FunctionCall(name, arguments, new.call_id or new_id("call"))
            return Item(id=id, role="assistant", modality="text", call=call)
        if new.type == "function_call_output":
            call_id, output = _required_field(new, "call_id"), _required_field(new, "output")
            return Item(id=id, role="tool", modality="text", text=output, call_id=call_id)
        if new.role is None or new.content is None:
            raise StaylineError("bad_event", "A message needs `role` and `content`")
        text = "\n".join(filter(None, map(_text_of, new.content)))
        sound = b"".join(part.audio or b"" for part in new.content if part.type == "input_audio")
        is_speech = sound and new.role == "user"
        audio = Audio(sound, self._state.settings.input_format) if is_speech else None
        return Item(id=id, role=new.role, modality="text", text=text, audio=audio)

    def retrieve(self, event: events.ItemRetrieve, backend: str | None) -> None:
        item = self._find(event.item_id, backend)
        self._dialect.reply(backend, events.ItemRetrieved(item=item_info(item)))

    def delete(self, event: events.ItemDelete, backend: str | None) -> None:
        if (item := self._find(event.item_id, backend)).status == "in_progress":
            # The running response still needs its entry, so only hide the entry.
            self._conversation.update(event.item_id, hidden=True)
        else:
            self._conversation.keep_history(event.item_id)
            self._conversation.delete(event.item_id)
        self._dialect.emit(events.ItemDeleted(item_id=item.id), private=self._is_private(item))
        if item.from_adapter and item.role == "tool":
            # A call without its output would be run again after a takeover.
            for call in self._conversation.open_calls():
                if call.from_adapter and call.call and call.call.call_id == item.call_id:
                    self.delete(events.ItemDelete(item_id=call.id), backend)

    def truncate(self, event: events.ItemTruncate) -> None:
        """Set an answer's final playback position, clamped to its audio. It may move backwards."""
        self._find(event.item_id, None)
        entry = self._conversation.entry(event.item_id)
        if entry is None or not entry.is_answer:
            raise StaylineError("item_not_truncatable", "Only a model's answer can be truncated")
        limits = [round(event.audio_end_ms), *(mark.ms for mark in entry.marks[-1:])]
        if entry.truncated:
            limits.append(entry.item.played_ms or 0)
        self._conversation.keep_history(event.item_id)
        item = self._conversation.update(event.item_id, played_ms=min(limits), truncated=True)
        self.pending_playback.append(item)
        self._note_playback(item, stopped=True)
        self._dialect.emit(
            events.ItemTruncated(
                item_id=item.id, content_index=event.content_index, audio_end_ms=min(limits)
            )
        )

    def played(self, event: events.PlaybackAck) -> None:
        last = self._conversation.last_answer()
        named = event.item_id or (event.response_id and f"item_{event.response_id}")
        entry = self._conversation.entry(named or (last.id if last else ""))
        if entry is None or not entry.is_answer:
            raise StaylineError("playback_item_not_found", "There is no such answer")
        played_ms = max(0 if entry.truncated else round(event.played_ms), entry.item.played_ms or 0)
        committed_ms = played_ms if event.committed_ms is None else round(event.committed_ms)
        kept_ms = played_ms
        if event.truncate:
            end_ms = event.played_ms if event.committed_ms is None else event.committed_ms
            kept_ms = committed_ms = min(round(end_ms), played_ms)
        self._conversation.keep_history(entry.item.id)
        truncated = entry.truncated or event.truncate
        item = self._conversation.update(entry.item.id, played_ms=kept_ms, truncated=truncated)
        self.pending_playback.append(item)
        self._note_playback(item, stopped=truncated)
        playback = events.Playback(
            session_id=self._dialect.session_id,
            epoch=self._state.turn.epoch,
            item_id=entry.item.id,
            played_ms=played_ms,
            committed_ms=committed_ms,
            truncate=event.truncate,
        )
        self._dialect.emit(events.PlaybackAcknowledged(event=playback))

    def _note_playback(self, item: Item, *, stopped: bool) -> None:
        entry, last = self._conversation.entry(item.id), self._conversation.last_answer()
        if entry and last and last.id == item.id:
            total = entry.marks[-1].ms / 1000 if entry.marks else self._state.position.audio_seconds
            set_unplayed(
                self._state, 0 if stopped else max(total - (item.played_ms or 0) / 1000, 0)
            )

    def _find(self, item_id: str, backend: str | None) -> Item:
        entry, item = self._conversation.entry(item_id), self._conversation.get(item_id)
        if entry and item and not entry.hidden and (backend or not self._is_private(item)):
            return item
        raise StaylineError("item_not_found", f"There is no item {item_id!r}")


def checked_length(item: Item) -> int:
    words = item.call.arguments if item.call else item.text
    if len(msgspec.json.encode(words)) > _MAX_ITEM_BYTES:
        raise StaylineError("item_too_large", "An item's text is at most 256 KiB of JSON")
    return len(words)


def _required_field(item: events.NewItem, field: str) -> str:
    if not isinstance(value := getattr(item, field), str):
        raise StaylineError("bad_event", f"An item of type {item.type} needs `{field}`")
    return value


def _text_of(part: events.ContentPart) -> str | None:
    if part.type in _SPOKEN_PARTS:
        return part.transcript
    if part.type not in _TEXT_PARTS:
        raise StaylineError(
            "invalid_input_modality", f"An item's content must be text or audio, not {part.type!r}"
        )
    if part.text is None:
        raise StaylineError("bad_event", f"A part of type {part.type} needs a `text` field")
    return part.text
