"""What an adapter does without being asked. `stayline.Session` describes each action."""

import re
import time

from msgspec.structs import replace

from stayline import Capabilities, Item, StaylineError, events
from workers.dialects import responses
from workers.dialects.dialect import Dialect
from workers.dialogue.chunks import check_chunk, plain_text
from workers.dialogue.conversation import Conversation
from workers.dialogue.item_commands import ItemCommands, checked_length
from workers.dialogue.playback_clock import set_unplayed
from workers.dialogue.response_output import ResponseOutput, new_response
from workers.dialogue.turns.turn_taking import TurnTaking
from workers.state.session_state import Entry, HangUp, ResponseRequest, State, new_id

_MAX_REQUESTS, _MAX_ONCE = 16, 256
_MAX_TEXT, _MAX_NAME = 2**16, 128
_MAX_GOODBYE_SECONDS = 60
# The time that audio takes to reach the caller's ear, through the network and a jitter buffer.
_PLAYBACK_DELAY = 0.3


def checked_request(
    text: str | None, instructions: str | None, once: str | None
) -> ResponseRequest:
    _checked_text("once", once, _MAX_NAME)
    return ResponseRequest(_checked_text("text", text), _checked_text("instructions", instructions))


def checked_item(item: Item) -> Item:
    """Return the item as it is stored. Raises if an adapter may not add it."""
    if item.audio is not None or item.modality != "text" or item.status != "completed":
        raise ValueError("add_item takes a completed item whose modality is text")
    if item.role not in ("user", "assistant", "system", "tool") or not item.id:
        raise ValueError("add_item needs an id, and the role user, assistant, system or tool")
    if (item.role == "tool" and not item.call_id) or (item.call and not item.call.call_id):
        raise ValueError("A tool's call and its output need a call_id")
    item = Item(
        id=_checked_text("id", item.id, _MAX_NAME) or "",
        role=item.role,
        modality="text",
        text=plain_text(item.text),
        call=item.call and check_chunk(item.call),  # type: ignore[arg-type]
        call_id=_checked_text("call_id", item.call_id, _MAX_NAME),
        from_adapter=True,
    )
    checked_length(item)
    return item


def check_reason(reason: str) -> None:
    if not re.fullmatch(r"[\w.-]{1,64}", reason, re.ASCII):
        raise ValueError("A hang-up's reason is 1 to 64 ASCII letters, digits or _ . -")


def check_reports_speech(capabilities: Capabilities) -> None:
    if not capabilities.handles_overlap:
        raise ValueError("Only an adapter with handles_overlap reports the caller's speech")


def _checked_text(name: str, text: str | None, limit: int = _MAX_TEXT) -> str | None:
    if text is not None and len(text := plain_text(text)) > limit:
        raise ValueError(f"{name} has more than {limit} characters")
    return text


class AdapterActions:
    def __init__(
        self,
        state: State,
        conversation: Conversation,
        output: ResponseOutput,
        items: ItemCommands,
        turn_taking: TurnTaking,
        dialect: Dialect,
    ) -> None:
        self._state = state
        self._turn = state.turn
        self._conversation = conversation
        self._output = output
        self._items = items
        self._turn_taking = turn_taking
        self._dialect = dialect

    # Responses

    def request(self, text: str | None, instructions: str | None, once: str | None) -> None:
        turn, request = self._turn, checked_request(text, instructions, once)
        is_repeat = once in turn.requested_once or (not once and request in turn.requests)
        if is_repeat or turn.hang_up or self._state.settings.transcribes_only:
            return
        if len(turn.requests) >= _MAX_REQUESTS or (once and len(turn.requested_once) >= _MAX_ONCE):
            message = f"At most {_MAX_REQUESTS} responses can wait, and {_MAX_ONCE} can use `once`"
            raise StaylineError("too_many_responses", message)
        turn.requests.append(request)
        turn.requested_once += [plain_text(once)] if once else []

    @property
    def may_start_request(self) -> bool:
        turn = self._turn
        is_speaking = turn.speech and not self._dialect.capabilities.detects_turns
        is_callers_turn = (is_speaking or turn.wants_answer) and not turn.hang_up
        return not (turn.response or turn.closing or is_callers_turn)

    def start_request(self) -> None:
        request, own = self._turn.requests.pop(0), self._state.settings
        if request.instructions is not None:
            own = replace(own, instructions=request.instructions)
        self._output.start(new_response(own, words=request.text), own)

    def cancel_response(self) -> None:
        self._output.cancel("turn_detected" if self._turn.speech else "client_cancelled")

    # The caller's speech

    def speech_started(self) -> None:
        check_reports_speech(self._dialect.capabilities)
        if not (self._turn.speech or self._turn.hang_up):
            self._turn.speech = id = new_id("item")
            self._dialect.emit(events.SpeechStarted(item_id=id, audio_start_ms=self._heard_ms))
            # Clients stop playing at that event.
            set_unplayed(self._state, 0)

    def speech_stopped(self, transcript: str) -> None:
        text = _checked_text("transcript", transcript)
        check_reports_speech(self._dialect.capabilities)
        if (id := self._turn.speech) is not None:
            self._dialect.emit(events.SpeechStopped(item_id=id, audio_end_ms=self._heard_ms))
            id = self._turn_taking.commit_reported_turn(has_words=bool(text))
        elif text and (committed := self._conversation.untranscribed()):
            id = committed[-1]
        if id is not None and (text or self._dialect.capabilities.detects_turns):
            item = self._conversation.update(id, text=text, transcribed=True)
            is_wanted = self._dialect.wants_transcripts(self._state.settings)
            self._dialect.emit(responses.transcribed(item), private=not is_wanted)

    @property
    def _heard_ms(self) -> int:
        return round(self._turn.heard_seconds * 1000)

    # Items

    def add_item(self, item: Item) -> None:
        if self._conversation.entry((item := checked_item(item)).id) is None:
            self._items.announce(item, self._conversation.add(Entry(item)))

    # Hanging up

    def hang_up(self, reason: str) -> None:
        check_reason(reason)
        turn = self._turn
        if turn.hang_up is None:
            turn.hang_up = HangUp(reason, time.time() + _MAX_GOODBYE_SECONDS)
            turn.wants_answer, turn.run_ms, turn.overlap_ms = None, 0, 0

    def seconds_until_hang_up(self, *, is_busy: bool) -> float:
        turn = self._turn
        assert turn.hang_up is not None
        moment = turn.hang_up.deadline
        runs_tool = any(item.from_adapter for item in self._conversation.open_calls())
        if not (is_busy or runs_tool or turn.response or turn.requests):
            moment = min(moment, self._state.position.playback_ends_at + _PLAYBACK_DELAY)
        return moment - time.time()
