"""Maps a session's state to the fields of its checkpoint hash, and back."""

from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from broker import Lease
from broker.admin.timeline import Timing
from broker.schema.backends import BackendProgress
from broker.schema.log_messages import Checkpoint
from stayline import Item, Settings, Usage
from workers.state import stored_input
from workers.state.input_history import InputHistory
from workers.state.session_state import Entry, ParallelResponse, Position, Snapshot, State, Turn
from workers.state.stored_words import StoredWords, restore_words


def encode(value: object) -> str:
    return msgspec.json.encode(value).decode()


class Restored(NamedTuple):
    state: State
    fields: Mapping[str, str]


class Differ:
    """Finds the fields that changed since the last checkpoint, so that only they are written."""

    def __init__(self, restored: Restored | None, applied: int) -> None:
        stored = restored.state if restored else None
        self._stored = _single_fields(stored) if stored else {}
        self._order = list(stored.entries) if stored else []
        self._turn = ""
        self._words = StoredWords(restored.fields if restored else {})
        self._kept = stored_input.KeptEntries(stored.inputs.segments if stored else (), applied)

    def since_last(
        self, state: State, applied: int, needed_input: tuple[int, int], *, words_in_parts: bool
    ) -> Checkpoint:
        """Return the changes. `InputHistory.seal` explains `needed_input`."""
        stored, self._stored = self._stored, _single_fields(state)
        # These values are replaced and never mutated, so `is not` finds the changed values.
        fields = {name: new for name, new in self._stored.items() if new is not stored.get(name)}
        fields.update(dict.fromkeys(stored.keys() - self._stored.keys()))
        turn = state.turn
        # Without `words_in_parts`, this removes any parts that the previous worker wrote.
        fields.update(self._words.changes(turn.response if words_in_parts else None))
        if words_in_parts and turn.response is not None:
            response = replace(turn.response, transcript="", text="", marks=[], usage=Usage())
            turn = replace(turn, response=response)
        if state.changed_keys:
            fields.update((f"item:{key}", state.entries.get(key)) for key in state.changed_keys)
            if self._order != (order := list(state.entries)):
                fields["order"] = self._order = order
            state.changed_keys.clear()
        segment, unneeded = state.inputs.seal(*needed_input)
        for old in unneeded:
            fields[f"input:{old[0].number}"] = None
        if segment:
            fields[f"input:{segment[0].number}"] = stored_input.to_stored(segment)
        through, deleted = self._kept.update(segment, unneeded, applied)
        checkpoint = Checkpoint(
            changed={name: encode(value) for name, value in fields.items() if value is not None},
            removed=[name for name, value in fields.items() if value is None],
            trim_through=through,
            deleted=list(map(str, deleted)),
        )
        if (encoded := encode(turn)) != self._turn:
            checkpoint.changed["turn"] = self._turn = encoded
        return checkpoint


def _single_fields(state: State) -> dict[str, object]:
    return {
        "settings": state.settings,
        "own_settings": state.own_settings,
        "history_ids": state.history_ids,
        **{f"history:{id}": item for id, item in state.history_items.items()},
        **{f"parallel:{id}": response for id, response in state.parallel.items()},
        "snapshot": state.snapshot,
        "timings": state.timings or None,
        "backends": state.backends or None,
    }


async def restore(
    lease: Lease,
    fields: dict[str, str],
    load_audio: Callable[[int, int], Awaitable[dict[int, bytes]]],
) -> Restored:
    """Rebuild the state. Raises `KeyError` or `ValueError` if the checkpoint is damaged."""
    decode = msgspec.json.decode
    entries, history, parallel, segments = {}, {}, {}, []
    for name, value in fields.items():
        kind, _, key = name.partition(":")
        if kind == "item":
            entries[int(key)] = decode(value, type=Entry)
        elif kind == "history":
            history[key] = decode(value, type=Item)
        elif kind == "parallel":
            parallel[key] = decode(value, type=ParallelResponse)
        elif kind == "input":
            segments.append(stored_input.decode_segment(value))
    audio: dict[int, bytes] = {}
    for first, last in stored_input.entry_ranges(segments):
        audio |= await load_audio(first, last)
    state = State(
        settings=decode(fields["settings"], type=Settings),
        own_settings=decode(fields.get("own_settings", "null"), type=Settings | None),
        history_ids=decode(fields.get("history_ids", "null"), type=tuple[str, ...] | None),
        history_items=history,
        parallel=parallel,
        backends=decode(fields.get("backends", "{}"), type=dict[str, BackendProgress]),
        turn=decode(fields["turn"], type=Turn),
        position=decode(lease.progress or "{}", type=Position),
        entries={number: entries[number] for number in decode(fields.get("order", "[]"))},
        inputs=InputHistory([stored_input.from_stored(segment, audio) for segment in segments]),
        snapshot=decode(fields["snapshot"], type=Snapshot) if "snapshot" in fields else None,
        timings=decode(fields.get("timings", "[]"), type=tuple[Timing, ...]),
    )
    if (response := state.turn.response) is not None:
        restore_words(response, fields)
        # A worker of release 0.1.0 stores the usage only in the turn.
        response.usage = Usage(
            input_tokens=max(response.usage.input_tokens, state.position.input_tokens),
            output_tokens=max(response.usage.output_tokens, state.position.output_tokens),
        )
    return Restored(state, fields)
