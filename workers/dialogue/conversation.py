"""A session's items, and the limits on how much text and speech they keep.

Sizes are kept as running totals, so that a late turn costs no more than an early one.
"""

from collections.abc import Iterator
from itertools import dropwhile, islice, takewhile
from typing import NamedTuple

from msgspec.structs import replace

from stayline import Audio, Item, StaylineError
from workers.state.playback import heard
from workers.state.session_state import Entry, State

_MAX_ITEMS = 512
_MAX_CHARACTERS = 2**22
_MAX_SPEECH_BYTES = 32 * 2**20
_MAX_SPEECH_SECONDS = 600


class _Size(NamedTuple):
    bytes: int
    seconds: float


class Conversation:
    """Holds the entries in conversation order. An entry's key names its field in a checkpoint."""

    def __init__(self, state: State) -> None:
        self.unjoined: dict[int, list[Audio]] = {}
        """Speech that is still in separate frames. Joining can be slow, so a thread does it."""
        self.deleted_unsaved: dict[int, Entry] = {}
        """Entries that were changed and then deleted since the last checkpoint."""
        self.dropped_unused: list[str] = []
        """The ids of items that lost their speech before it was transcribed or answered."""
        self._state = state
        self._entries = state.entries
        self._changed = state.changed_keys
        self._inputs = state.inputs
        self._keys = {entry.item.id: key for key, entry in self._entries.items()}
        self._last_key = max(self._entries, default=0)
        self._characters = sum(map(_characters, self._entries.values()))
        self._speech: dict[int, _Size] = {}
        self._speech_bytes, self._speech_seconds = 0, 0.0
        self._used_speech: set[int] = set()
        """The keys of entries whose speech has been answered or transcribed."""
        self._joined: dict[int, Audio] = {}
        self._finished: tuple[Item, ...] | None = None
        for key in sorted(self._entries):
            self._load_speech(key)

    @property
    def finished(self) -> tuple[Item, ...]:
        """Every item except that of the running response."""
        if self._finished is None:
            items = map(self._item_at, self._visible_keys())
            self._finished = tuple(item for item in items if item.status != "in_progress")
        return self._finished

    def entry(self, item_id: str) -> Entry | None:
        key = self._keys.get(item_id)
        return None if key is None else self._entries[key]

    def get(self, item_id: str) -> Item | None:
        key = self._keys.get(item_id)
        return None if key is None else self._item_at(key)

    def before(self, item_id: str) -> tuple[Item, ...]:
        return tuple(map(self._item_at, self._visible_keys(before=item_id)))

    def history_of(self, answer_id: str) -> tuple[Item, ...]:
        """Return the conversation as it was when the running response started."""
        state = self._state
        # A worker of release 0.1.0 may have left the ids of an earlier response.
        if state.history_ids is None or state.history_ids[-1] != answer_id:
            state.history_ids, state.history_items = None, {}
            return self.before(answer_id)
        items = (state.history_items.get(id) or self.get(id) for id in state.history_ids[:-1])
        return tuple(filter(None, items))

    def keep_history(self, edited_id: str | None = None) -> None:
        """Call this before an edit, so that a moved response still gets its original history."""
        state, response = self._state, self._state.turn.response
        if response is None or edited_id == response.item_id:
            return
        if state.history_ids is None:
            keys = self._visible_keys(before=response.item_id)
            state.history_ids = (*(self._entries[key].item.id for key in keys), response.item_id)
        if edited_id in state.history_ids and (item := self.get(edited_id)):
            state.history_items.setdefault(edited_id, replace(item, audio=None))

    def id_before(self, item_id: str) -> str | None:
        earlier = dropwhile(lambda e: e.item.id != item_id, reversed(self._entries.values()))
        return next(
            (e.item.id for e in earlier if self._is_shown(e) and e.item.id != item_id), None
        )

    def is_private(self, item: Item) -> bool:
        """Return whether the caller is never told of the item."""
        is_internal = item.call is not None or item.role in ("tool", "system")
        return is_internal and (item.from_adapter or self._state.turn.restricted)

    def _is_shown(self, entry: Entry) -> bool:
        return not (entry.hidden or self.is_private(entry.item))

    def open_calls(self) -> list[Item]:
        """Return the function calls that have no output yet."""
        calls: dict[tuple[str | None, bool], Item] = {}
        for item in self.finished:
            if item.call is not None:
                calls[item.call.call_id, item.from_adapter] = item
            elif item.role == "tool":
                calls.pop((item.call_id, item.from_adapter), None)
        return list(calls.values())

    def last_answer(self) -> Item | None:
        entries = reversed(self._entries.values())
        return next((entry.item for entry in entries if entry.is_answer), None)

    def untranscribed(self, before: str | None = None) -> list[str]:
        """Return the ids of the speech that has no transcript and no answer yet, oldest first."""
        end = self._last_key + 1 if before is None else self._keys[before]
        keys = (key for key in self._speech if key < end and key not in self._used_speech)
        return [self._entries[key].item.id for key in keys]

    def overlaps(self) -> list[Entry]:
        """Return the hidden speech that may yet turn out to be an interruption."""
        return [self._entries[key] for key in self._speech if self._entries[key].overlap]

    def check_room(self, characters: int = 0) -> None:
        """Raise if one more item would evict an item that no response has seen."""
        # Count two more entries: the new item and its response.
        if _fits(len(self._entries) + 2, self._characters + characters):
            return
        if self._state.settings.transcribes_only and len(self.untranscribed()) + 2 <= _MAX_ITEMS:
            return
        unseen = list(takewhile(lambda e: not e.is_answer, reversed(self._entries.values())))
        if not _fits(len(unseen) + 2, sum(map(_characters, unseen)) + characters):
            raise StaylineError(
                "conversation_full",
                f"At most {_MAX_ITEMS - 1} items and {_MAX_CHARACTERS} characters may wait "
                "for a response: ask for one, or delete some",
            )

    def add(self, entry: Entry, after: str | None = None) -> list[str]:
        """Add an entry at the end, or `after` an item or `root`. Returns the evicted items' ids."""
        self._last_key = key = self._keys[entry.item.id] = self._last_key + 1
        self._put(key, entry)
        if after is not None:
            keys = list(self._entries)[:-1]
            first_later = 0 if after == "root" else keys.index(self._keys[after]) + 1
            for later in keys[first_later:]:
                self._entries[later] = self._entries.pop(later)
        self._load_speech(key)
        while self._speech_bytes > _MAX_SPEECH_BYTES or self._speech_seconds > _MAX_SPEECH_SECONDS:
            if (oldest := next(iter(self._speech))) not in self._used_speech:
                self.dropped_unused.append(self._entries[oldest].item.id)
            self._drop_speech(oldest)
        return list(self._evict_oldest(key))

    def _evict_oldest(self, newest: int) -> Iterator[str]:
        while not _fits(len(self._entries), self._characters):
            others = (entry for key, entry in self._entries.items() if key != newest)
            finished = (entry for entry in others if entry.item.status != "in_progress")
            if (oldest := next(finished, None)) is None:
                return
            if self._state.turn.restricted and self.is_private(oldest.item):
                # An untrusted caller must not push out a system message or a tool's result.
                older_half = islice(finished, len(self._entries) // 2)
                oldest = next((e for e in older_half if not self.is_private(e.item)), oldest)
            self.delete(oldest.item.id)
            if self._is_shown(oldest):
                yield oldest.item.id

    def delete(self, item_id: str) -> None:
        key = self._keys.pop(item_id)
        if key in self._changed:
            self.deleted_unsaved[key] = self._entries[key]
        self._forget_speech(key)
        self._characters -= _characters(self._entries.pop(key))
        self._changed.add(key)
        self._finished = None

    def set_joined(self, key: int, speech: Audio) -> None:
        if self.unjoined.pop(key, None):
            self._joined[key], self._finished = speech, None

    def update(self, item_id: str, **changes: object) -> Item:
        """Change fields of an item or of its entry, and return the item."""
        key = self._keys[item_id]
        entry = self._entries[key]
        own = {name: changes.pop(name) for name in Entry.__struct_fields__ if name in changes}
        self._put(key, replace(entry, item=replace(entry.item, **changes), **own))
        return self._item_at(key)

    def mark_answered(self, by_item_id: str) -> None:
        for key in self._speech.keys() & self._visible_keys(before=by_item_id):
            self._put(key, replace(self._entries[key], answered=True))

    def drop_old_speech(self) -> None:
        """Keep only the newest speech, and any speech that the model has not used yet."""
        for key in self._used_speech - {next(reversed(self._speech), None)}:
            self._drop_speech(key)

    def _visible_keys(self, before: str | None = None) -> list[int]:
        end = None if before is None else self._keys.get(before)
        keys = takewhile(lambda key: key != end, self._entries)
        return [key for key in keys if not self._entries[key].hidden]

    def _item_at(self, key: int) -> Item:
        entry = self._entries[key]
        item = entry.item
        if entry.marks and item.played_ms is not None:
            return replace(item, text=heard(item.text, entry.marks, item.played_ms))
        return replace(item, audio=self._joined[key]) if key in self._joined else item

    def _put(self, key: int, entry: Entry) -> None:
        old = self._entries.get(key)
        self._characters += _characters(entry) - (_characters(old) if old else 0)
        self._entries[key] = entry
        self._changed.add(key)
        self._finished = None
        self._note_use(key)

    def _note_use(self, key: int) -> None:
        entry = self._entries[key]
        if key in self._speech and (entry.answered or entry.transcribed or entry.item.text):
            self._used_speech.add(key)

    def _load_speech(self, key: int) -> None:
        entry = self._entries[key]
        frames = self._inputs.hold(entry.speech, in_pieces=entry.in_pieces) if entry.speech else []
        if frames := frames or ([entry.item.audio] if entry.item.audio else []):
            size = _Size(sum(len(f.data) for f in frames), sum(f.seconds for f in frames))
            self._speech[key], self.unjoined[key] = size, frames
            self._speech_bytes += size.bytes
            self._speech_seconds += size.seconds
            self._note_use(key)

    def _forget_speech(self, key: int) -> None:
        if (size := self._speech.pop(key, None)) is not None:
            self._speech_bytes -= size.bytes
            self._speech_seconds -= size.seconds
            self._used_speech.discard(key)
            self._joined.pop(key, None)
            self.unjoined.pop(key, None)
            if (entry := self._entries[key]).speech:
                self._inputs.release(entry.speech, in_pieces=entry.in_pieces)

    def _drop_speech(self, key: int) -> None:
        self._forget_speech(key)
        self.update(self._entries[key].item.id, speech=None, audio=None)


def _characters(entry: Entry) -> int:
    return len(entry.item.call.arguments if entry.item.call else entry.item.text)


def _fits(items: int, characters: int) -> bool:
    return items <= _MAX_ITEMS and characters <= _MAX_CHARACTERS
