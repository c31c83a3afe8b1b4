"""What each command does to a session."""

import secrets
from collections import deque
from typing import NamedTuple

from stayline import Audio, Item, StaylineError, events
from workers.dialogue.conversation import Conversation
from workers.dialogue.hearing import Hearing
from workers.dialogue.ledger import Needed, Span
from workers.dialogue.speaking import Speaking
from workers.dialogue.state import State
from workers.duplex import settings
from workers.duplex.commands import Command, Interruption
from workers.duplex.renderer import Renderer


class Question(NamedTuple):
    """Input that the adapter must be asked about. `part` is its number in the live queue."""

    input: Audio | Item
    part: int = 0


class Dialogue:
    def __init__(self, state: State, renderer: Renderer, applied: int) -> None:
        self.state = state
        self.applied = applied
        self.conversation = Conversation(state, renderer.capabilities.input_format)
        self.hearing = Hearing(state, renderer.capabilities, self.conversation)
        self.speaking = Speaking(state, self.conversation, self.hearing, renderer)
        self.untold_playback: deque[Item] = deque()
        self._turn = state.turn
        self._renderer = renderer
        self._capabilities = renderer.capabilities

    def apply(self, command: Command) -> None:
        """A command that is rejected changes nothing, and gets an `error` event."""
        self.applied = command.number
        try:
            if isinstance(command.event, StaylineError):
                raise command.event
            self._apply(command.event)
        except StaylineError as error:
            self._renderer.error(error, command.event_id)

    def _apply(self, event: events.ClientEvent) -> None:
        if self._turn.closing and not isinstance(
            event, Interruption | events.PlaybackAck | events.SessionClose
        ):
            raise StaylineError("session_closed", "The session is closing")
        match event:
            case events.InputAppend():
                self._append(event)
            case events.InputCommit():
                self._commit(event)
            case events.InputClear():
                self.hearing.clear()
                self._renderer.cleared()
            case events.ItemCreate():
                self._create_item(event.item)
            case events.ResponseCreate():
                self.speaking.start(event.response)
            case events.ResponseCancel() | events.OutputClear() | events.BargeIn():
                self._interrupt_in_turn(event)
            case events.PlaybackAck():
                self._played(event)
            case events.SessionUpdate():
                self.state.settings = settings.updated(
                    self.state.settings, event.session, self._capabilities
                )
                self._renderer.session_updated(self.state.settings)
            case events.TurnSignal():
                self._renderer.turn_event(event.event, self._turn.epoch)
            case events.SessionClose():
                self._turn.closing = self._turn.closing or event.reason or "client_close"
            case _:
                raise StaylineError("unknown_event", "That event is not meant for the model")

    # Input

    def _append(self, event: events.InputAppend) -> None:
        self._require("audio")
        audio = settings.appended_audio(event, self.state.settings)
        if audio.data:
            self.hearing.append(audio)
        if self.applied < self._turn.passed:
            self.hearing.skip_live(self._turn.parts)

    def _commit(self, event: events.InputCommit) -> None:
        item = Item(id=_new_item_id(), role="user", modality="audio")
        previous = self.conversation.last_id
        self.hearing.commit(item)
        self._renderer.committed(item, previous)
        if self._turn.response is None:
            self.conversation.drop_old_speech()
        asked = event.response_create
        wanted = self.state.settings.auto_response if asked is None else asked
        if wanted and not self._capabilities.proactive:
            self._turn.wants_answer = item.id

    def _create_item(self, new: events.NewItem) -> None:
        self._require("text")
        text = settings.item_text(new)
        if new.id and self.conversation.get(new.id) is not None:
            raise StaylineError("item_exists", f"There is already an item {new.id!r}")
        item = Item(id=new.id or _new_item_id(), role=new.role, modality="text", text=text)
        previous = self.conversation.last_id
        self.hearing.add_item(item)
        self._renderer.item_added(item, previous)

    def _require(self, modality: str) -> None:
        if modality not in self._capabilities.input_modalities:
            raise StaylineError("invalid_input_modality", f"This model takes no {modality} input")

    # Turn-taking

    def question(self) -> Question | None:
        """Derived from the state, so that a takeover asks whatever was left unanswered."""
        if self._turn.wants_answer and (item := self.conversation.get(self._turn.wants_answer)):
            return Question(item)
        if self._turn.response is None and (live := self.hearing.peek_live()):
            return Question(live[1], part=live[0])
        return None

    def decide(self, question: Question, *, respond: bool) -> None:
        self._turn.wants_answer = None
        if respond:
            return self.speaking.start(trigger=question.part)
        self.hearing.skip_live(question.part)
        if isinstance(question.input, Item) and question.input.modality == "audio":
            self._renderer.listening(self._turn.epoch)

    def interrupt_early(self, number: int, event: Interruption) -> None:
        """Stop the response for a command that is stuck behind others. Its turn still comes."""
        if self._interrupt(event):
            self._turn.passed = max(self._turn.passed, number)

    def _interrupt_in_turn(self, event: Interruption) -> None:
        response = self._turn.response
        interrupted = self._interrupt(event) or self.applied <= self._turn.passed
        if isinstance(event, events.BargeIn):
            self.hearing.clear()
        elif isinstance(event, events.OutputClear):
            self._renderer.output_cleared(event.response_id or (response.id if response else None))
        elif not interrupted:
            which = (
                f"Response {event.response_id!r} is not" if event.response_id else "No response is"
            )
            raise StaylineError("response_not_active", f"{which} running")

    def _interrupt(self, event: Interruption) -> bool:
        response = self._turn.response
        named = None if isinstance(event, events.BargeIn) else event.response_id
        if response is None or named not in (None, response.id):
            return False
        self.speaking.cancel(_reason(event))
        # Otherwise what a proactive adapter has not read would open the next response at once.
        self.hearing.skip_live(self._turn.parts)
        return True

    def _played(self, event: events.PlaybackAck) -> None:
        item_id = event.item_id or (event.response_id and f"item_{event.response_id}")
        item = self.conversation.get(item_id) if item_id else self.conversation.last_answer()
        if item is None or item.role != "assistant":
            raise StaylineError("playback_item_not_found", "There is no such answer to have played")
        played_ms = max(round(event.played_ms), item.played_ms or 0)
        self.untold_playback.append(self.conversation.update(item.id, played_ms=played_ms))
        committed_ms = played_ms if event.committed_ms is None else round(event.committed_ms)
        self._renderer.played(item.id, played_ms, committed_ms, self._turn.epoch)

    def needed_input(self) -> Needed:
        """The parts of the ledger that a takeover would use."""
        needed = Needed([], list(self.conversation.speech_spans()))
        unread = needed.whole if self._capabilities.proactive else needed.speech
        unread.append(self.hearing.outstanding)
        if self.state.snapshot is not None:
            needed.whole.append(Span(self.state.snapshot.parts, self._turn.parts))
        return needed


def _reason(event: Interruption) -> str:
    if isinstance(event, events.BargeIn):
        return "barge_in"
    return (
        "output_audio_buffer_clear" if isinstance(event, events.OutputClear) else "client_cancelled"
    )


def _new_item_id() -> str:
    return f"item_{secrets.token_hex(12)}"
