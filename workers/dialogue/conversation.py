"""The items of a session, and how long each keeps its speech."""

from collections.abc import Iterator

from msgspec.structs import replace

from stayline import Audio, AudioFormat, Item
from workers.dialogue.conversion import join
from workers.dialogue.ledger import Span
from workers.dialogue.state import Entry, State

_MOST_ITEMS = 512
_MOST_SPEECH_BYTES = 32 * 2**20


class Conversation:
    def __init__(self, state: State, speech_format: AudioFormat | None) -> None:
        self._entries = state.entries
        self._ledger = state.ledger
        self._speech_format = speech_format
        self._places = {entry.item.id: place for place, entry in self._entries.items()}
        self._speech: dict[int, tuple[Audio, int]] = {}
        self._finished: tuple[Item, ...] | None = None
        for place, entry in self._entries.items():
            self._load_speech(place, entry.speech)

    @property
    def finished(self) -> tuple[Item, ...]:
        """Every item but that of the running response."""
        if self._finished is None:
            items = map(self._item_at, self._entries)
            self._finished = tuple(item for item in items if item.status != "in_progress")
        return self._finished

    @property
    def last_id(self) -> str | None:
        return next((entry.item.id for entry in reversed(self._entries.values())), None)

    def get(self, item_id: str) -> Item | None:
        place = self._places.get(item_id)
        return None if place is None else self._item_at(place)

    def before(self, item_id: str) -> tuple[Item, ...]:
        return tuple(map(self._item_at, self._places_before(item_id)))

    def last_answer(self) -> Item | None:
        items = (entry.item for entry in reversed(self._entries.values()))
        return next((item for item in items if item.role == "assistant"), None)

    def speech_spans(self) -> Iterator[Span]:
        return filter(None, (self._entries[place].speech for place in self._speech))

    def add(self, item: Item, speech: Span | None = None) -> None:
        place = next(reversed(self._entries), 0) + 1
        self._places[item.id] = place
        self._put(place, Entry(item, speech))
        self._load_speech(place, speech)
        while sum(size for _, size in self._speech.values()) > _MOST_SPEECH_BYTES:
            self._drop_speech(min(self._speech))
        if len(self._entries) > _MOST_ITEMS:
            self._drop_oldest()

    def update(self, item_id: str, **changes: object) -> Item:
        place = self._places[item_id]
        entry = self._entries[place]
        self._put(place, replace(entry, item=replace(entry.item, **changes)))
        return self._item_at(place)

    def mark_answered(self, by_item_id: str) -> None:
        for place in self._speech.keys() & self._places_before(by_item_id):
            self._put(place, replace(self._entries[place], answered=True))

    def drop_old_speech(self) -> None:
        """Keep only the newest speech, and any that the model has yet to make use of."""
        for place in sorted(self._speech)[:-1]:
            if self._entries[place].answered or self._entries[place].item.text:
                self._drop_speech(place)

    def _places_before(self, item_id: str) -> list[int]:
        return [place for place in self._entries if place < self._places[item_id]]

    def _item_at(self, place: int) -> Item:
        item = self._entries[place].item
        return replace(item, audio=self._speech[place][0]) if place in self._speech else item

    def _put(self, place: int, entry: Entry) -> None:
        self._entries[place] = entry
        self._finished = None

    def _load_speech(self, place: int, span: Span | None) -> None:
        if span is not None:
            frames = self._ledger.speech(span)
            size_as_sent = sum(len(frame.data) for frame in frames)
            self._speech[place] = (join(frames, self._speech_format), size_as_sent)

    def _drop_speech(self, place: int) -> None:
        del self._speech[place]
        self._put(place, replace(self._entries[place], speech=None))

    def _drop_oldest(self) -> None:
        place = next(p for p, entry in self._entries.items() if entry.item.status != "in_progress")
        del self._places[self._entries.pop(place).item.id]
        self._speech.pop(place, None)
