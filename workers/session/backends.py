"""Keeps track of a session's backends, and writes their events, which are in the GA dialect."""

import copy
from collections.abc import Callable, Iterable, Iterator

from msgspec.structs import replace

from broker.logs.event_writer import EventWriter
from broker.schema.backends import TO_ALL, TO_AUDIO, BackendProgress, Waiting
from stayline import Settings, StaylineError, events
from workers.dialects import responses
from workers.dialects.commands import Command
from workers.dialects.dialect import Dialect
from workers.dialects.ga import Ga
from workers.dialogue.dialogue import Dialogue
from workers.state.session_state import OpenResponse, new_id


class Backends:
    def __init__(
        self,
        dialogue: Dialogue,
        dialect: Dialect,
        writer: EventWriter,
        checkpoint_soon: Callable[[], None],
    ) -> None:
        self.want_audio = False
        self._state = dialogue.state
        self._conversation = dialogue.conversation
        self._caller = dialect
        self._ga = Ga(dialect.session_id, dialect.model, dialect.capabilities, lambda event: None)
        self._writer = writer
        self._checkpoint_soon = checkpoint_soon
        self._stored_settings: Settings | None = None
        self._set(self._state.backends)

    @property
    def applied(self) -> dict[str, int]:
        return {id: progress.applied for id, progress in self._state.backends.items()}

    def _set(self, backends: dict[str, BackendProgress]) -> None:
        self._state.backends = backends
        self._caller.backends = self if backends else None
        self.want_audio = any(progress.audio for progress in backends.values())

    def update(self, waiting: Waiting) -> None:
        """Greet the backends that have joined, and forget those that have left."""
        old = self._state.backends
        present = dict.fromkeys(waiting.senders, False) | {b.id: b.audio for b in waiting.backends}
        new = {id: each for id, each in old.items() if id in present or waiting.has_more}
        for id in present.keys() - old.keys():
            new[id] = BackendProgress(
                first_event=self._writer.next_backend_number, audio=present[id]
            )
            for event in self._ga.rendered(self._greeting()):
                self._write(event, id)
        if new != old:
            self._set(new)
            self._checkpoint_soon()
            self._writer.commit_now()

    def admit(self, id: str, command: Command) -> bool:
        """Count a command as applied. Returns false if it repeats one that was.

        That happens if Redis loses an applied command, and its backend resumes and sends it again.
        """
        backends, before = self._state.backends, self._state.backends[id]
        client_seq = max(before.client_seq, command.client_seq)
        self._set(backends | {id: replace(before, applied=command.number, client_seq=client_seq)})
        return not 0 < command.client_seq <= before.client_seq

    def changed_session(self) -> object | None:
        """Return the session for a backend's first event, if the checkpoint's is out of date."""
        if not self._state.backends or self._stored_settings is self._state.settings:
            return None
        self._stored_settings = self._state.settings
        return self._ga.session(self._state.settings)

    def _greeting(self) -> Iterator[events.ServerEvent]:
        """Yield what a new backend needs: the open tool calls, and the running responses."""
        yield self._ga.opened(self._state.settings)
        running = self._state.turn.response
        calls = [item for item in self._conversation.open_calls() if not item.from_adapter]
        if earlier := [item for item in calls if not (running and item in running.calls)]:
            # The calls come as a response, so that the backend's usual handler answers them.
            summary = OpenResponse(id=new_id("resp"), modalities=(), metadata={"replay": "true"})
            yield responses.created(summary)
            for item in earlier:
                summary.calls.append(item)
                yield from responses.called(summary, item, self._conversation.id_before(item.id))
            yield from responses.closing(summary, responses.Ending("completed"))
        yield from (responses.created(each.response) for each in self._state.parallel.values())
        if running is not None:
            yield responses.created(running)
            so_far = replace(running, calls=[])
            for item in running.calls:
                so_far.calls.append(item)
                if item in calls:
                    yield from responses.called(so_far, item, self._conversation.id_before(item.id))

    # The caller's dialect calls the remaining methods.

    def emit(self, duplex_events: Iterable[events.ServerEvent]) -> None:
        # Rendering and numbering change an event, which the caller's dialect has yet to render.
        for event in self._ga.rendered(map(_copy, duplex_events)):
            self._write(event, TO_ALL)

    def emit_to(self, backend: str, event: events.ServerEvent) -> None:
        self._write(event, backend)

    def emit_audio(self, delta: events.AudioDelta) -> None:
        self._writer.emit_to_backends(copy.copy(delta), TO_AUDIO)

    def error(self, error: StaylineError, command: Command | None) -> None:
        self._write(self._ga.error_event(error, command), (command and command.backend) or TO_ALL)

    def announce_settings(self, settings: Settings) -> None:
        self._write(self._ga.updated(settings), TO_ALL)

    def _write(self, event: events.ServerEvent, audience: str) -> None:
        self._writer.emit_to_backends(event, audience)
        self._checkpoint_soon()


def _copy(event: events.ServerEvent) -> events.ServerEvent:
    return copy.deepcopy(event) if isinstance(event, events.ResponseDone) else copy.copy(event)
