"""Input for the adapter: the uncommitted buffer, and the live queue of a proactive adapter."""

from collections import deque

from msgspec.structs import replace

from stayline import Audio, AudioFormat, Capabilities, Item, Modality, StaylineError
from workers.audio.conversion import Converter
from workers.dialogue.conversation import Conversation
from workers.state.input_history import Part, Source, Span
from workers.state.session_state import Entry, Snapshot, State

BUFFER_SECONDS = 300
_BUFFER_BYTES = 32 * 2**20
_MIN_FRAME_COST = 512
_MAX_FORMATS = 16
# If the adapter detects turns: the audio that is kept between turns, and the most of one turn.
_SECONDS_BEFORE_TURN, _SECONDS_OF_TURN = 2, 120
_LIVE_BYTES = 2**20
_LIVE_PARTS = 1024


class InputBuffer:
    def __init__(self, state: State, capabilities: Capabilities, conversation: Conversation):
        self.pending_input: deque[Audio | Item] = deque()
        """Input that has not been passed to `on_input` yet."""
        self._inputs = state.inputs
        self._turn = state.turn
        self._position = state.position
        self._modalities = capabilities.input_modalities
        self._proactive = capabilities.proactive
        self._detects_turns = capabilities.detects_turns
        self._format = capabilities.input_format
        self._conversation = conversation
        self._converter = Converter()
        self._formats: list[AudioFormat] = []
        self.has_on_input = True
        self._live: deque[tuple[int, Audio | Item, int]] = deque()
        self._live_bytes = 0
        self.live_is_full = False
        self._taken = 0
        if (after := state.turn.item_audio_after) is not None:
            state.inputs.hold(Span(after, state.turn.parts), in_pieces=True)

    # The buffer

    @property
    def buffer(self) -> Span:
        return Span(self._turn.buffer_after, self._turn.parts)

    def require(self, modality: Modality) -> None:
        if modality not in self._modalities:
            raise StaylineError("invalid_input_modality", f"This model takes no {modality} input")

    def has_room_for(self, size: int, format: AudioFormat, *, in_turns: bool = False) -> bool:
        """Return whether the audio fits. With `in_turns`, turn detection commits a full buffer."""
        turn, seconds = self._turn, format.seconds(size)
        # A proactive adapter reads audio as it arrives, so no audio is kept for a commit.
        if self._proactive or in_turns:
            return seconds <= BUFFER_SECONDS
        return (
            turn.buffer_bytes + max(size, _MIN_FRAME_COST) <= _BUFFER_BYTES
            and turn.buffer_seconds + seconds <= BUFFER_SECONDS
        )

    def check_room(self, size: int, format: AudioFormat, *, in_turns: bool = False) -> None:
        if not self.has_room_for(size, format, in_turns=in_turns):
            raise StaylineError(
                "input_audio_buffer_full",
                f"The buffer holds at most {BUFFER_SECONDS} s and 32 MiB: commit or clear it",
            )

    def append(self, audio: Audio, source: Source | None) -> None:
        turn, size, format, seconds = self._turn, len(audio.data), audio.format, audio.seconds
        cost = size if size > _MIN_FRAME_COST else _MIN_FRAME_COST
        if self._detects_turns:
            self._drop_old_audio()
        if not self._proactive or seconds > BUFFER_SECONDS:
            self.check_room(size, format)
            if not self._formats or self._formats[-1] is not format:
                self._note_format(format)
        turn.buffer_bytes += cost
        turn.buffer_seconds += seconds
        turn.heard_seconds += seconds
        turn.parts = number = turn.parts + 1
        self._inputs.add(part := Part(number, audio, None, None, source))
        if self._proactive or self.has_on_input:
            for frame in self._converter.convert(audio, self._format or format):
                self._queue(number, part, frame, len(frame.data), True)

    def _drop_old_audio(self) -> None:
        seconds = _SECONDS_OF_TURN if self._turn.speech else _SECONDS_BEFORE_TURN
        if self._turn.buffer_seconds > seconds + 0.5:
            self.keep_last(seconds)

    def _note_format(self, format: AudioFormat) -> None:
        if self._formats[-1:] != [format]:
            # Each change of format needs a new resampler, which is slow to create.
            if len(self._formats) >= _MAX_FORMATS:
                raise StaylineError(
                    "unsupported_audio_format", f"One turn has at most {_MAX_FORMATS} formats"
                )
            self._formats.append(format)

    def keep_last(self, seconds: float) -> None:
        """Drop whole frames from the start of the buffer, but keep at least `seconds` of audio."""
        turn = self._turn
        if self._proactive:
            turn.buffer_seconds = min(turn.buffer_seconds, seconds)
            return
        for part in self._inputs.parts(self.buffer):
            if part.audio is not None:
                if turn.buffer_seconds - part.audio.seconds < seconds:
                    return
                turn.buffer_after = part.number
                turn.buffer_bytes -= _cost(part.audio)
                turn.buffer_seconds -= part.audio.seconds

    def last_seconds(self, seconds: float) -> list[Audio]:
        """Return about the last `seconds` of the buffer's audio, as far as it is still kept."""
        frames = [part.audio for part in self._inputs.parts(self.buffer) if part.audio]
        kept: deque[Audio] = deque()
        while frames and seconds > 0:
            kept.appendleft(frames.pop())
            seconds -= kept[0].seconds
        return list(kept)

    def commit(self, entry: Entry) -> list[str]:
        """Make the buffer the entry's speech, and return the ids of any items that it evicted."""
        if not self._turn.buffer_bytes:
            raise StaylineError("input_audio_buffer_empty", "There is no audio to commit")
        evicted = self.add_item(entry if self._proactive else replace(entry, speech=self.buffer))
        self.clear()
        return evicted

    def add_item(self, entry: Entry, after: str | None = None) -> list[str]:
        evicted = self._conversation.add(entry, after)
        if not entry.hidden:
            self.forward_item(entry.item)
        return evicted

    def forward_item(self, item: Item) -> None:
        self._add(Part(self._turn.parts + 1, item=item))

    def add_item_audio(self, audio: Audio, *, is_first: bool) -> None:
        """Keep one piece of a large item's audio. The item itself arrives after the last piece."""
        if is_first:
            self.take_item_audio()
            self._turn.item_audio_after = self._turn.parts
        self._add(Part(self._turn.parts + 1, item_audio=audio))

    def take_item_audio(self) -> Span:
        """Return the span of a large item's audio, which is dropped unless an item holds it."""
        after, self._turn.item_audio_after = self._turn.item_audio_after, None
        span = Span(self._turn.parts if after is None else after, self._turn.parts)
        self._inputs.release(span, in_pieces=True)
        return span

    def clear(self) -> None:
        turn = self._turn
        turn.buffer_after, turn.buffer_bytes, turn.buffer_seconds = turn.parts, 0, 0
        turn.forget_speech()
        self._formats = []
        self._converter = Converter()

    # The live queue

    def peek_live(self) -> tuple[int, Audio | Item] | None:
        return self._live[0][:2] if self._live else None

    def take_live(self) -> Audio | Item | None:
        """Return the next live input, and mark the previous input as consumed."""
        if self._taken > self._position.consumed:
            self._position.consumed = self._taken
        if not self._live:
            return None
        self._taken, input, size = self._live.popleft()
        self._count_live(-size)
        return input if type(input) is Audio else self.refreshed(input)

    def refreshed(self, input: Audio | Item) -> Audio | Item:
        """Return an item's current version, because its speech may have been joined since."""
        return input if isinstance(input, Audio) else self._conversation.get(input.id) or input

    def mark_consumed(self) -> None:
        if self._taken > self._position.consumed:
            self._position.consumed = self._taken

    def skip_live(self, through: int) -> None:
        while self._live and self._live[0][0] <= through:
            self.take_live()
        self._taken = max(self._taken, through)
        self.mark_consumed()

    # Checkpoints

    @property
    def outstanding(self) -> Span:
        """The input that has not been consumed or committed yet."""
        return Span(self._position.consumed, self._turn.parts) if self._proactive else self.buffer

    def requeue(self, snapshot: Snapshot | None) -> None:
        """After a takeover, queue the outstanding input and any input that the snapshot lacks."""
        known = self.outstanding.after if snapshot is None else snapshot.parts
        span = Span(min(known, self.outstanding.after), self._turn.parts)
        for part in self._inputs.parts(span):
            # Without a snapshot, the adapter learns of every item from the conversation.
            is_new = part.number > known and (snapshot is not None or part.item is None)
            if self._detects_turns and part.audio is not None:
                is_new = part.number > self._turn.buffer_after
            self._forward(part, notify=is_new)

    def _add(self, part: Part) -> None:
        self._turn.parts = part.number
        self._inputs.add(part)
        self._forward(part, notify=True)

    def _forward(self, part: Part, *, notify: bool) -> None:
        if not self._proactive and not self.has_on_input:
            return
        if part.audio is not None:
            for frame in self._converter.convert(part.audio, self._format or part.audio.format):
                self._queue(part.number, part, frame, len(frame.data), notify)
        elif part.item is not None:
            for tail in self._converter.flush() if part.item.modality == "audio" else ():
                self._queue(part.number - 1, part, tail, len(tail.data), notify)
            self._queue(part.number, part, part.item, len(part.item.text), notify)

    def _queue(self, number: int, part: Part, input: Audio | Item, size: int, notify: bool) -> None:
        if notify and self.has_on_input:
            self.pending_input.append(input)
        if self._proactive and part.number > self._position.consumed:
            self._live.append((number, input, size))
            self._count_live(size)

    def _count_live(self, change: int) -> None:
        self._live_bytes += change
        self.live_is_full = self._live_bytes >= _LIVE_BYTES or len(self._live) >= _LIVE_PARTS


def _cost(frame: Audio) -> int:
    """Return a frame's size for the buffer's limit. Even a tiny frame has overhead."""
    return max(len(frame.data), _MIN_FRAME_COST)
