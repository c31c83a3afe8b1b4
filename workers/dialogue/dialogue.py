"""Applies each command to a session's state."""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec import Raw

from broker.schema.entries import LoggedAppend
from broker.schema.pieces import Header
from stayline import Audio, Item, StaylineError, events
from stayline.events.ga import SessionOpen
from workers.audio.vad import Scored
from workers.dialects.commands import Command, Interruption
from workers.dialects.dialect import Dialect
from workers.dialects.responses import Ending
from workers.dialogue import restrictions, settings
from workers.dialogue.adapter_actions import AdapterActions
from workers.dialogue.conversation import Conversation
from workers.dialogue.input_buffer import BUFFER_SECONDS, InputBuffer
from workers.dialogue.item_commands import ItemCommands
from workers.dialogue.playback_clock import set_unplayed
from workers.dialogue.response_output import ResponseOutput, new_response
from workers.dialogue.response_requests import ResponseRequests
from workers.dialogue.settings_commands import SettingsCommands
from workers.dialogue.turns.interruptions import Interruptions
from workers.dialogue.turns.transcripts import Transcripts
from workers.dialogue.turns.turn_taking import TurnTaking
from workers.state.input_history import Source
from workers.state.session_state import State

_OK_WHILE_CLOSING = Interruption | events.PlaybackAck | events.ItemTruncate | events.SessionClose


class UndecidedInput(NamedTuple):
    """Input that is waiting for `should_respond`. `part` is its number, if it is live input."""

    input: Audio | Item
    part: int = 0


class Dialogue:
    def __init__(self, state: State, dialect: Dialect, applied: int) -> None:
        self.state = state
        self.applied = applied
        self.conversation = conversation = Conversation(state)
        self.input_buffer = input_buffer = InputBuffer(state, dialect.capabilities, conversation)
        self.output = output = ResponseOutput(state, conversation, input_buffer, dialect)
        self.items = items = ItemCommands(state, conversation, input_buffer, dialect)
        self.requests = ResponseRequests(state, conversation, output, items, dialect)
        self._interruptions = interruptions = Interruptions(state, conversation, output)
        self.turn_taking = TurnTaking(
            state, conversation, input_buffer, interruptions, items, dialect
        )
        self.transcripts = Transcripts(state, conversation, self.turn_taking, dialect)
        self.actions = AdapterActions(state, conversation, output, items, self.turn_taking, dialect)
        self._settings = SettingsCommands(state, self.turn_taking, dialect)
        dialect.is_restricted = state.turn.restricted
        self._turn = state.turn
        self._dialect = dialect
        self._capabilities = dialect.capabilities
        self._takes_audio = "audio" in dialect.capabilities.input_modalities

    def apply(self, command: Command, scored: Scored = ()) -> None:
        """Apply a command. If it is rejected, emit an `error` event."""
        event, unknown, backend = command.event, command.unknown, command.backend
        if backend is None:
            self.applied = command.number
        if isinstance(event, SessionOpen):
            # Let an error here end the session, which must not run without its locked settings.
            return self._settings.open(event)
        if event is None or (backend is None and command.number <= self._turn.rejected_through):
            return None
        try:
            if isinstance(event, StaylineError):
                raise event
            if backend is not None:
                restrictions.check_from_backend(event)
            elif self._turn.restricted:
                event = restrictions.allowed_part(event, unknown, self.state, self._dialect)
                unknown = None
            if command.header is None:
                self._apply(event, scored, unknown, backend)
            else:
                self._apply_piece(event, command.header, scored)
        except StaylineError as error:
            self._dialect.error(error, command)

    def _apply_piece(self, event: events.ClientEvent, header: Header, scored: Scored) -> None:
        """Apply one piece of a large event. The event is accepted or rejected as a whole."""
        piece, buffer = header.piece, self.input_buffer
        if header.item_audio:
            audio = Audio(header.item_audio, self.state.settings.input_format)
            return buffer.add_item_audio(audio, is_first=piece.index == 0)
        if isinstance(event, events.ItemCreate):
            speech = buffer.take_item_audio()
            self._check_open(event)
            return self.items.create(event, None, (speech, piece.audio_bytes))
        try:
            if piece.index == 0 and isinstance(event, events.InputAppend):
                self._check_open(event)
                format = settings.appended_audio(event, self.state.settings).format
                settings.check_samples(piece.audio_bytes, format)
                buffer.check_room(piece.audio_bytes, format, in_turns=bool(scored))
            self._apply(event, scored)
        except StaylineError:
            self._turn.rejected_through = self.applied + piece.count - 1 - piece.index
            raise

    def _check_open(self, event: events.ClientEvent) -> None:
        if self._turn.closing and not isinstance(event, _OK_WHILE_CLOSING):
            raise StaylineError("session_closed", "The session is closing")

    def _apply(
        self,
        event: events.ClientEvent,
        scored: Scored,
        unknown: Mapping[str, Raw] | None = None,
        backend: str | None = None,
    ) -> None:
        if self._turn.closing:
            self._check_open(event)
        match event:
            case events.InputAppend():
                self._append(event, scored)
            case events.InputCommit():
                self.conversation.check_room()
                asked, default = event.response_create, self.state.settings.auto_response
                self.turn_taking.commit(respond=default if asked is None else asked)
            case events.InputClear():
                self.input_buffer.clear()
                self._dialect.emit(events.InputCleared())
            case events.KeyPress():
                self.conversation.check_room()
                self.turn_taking.press_key(event.key)
            case events.ItemCreate():
                self.items.create(event, backend)
            case events.ItemRetrieve():
                self.items.retrieve(event, backend)
            case events.ItemDelete():
                self.items.delete(event, backend)
            case events.ItemTruncate():
                self.items.truncate(event)
            case events.PlaybackAck():
                self.items.played(event)
            case events.ResponseCreate():
                config = event.response or events.ResponseConfig()
                self.requests.create(config, unknown or {}, backend)
            case events.ResponseCancel(response_id=str(id)) if id in self.state.parallel:
                self.requests.end_parallel(id, Ending("cancelled", "client_cancelled"))
            case events.ResponseCancel() | events.OutputClear() | events.BargeIn():
                self._interrupt_in_order(event)
            case events.SessionUpdate():
                self._settings.update(event.session, unknown or {}, backend)
            case events.TurnSignal():
                id, epoch = self._dialect.session_id, self._turn.epoch
                self._dialect.emit(events.TurnEvent(session_id=id, event=event.event, epoch=epoch))
            case events.SessionClose():
                self._turn.closing = self._turn.closing or event.final_reason
            case _:
                raise StaylineError("unknown_event", "That event is not meant for the model")

    # Input

    def audio_to_score(self, event: object) -> Audio | None:
        """Return an event's audio, if it is a valid append and turn detection is on."""
        if self.turn_taking.detection is None or not isinstance(event, events.InputAppend):
            return None
        try:
            audio = settings.appended_audio(event, self.state.settings)
        except StaylineError:
            return None
        return audio if audio.seconds <= BUFFER_SECONDS else None

    def append_frame(self, number: int, event: LoggedAppend, scored: Scored) -> None:
        """Do what `apply` does for a frame of audio."""
        self.applied = number
        try:
            if self._turn.closing or not self._takes_audio:
                return self._apply(event, ())
            self._add_audio(event, settings.appended_audio(event, self.state.settings), scored)
        except StaylineError as error:
            self._dialect.error(error, Command(number, 0, event, event.event_id))

    def _append(self, event: events.InputAppend, scored: Scored) -> None:
        self.input_buffer.require("audio")
        self._add_audio(event, settings.appended_audio(event, self.state.settings), scored)

    def _add_audio(self, event: events.InputAppend, audio: Audio, scored: Scored) -> None:
        source = Source(event.entry_id, self.applied) if type(event) is LoggedAppend else None
        # A backend or the adapter may have turned detection off since the audio was scored.
        if scored and self.turn_taking.detection:
            self.turn_taking.append_scored(scored, source)
        elif audio.data:
            self.input_buffer.append(audio, source)
        if self.applied < self._turn.passed:
            self.input_buffer.skip_live(self._turn.parts)

    # Turn-taking

    def next_undecided(self) -> UndecidedInput | None:
        """Derive the next undecided input from the state, so that it survives a takeover."""
        turn = self._turn
        if turn.hang_up:
            if turn.response is None:
                self.input_buffer.skip_live(turn.parts)
            return None
        wanted = None if turn.answer_waits and turn.response else turn.wants_answer
        if wanted and (item := self.conversation.get(wanted)):
            # A detected turn may be a noise, so its transcript decides whether it gets an answer.
            waits = turn.was_detected and wanted in self.transcripts.waiting()
            waits = waits or self.turn_taking.seconds_to_wait_for_digits() > 0
            return None if waits else UndecidedInput(item)
        if turn.response is None and (live := self.input_buffer.peek_live()):
            return UndecidedInput(self.input_buffer.refreshed(live[1]), part=live[0])
        return None

    def skip_if_wordless(self) -> bool:
        """Do not answer a detected turn that has no real words. Returns whether this is one."""
        turn, interruptions = self._turn, self._interruptions
        is_known = turn.was_detected and self._capabilities.transcribes
        item = self.conversation.get(turn.wants_answer or "") if is_known else None
        if item is None or not interruptions.has_nothing_to_answer(item):
            return False
        interruptions.resume()
        self.turn_taking.on_change()
        return True

    def decide(self, undecided: UndecidedInput, *, respond: bool) -> None:
        self._turn.wants_answer = None
        if respond:
            return self.output.start(new_response(self.state.settings, trigger=undecided.part))
        self.input_buffer.skip_live(undecided.part)
        if isinstance(undecided.input, Item) and undecided.input.modality == "audio":
            info = events.ResponseInfo(object="realtime.response", status="listening", output=[])
            id, epoch = self._dialect.session_id, self._turn.epoch
            self._dialect.emit(events.ResponseListen(session_id=id, epoch=epoch, response=info))

    def interrupt_early(self, number: int, event: Interruption) -> None:
        """Apply a delayed interruption now. The command is still applied again in order."""
        if self._interrupt(event):
            self._turn.passed = max(self._turn.passed, number)

    def _interrupt_in_order(self, event: Interruption) -> None:
        response = self._turn.response
        interrupted = self._interrupt(event) or self.applied <= self._turn.passed
        if not isinstance(event, events.ResponseCancel):
            set_unplayed(self.state, 0)
        if isinstance(event, events.BargeIn):
            self.input_buffer.clear()
        elif isinstance(event, events.OutputClear):
            cleared = event.response_id or (response.id if response else None)
            self._dialect.emit(events.OutputCleared(response_id=cleared))
        elif not interrupted:
            named = event.response_id
            which = f"Response {named!r} is not" if named else "No response is"
            raise StaylineError("response_not_active", f"{which} running")

    def _interrupt(self, event: Interruption) -> bool:
        response = self._turn.response
        named = None if isinstance(event, events.BargeIn) else event.response_id
        if response is None or named not in (None, response.id):
            return False
        self.output.cancel(_reason(event))
        # Drop unread live input, or it would start the next response at once.
        self.input_buffer.skip_live(self._turn.parts)
        return True

    def needed_input(self) -> tuple[int, int]:
        """Return the part after which a takeover needs all input, and the same for audio alone."""
        turn, snapshot = self._turn, self.state.snapshot
        # Items are in the conversation, so only a snapshot or the live queue needs their parts.
        unread = self.input_buffer.outstanding.after
        all_after = unread if self._capabilities.proactive else turn.parts
        return min(all_after, snapshot.parts if snapshot else all_after), unread


def _reason(event: Interruption) -> str:
    if isinstance(event, events.BargeIn):
        return "barge_in"
    is_clear = isinstance(event, events.OutputClear)
    return "output_audio_buffer_clear" if is_clear else "client_cancelled"
