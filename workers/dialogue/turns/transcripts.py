"""Turns the adapter's transcript of a turn into events and state."""

from stayline import Item, StaylineError, events
from workers.dialects import responses
from workers.dialects.dialect import Dialect
from workers.dialogue.conversation import Conversation
from workers.dialogue.turns.backchannels import is_backchannel
from workers.dialogue.turns.turn_taking import TurnTaking
from workers.state.session_state import State


class Transcripts:
    def __init__(
        self, state: State, conversation: Conversation, turn_taking: TurnTaking, dialect: Dialect
    ) -> None:
        self._state = state
        self._conversation = conversation
        self._turn_taking = turn_taking
        self._dialect = dialect

    def waiting(self, before: str | None = None) -> list[str]:
        """Return the ids of the turns that wait for a transcript, oldest first."""
        is_used = self._dialect.capabilities.transcribes
        return self._conversation.untranscribed(before) if is_used else []

    def add(self, item_id: str, text: str) -> None:
        """Send the part of `text`, the transcript so far, that the client does not have yet."""
        entry = self._conversation.entry(item_id)
        if entry and not entry.hidden and (delta := text[entry.transcript_sent :]):
            self._conversation.update(item_id, transcript_sent=len(text))
            self._emit(events.InputTranscriptDelta(item_id=item_id, content_index=0, delta=delta))

    def complete(self, item_id: str, text: str) -> None:
        entry = self._conversation.entry(item_id)
        if entry and entry.overlap and not is_backchannel(text):
            self._turn_taking.accept_overlaps()
            self.add(item_id, text)
        if item := self._finish(item_id, text=text.strip()):
            self._emit(responses.transcribed(item))
            self._turn_taking.note_transcript(item)

    def fail(self, item_id: str, error: StaylineError) -> None:
        if self._finish(item_id, status="incomplete"):
            info = error.to_info()
            self._emit(
                events.InputTranscriptionFailed(item_id=item_id, content_index=0, error=info)
            )

    def fail_dropped(self) -> None:
        """Report the turns whose speech was dropped while it waited for its transcript."""
        while self._conversation.dropped_unused:
            item_id = self._conversation.dropped_unused.pop(0)
            if self._dialect.capabilities.transcribes:
                message = "Too much speech was waiting for transcripts: send it more slowly"
                self.fail(item_id, StaylineError("input_audio_buffer_full", message))

    def _finish(self, item_id: str, **changes: object) -> Item | None:
        """Return the changed item, unless it was deleted or was never shown to the client."""
        self._turn_taking.on_change()
        if (entry := self._conversation.entry(item_id)) is None:
            return None
        if entry.overlap:
            self._conversation.delete(item_id)
            return None
        return self._conversation.update(item_id, transcribed=True, transcript_sent=0, **changes)

    def _emit(self, event: events.ServerEvent) -> None:
        self._dialect.emit(event, private=not self._dialect.wants_transcripts(self._state.settings))
