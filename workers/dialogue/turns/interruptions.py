"""Cuts an answer for the caller's speech, and resumes it if that speech has no real words."""

from itertools import takewhile

from stayline import Item
from workers.dialogue.conversation import Conversation
from workers.dialogue.playback_clock import set_unplayed, unplayed_seconds
from workers.dialogue.response_output import ResponseOutput, new_response
from workers.dialogue.turns.backchannels import is_backchannel, words_of
from workers.state.session_state import Interrupted, State

# Speech this close to the end of an answer replies to it, even if it is only "yes".
_LAST_SECONDS = 1.0


class Interruptions:
    def __init__(self, state: State, conversation: Conversation, output: ResponseOutput) -> None:
        self._state = state
        self._turn = state.turn
        self._conversation = conversation
        self._output = output

    @property
    def is_answering(self) -> bool:
        """Whether the caller is hearing an answer that is not about to end."""
        response = self._turn.response
        if response is not None and "audio" in response.contents:
            return True
        return unplayed_seconds(self._state) > _LAST_SECONDS

    def interrupt(self) -> None:
        turn, response = self._turn, self._turn.response
        is_cut = self.is_answering or (response is not None and response.in_conversation)
        unplayed_ms = round(unplayed_seconds(self._state) * 1000)
        turn.wants_answer = None
        self._output.cancel("turn_detected")
        set_unplayed(self._state, 0)
        answer = self._conversation.last_answer()
        if is_cut and (entry := self._conversation.entry(answer.id if answer else "")):
            played_ms = max(entry.marks[-1].ms - unplayed_ms, 0) if entry.marks else 0
            if not entry.hidden:
                turn.interrupted = Interrupted(entry.item.id, played_ms)
            elif response is not None and response.in_conversation:
                turn.interrupted = Interrupted(words=response.words)

    def has_nothing_to_answer(self, turn: Item) -> bool:
        """Return whether the turn, and the input since the answer before it, has no real words."""
        items = (turn, *reversed(self._conversation.before(turn.id)))
        return all(map(self._has_no_words, takewhile(lambda i: i.role != "assistant", items)))

    def _has_no_words(self, item: Item) -> bool:
        if item.modality != "audio" or item.status != "completed" or item.is_idle:
            return False
        if self._turn.interrupted and self._turn.interrupted.item_id:
            return is_backchannel(item.text)
        return not words_of(item.text)

    def resume(self) -> None:
        """Go on with the answer that was interrupted, if there is one."""
        turn, interrupted = self._turn, self._turn.interrupted
        turn.wants_answer = turn.interrupted = None
        if interrupted is None or turn.response is not None:
            return
        entry = self._conversation.entry(interrupted.item_id or "")
        if entry and entry.marks and not entry.truncated:
            played_ms = max(interrupted.played_ms, entry.item.played_ms or 0)
            self._conversation.update(entry.item.id, played_ms=played_ms, truncated=True)
        resumes, words = entry and entry.item.id, interrupted.words
        self._output.start(new_response(self._state.settings, resumes=resumes, words=words))
