"""Starts and ends the caller's turns, by the client's commits or by the speech in the audio.

Clients stop playing when they get `speech_started`. So for speech over an answer, called an
overlap, that event waits until the speech is long enough, or until its transcript has real words.
"""

import time
from collections.abc import Callable, Sequence
from itertools import takewhile

from stayline import Audio, Item, TurnDetection, events
from workers.audio.end_of_turn import MAX_SILENCE_MS, PAUSE_MS
from workers.audio.vad import WINDOW_MS, Scored, Window
from workers.dialects.dialect import Dialect
from workers.dialogue.conversation import Conversation
from workers.dialogue.input_buffer import InputBuffer
from workers.dialogue.item_commands import ItemCommands
from workers.dialogue.turns.interruptions import Interruptions
from workers.dialogue.turns.numbers import ends_inside_number
from workers.state.input_history import Source
from workers.state.session_state import Entry, State, new_id

# An append is applied without yielding, so this limits how long it can block other sessions.
_MAX_TURNS_PER_APPEND = 32
_MIN_SPEECH_MS = 96
# An overlap of this length interrupts. Without transcripts, even a short word has to.
_INTERRUPTS_MS, _INTERRUPTS_UNTRANSCRIBED_MS = 704, 192
# Once speech has started, the threshold is this much lower, so a soft syllable does not end it.
_HYSTERESIS = 0.15
# The longest gap inside a number. If the caller's audio stops, the second limit is in real time.
_NUMBER_GAP_SECONDS, _NUMBER_TIMEOUT = 1.5, 5.0
_KEY_GAP_SECONDS = 2.0
# Audio without speech is kept for this long, in case the client commits it anyway.
_QUIET_SECONDS_KEPT = 15


class TurnTaking:
    def __init__(
        self,
        state: State,
        conversation: Conversation,
        input_buffer: InputBuffer,
        interruptions: Interruptions,
        items: ItemCommands,
        dialect: Dialect,
    ) -> None:
        self.deciding = True
        """Whether speech may start or stop a turn. False while a takeover replays appends."""
        self.on_change: Callable[[], None] = lambda: None
        """Called for a change that needs a checkpoint, although it has no event."""
        self._turns = 0
        self._last_heard = (-1.0, 0.0)
        self._silence_needed: int | None = None
        """The end-of-turn model's verdict on the current pause. A takeover asks again."""
        self._state = state
        self._turn = state.turn
        self._conversation = conversation
        self._input_buffer = input_buffer
        self._interruptions = interruptions
        self._items = items
        self._dialect = dialect
        self._capabilities = dialect.capabilities

    @property
    def detection(self) -> TurnDetection | None:
        is_off = self._capabilities.handles_overlap or self._turn.hang_up
        return None if is_off else self._state.settings.turn_detection

    @property
    def needs_attention(self) -> bool:
        """Whether a frame may have made work for the command loop, although it gave no event."""
        turn = self._turn
        is_held = bool(turn.wants_answer and turn.answer_after)
        return is_held or bool(self._conversation.unjoined) or self.has_pause_to_judge

    # Commits

    def commit(self, *, respond: bool) -> Item:
        """Commit the buffer for the client or the adapter."""
        self._commit(Entry(item := self._new_item()))
        if respond:
            self._want_answer(item.id, detection=None)
        return item

    def commit_reported_turn(self, *, has_words: bool) -> str | None:
        """Commit a turn that the adapter has detected, and return its item's id."""
        if self._turn.buffer_bytes:
            return self.commit(respond=False).id
        # The adapter was behind, so the previous turn's item took this turn's audio too.
        item, self._turn.speech = self._new_item(), None
        if not has_words:
            return None
        self._announce(item, self._input_buffer.add_item(Entry(item)))
        return item.id

    def _new_item(self, *, is_idle: bool = False) -> Item:
        speech = self._turn.speech
        id = speech if speech and not self._conversation.entry(speech) else new_id("item")
        return Item(id=id, role="user", modality="audio", is_idle=is_idle)

    def _commit(self, entry: Entry) -> None:
        evicted = self._input_buffer.commit(entry)
        self._silence_needed = None
        if entry.hidden:
            self._dialect.emit(*(events.ItemDeleted(item_id=id) for id in evicted))
            return self.on_change()
        self._announce(entry.item, evicted)
        if self._turn.response is None:
            self._conversation.drop_old_speech()

    def _announce(self, item: Item, evicted: list[str]) -> None:
        previous = self._conversation.id_before(item.id)
        self._dialect.emit(events.InputCommitted(item_id=item.id, previous_item_id=previous))
        self._items.announce(item, evicted)
        self._turn.idle_since = self._turn.heard_seconds

    def _want_answer(self, item_id: str, detection: TurnDetection | None) -> None:
        turn = self._turn
        if self._capabilities.proactive or self._state.settings.transcribes_only or turn.hang_up:
            return
        if detection is None or detection.create_response:
            waits = detection is not None and not detection.interrupt_response
            turn.wants_answer, turn.was_detected = item_id, detection is not None
            turn.answer_waits, turn.answer_after = waits or not self._dialect.supersedes, 0

    def press_key(self, key: str) -> None:
        """Add a key press as a message. Its answer waits for more keys, unless the key is #."""
        turn, detection = self._turn, self._state.settings.turn_detection
        self._dialect.emit(events.KeyPressed(event=key, received_at=int(time.time())))
        if turn.hang_up or "text" not in self._capabilities.input_modalities:
            return
        if detection is None or detection.interrupt_response:
            self._interruptions.interrupt()
            self._dialect.emit(events.OutputCleared(response_id=None))
        item = Item(id=new_id("item"), role="user", modality="text", text=f"[Key pressed: {key}]")
        self._items.announce(item, self._input_buffer.add_item(Entry(item)))
        turn.idle_since = turn.heard_seconds
        if detection is None or detection.create_response:
            self._want_answer(item.id, detection=None)
            turn.answer_after = 0 if key == "#" else turn.heard_seconds + _KEY_GAP_SECONDS
            self._last_heard = (turn.heard_seconds, time.monotonic())

    # Detection

    def append_scored(self, scored: Scored, source: Source | None) -> None:
        detection, self._turns = self._state.settings.turn_detection, 0
        assert detection is not None
        for piece, windows in scored:
            self._add_piece(piece, windows, detection, source)
            if source is not None:
                source = Source(source.entry_id, source.command, source.start + len(piece.data))

    def _add_piece(
        self,
        audio: Audio,
        windows: Sequence[Window],
        detection: TurnDetection,
        source: Source | None,
    ) -> None:
        turn = self._turn
        if (
            self.deciding
            and turn.speech
            and not self._input_buffer.has_room_for(len(audio.data), audio.format)
        ):
            self._stop_speech(detection)
        self._input_buffer.append(audio, source)
        may_stop = self.deciding and self._turns < _MAX_TURNS_PER_APPEND
        for score, level in windows:
            threshold, missed_ms = detection.threshold, 0
            if turn.speech:
                threshold = max(threshold - _HYSTERESIS, threshold / 2)
            if level is not None:
                missed_ms = turn.background.take_missed_speech(level)
                score = turn.background.filter(score, level, threshold, turn.speech is not None)
            # `run_ms` measures silence during speech, and speech during silence.
            if not turn.speech:
                turn.run_ms = missed_ms or (turn.run_ms + WINDOW_MS if score > threshold else 0)
                if self.deciding and turn.run_ms >= _MIN_SPEECH_MS:
                    self._start_speech(detection, audio)
                continue
            if score >= threshold:
                turn.run_ms, self._silence_needed = 0, None
                turn.overlap_ms += WINDOW_MS if turn.overlap_ms else 0
            else:
                turn.run_ms += WINDOW_MS
            if turn.overlap_ms and self.deciding and self._overlap_interrupts():
                self._announce_speech(detection)
            if may_stop and turn.run_ms > self._max_silence(detection):
                return self._stop_speech(detection)
        if not turn.speech:
            if detection.idle_timeout_ms and may_stop:
                self._check_idle(detection, detection.idle_timeout_ms / 1000)
            if turn.buffer_seconds > _QUIET_SECONDS_KEPT + 1:
                self._input_buffer.keep_last(_QUIET_SECONDS_KEPT)

    def _max_silence(self, detection: TurnDetection) -> int:
        if detection.eagerness is None or self._turn.overlap_ms:
            return detection.silence_duration_ms
        needed = self._silence_needed
        return MAX_SILENCE_MS[detection.eagerness] if needed is None else needed

    def _start_speech(self, detection: TurnDetection, piece: Audio) -> None:
        turn, spoken_ms = self._turn, self._turn.run_ms
        self._input_buffer.keep_last(
            piece.seconds + (spoken_ms + detection.prefix_padding_ms) / 1000
        )
        turn.speech, turn.run_ms, self._silence_needed = new_id("item"), 0, None
        turn.speech_start_ms = round((turn.heard_seconds - turn.buffer_seconds) * 1000)
        may_wait = detection.interrupt_response and not self._capabilities.proactive
        if may_wait and self._interruptions.is_answering:
            turn.overlap_ms = spoken_ms
            return self.on_change()
        self._announce_speech(detection)

    def _announce_speech(self, detection: TurnDetection) -> None:
        turn = self._turn
        if self._conversation.overlaps():
            # This speech continues an overlap that still waits for its transcript.
            turn.overlap_ms = turn.overlap_ms or WINDOW_MS
            return self.accept_overlaps()
        turn.overlap_ms = 0
        self._tell_of_speech(turn.speech or "", turn.speech_start_ms, detection)

    def _tell_of_speech(self, item_id: str, start_ms: int, detection: TurnDetection) -> None:
        self._dialect.emit(events.SpeechStarted(item_id=item_id, audio_start_ms=start_ms))
        if detection.interrupt_response:
            self._interruptions.interrupt()

    def _stop_speech(self, detection: TurnDetection) -> None:
        turn, end_ms = self._turn, round(self._turn.heard_seconds * 1000)
        self._turns += 1
        turn.speech_ended = turn.heard_seconds - turn.run_ms / 1000
        if not turn.overlap_ms:
            self._dialect.emit(events.SpeechStopped(item_id=turn.speech or "", audio_end_ms=end_ms))
            self._commit(Entry(item := self._new_item()))
            self._want_answer(item.id, detection)
        elif self._capabilities.transcribes:
            span = (turn.speech_start_ms, end_ms)
            self._commit(Entry(self._new_item(), hidden=True, overlap=span))
        else:
            turn.forget_speech()
            self.on_change()

    # Overlaps

    def _overlap_interrupts(self) -> bool:
        enough = _INTERRUPTS_MS if self._capabilities.transcribes else _INTERRUPTS_UNTRANSCRIBED_MS
        return self._turn.overlap_ms >= enough or not self._interruptions.is_answering

    def accept_overlaps(self) -> None:
        """Show the hidden overlaps to the client as turns, followed by any speech in progress."""
        detection = self.detection or TurnDetection()
        for entry in self._conversation.overlaps():
            assert entry.overlap is not None
            id, (start_ms, end_ms) = entry.item.id, entry.overlap
            self._tell_of_speech(id, start_ms, detection)
            self._dialect.emit(events.SpeechStopped(item_id=id, audio_end_ms=end_ms))
            self._conversation.update(id, hidden=False, overlap=None)
            self._input_buffer.forward_item(entry.item)
            self._announce(entry.item, [])
            self._want_answer(id, detection)
        if self._turn.overlap_ms:
            self._announce_speech(detection)
        elif self._turn.speech:
            # The answer waits for the turn that is in progress.
            self._turn.wants_answer = None

    # Pauses

    @property
    def has_pause_to_judge(self) -> bool:
        turn = self._turn
        return bool(
            turn.speech
            and turn.run_ms >= PAUSE_MS
            and self._silence_needed is None
            and not turn.overlap_ms
            and (detection := self.detection)
            and detection.eagerness
        )

    def judge_pause(self, silence_needed: int) -> None:
        self._silence_needed, detection = silence_needed, self.detection
        if detection and self._turn.speech and self._turn.run_ms >= silence_needed:
            self._stop_speech(detection)

    def note_transcript(self, item: Item) -> None:
        """Hold the answer back if the turn ends in digits, which the model hears as complete."""
        turn, detection = self._turn, self.detection
        is_patient = detection and detection.eagerness not in (None, "high")
        if not (is_patient and turn.wants_answer == item.id):
            return
        unanswered = takewhile(lambda i: i.role == "user", reversed(self._conversation.finished))
        if ends_inside_number(" ".join(reversed([each.text for each in unanswered]))):
            turn.answer_after = turn.speech_ended + _NUMBER_GAP_SECONDS

    def seconds_to_wait_for_digits(self) -> float:
        """Return 0 if the answer need not wait, and else how long it may wait for more audio."""
        turn, now = self._turn, time.monotonic()
        is_unfinished = turn.speech or turn.heard_seconds < turn.answer_after
        may_wait = self.detection or not turn.was_detected
        if not (turn.wants_answer and turn.answer_after and is_unfinished and may_wait):
            return 0
        if self._last_heard[0] != turn.heard_seconds:
            self._last_heard = (turn.heard_seconds, now)
        # Without detection, no frame of audio wakes the command loop.
        longest = _NUMBER_TIMEOUT if self.detection else turn.answer_after - turn.heard_seconds
        timeout = _NUMBER_TIMEOUT if turn.was_detected else _KEY_GAP_SECONDS
        return max(min(self._last_heard[1] + timeout - now, longest), 0)

    def _check_idle(self, detection: TurnDetection, timeout: float) -> None:
        turn = self._turn
        since = max(turn.idle_since, self._state.position.playback_ends_heard)
        if turn.heard_seconds - since < timeout or turn.response or turn.wants_answer:
            return
        if self._conversation.open_calls():
            # A tool is running, so the silence is not the caller's.
            turn.idle_since = turn.heard_seconds
            return
        self._turns += 1
        self._input_buffer.keep_last(timeout)
        item, end_ms = self._new_item(is_idle=True), round(turn.heard_seconds * 1000)
        start_ms = round(since * 1000)
        self._dialect.emit(
            events.IdleTimeout(item_id=item.id, audio_start_ms=start_ms, audio_end_ms=end_ms)
        )
        self._commit(Entry(item, transcribed=True))
        self._want_answer(item.id, detection)
