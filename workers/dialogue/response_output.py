"""Turns a response's chunks into events and state, from `response.created` to `response.done`."""

from typing import Any

from msgspec.structs import replace

from stayline import (
    Audio,
    AudioFormat,
    Chunk,
    FunctionCall,
    Incomplete,
    InputTranscript,
    Item,
    Modality,
    Progress,
    Settings,
    StaylineError,
    Text,
    Usage,
    events,
)
from workers.audio.conversion import Converter
from workers.dialects import responses
from workers.dialects.dialect import Dialect
from workers.dialects.responses import Ending, scope
from workers.dialogue.conversation import Conversation
from workers.dialogue.input_buffer import InputBuffer
from workers.dialogue.playback_clock import add_unplayed, set_unplayed
from workers.state.playback import Mark
from workers.state.session_state import Entry, OpenResponse, ResponseRequest, State, Turn, new_id


def new_response(settings: Settings, **fields: Any) -> OpenResponse:
    return OpenResponse(id=new_id("resp"), modalities=settings.modalities, **fields)


def add_usage(total: OpenResponse | Turn, usage: Usage) -> None:
    total.usage = Usage(
        input_tokens=total.usage.input_tokens + usage.input_tokens,
        output_tokens=total.usage.output_tokens + usage.output_tokens,
    )


def ending_of(response: OpenResponse, settings: Settings) -> Ending:
    """Return how a response ends when its adapter has finished."""
    limit, reason = settings.max_output_tokens, response.cut_reason
    if limit is not None and response.usage.output_tokens >= limit:
        reason = reason or "max_output_tokens"
    return Ending("incomplete", reason) if reason else Ending("completed")


def call_item(call: FunctionCall) -> Item:
    call = replace(call, call_id=call.call_id or new_id("call"))
    return Item(id=new_id("item"), role="assistant", modality="text", call=call)


class ResponseOutput:
    def __init__(
        self, state: State, conversation: Conversation, input_buffer: InputBuffer, dialect: Dialect
    ) -> None:
        self._state = state
        self._turn = state.turn
        self._position = state.position
        self._conversation = conversation
        self._input_buffer = input_buffer
        self._dialect = dialect
        self._emit = dialect.emit
        self._converter = Converter()
        self._delta: events.AudioDelta | None = None
        self._delta_format: AudioFormat | None = None
        self._tracks_playback = not dialect.capabilities.proactive
        # A response's last events repeat its whole text, and a proactive response may never end.
        self._max_characters = 2**13 if dialect.capabilities.proactive else 2**17

    @property
    def progress(self) -> Progress | None:
        if (response := self._turn.response) is None:
            return None
        last = response.marks[-1] if response.marks else Mark(0, 0)
        return Progress(
            last_words=response.transcript[last.characters :],
            last_words_seconds=max(self._position.audio_seconds - last.ms / 1000, 0),
            audio_bytes=self._position.audio_bytes,
            transcript=response.transcript,
            text=response.text,
            calls=tuple(item.call for item in response.calls if item.call),
            usage=response.usage,
        )

    @property
    def settings(self) -> Settings:
        """The running response's settings if it has its own, and otherwise the session's."""
        return self._state.own_settings or self._state.settings

    def start(self, response: OpenResponse, own: Settings | None = None) -> None:
        """Start a response. Without `own` settings, it uses the session's."""
        defaults, turn = self._state.settings, self._turn
        if turn.response is not None and not self._dialect.supersedes:
            message = f"The conversation already has an active response: {turn.response.id}"
            raise StaylineError("response_already_active", message)
        self.cancel("superseded")
        turn.response = response
        self._state.own_settings = None if own == defaults else own
        if response.in_conversation:
            turn.wants_answer = turn.interrupted = None
            if turn.requests and response.words is None and not response.has_own_input:
                turn.requests = [each for each in turn.requests if each != ResponseRequest()]
        self._emit(responses.created(response))
        # This entry reserves the response's position, and stays hidden until there is content.
        answer = Item(id=response.item_id, role="assistant", modality="text", status="in_progress")
        self._add(Entry(answer, is_answer=True, hidden=True))

    def add(self, response: OpenResponse, chunk: Chunk, converted: Audio | None = None) -> None:
        """Add a chunk. `converted` is its audio in the client's format, if already converted."""
        self._input_buffer.mark_consumed()
        if isinstance(chunk, Audio) and "audio" in response.modalities:
            self._add_audio(response, chunk, converted)
        else:
            self._add_other(response, chunk)
        if len(response.transcript) + len(response.text) > self._max_characters:
            self.finish(Ending("incomplete", "max_output_tokens"))

    def _add_other(self, response: OpenResponse, chunk: Chunk) -> None:
        match chunk:
            case Audio(transcript=text) | Text(text=text):
                self._add_text(response, text)
            case InputTranscript():
                self._add_transcript(chunk)
            case FunctionCall():
                self._add_call(response, chunk)
            case Usage():
                add_usage(response, chunk)
            case Incomplete():
                response.cut_reason = chunk.reason

    def cancel(self, reason: str) -> None:
        if self._turn.response is not None:
            self._turn.epoch += 1
            # The client drops its audio too, unless it only wants the next answer sooner.
            if reason != "superseded":
                set_unplayed(self._state, 0)
            self.finish(Ending("cancelled", reason))

    def fail(self, error: StaylineError) -> None:
        self._dialect.response_failed(error)
        self.finish(Ending("failed", error.code, error))

    def complete(self, response: OpenResponse) -> None:
        self._send_audio(response, self._converter.flush())
        if not response.is_out_of_band:
            self._conversation.mark_answered(response.item_id)
        self.finish(ending_of(response, self.settings))

    def finish(self, ending: Ending) -> None:
        response = self._turn.response
        assert response is not None
        spoken = "audio" in response.contents
        self._conversation.update(
            response.item_id,
            modality="audio" if spoken else "text",
            text=response.transcript or response.text,
            status="completed" if ending.status == "completed" else "incomplete",
            marks=(*response.marks, self._mark(response)) if spoken else (),
        )
        self._emit(*responses.closing(response, ending))
        add_usage(self._turn, response.usage)
        self._conversation.drop_old_speech()
        self._input_buffer.skip_live(response.trigger)
        response.end_reason, self._turn.idle_since = ending.reason, self._turn.heard_seconds
        self._turn.response, self._state.own_settings, self._converter = None, None, Converter()
        self._state.history_ids, self._state.history_items = None, {}
        self._delta = None
        self._position.spoken_seconds += self._position.audio_seconds
        self._position.audio_bytes, self._position.audio_seconds = 0, 0

    def _mark(self, response: OpenResponse) -> Mark:
        return Mark(len(response.transcript), round(self._position.audio_seconds * 1000))

    def _add_audio(self, response: OpenResponse, audio: Audio, converted: Audio | None) -> None:
        self._position.audio_bytes += len(audio.data)
        pieces = self._converter.convert(converted or audio, self._state.settings.output_format)
        if audio.transcript:
            # Flush, or a takeover would lose the audio of words that count as spoken. Words without
            # audio may come in mid-sound, where a flush clicks, so that is done only if needed.
            if audio.data or self._dialect.capabilities.continues_responses:
                pieces += self._converter.flush()
            response.marks.append(self._mark(response))
            response.transcript += audio.transcript
            self._open_content(response, "audio")
            self._emit(events.TranscriptDelta(delta=audio.transcript, **scope(response, "audio")))
        self._send_audio(response, pieces)

    def _send_audio(self, response: OpenResponse, pieces: list[Audio]) -> None:
        for piece in pieces:
            data, format, size = piece.data, piece.format, self._dialect.max_delta_bytes
            if (delta := self._delta) is None or format != self._delta_format:
                self._open_content(response, "audio")
                delta = self._delta = responses.audio_delta(response, format)
                self._delta_format = format
            for start in range(0, len(data), size):
                delta.delta = data[start : start + size]
                self._position.audio_seconds += format.seconds(len(delta.delta))
                delta.metadata.audio_duration_ms = round(self._position.audio_seconds * 1000)
                self._dialect.write_event(delta)
            if self._tracks_playback or self._turn.hang_up:
                add_unplayed(self._state, piece.seconds)

    def _add_text(self, response: OpenResponse, text: str) -> None:
        if text:
            response.text += text
            self._open_content(response, "text")
            self._emit(events.TextDelta(delta=text, **scope(response, "text")))

    def _open_content(self, response: OpenResponse, modality: Modality) -> None:
        if modality in response.contents:
            return
        if not response.contents:
            response.message_index = len(response.calls)
            hidden = not response.in_conversation
            self._conversation.update(response.item_id, hidden=hidden, modality=modality)
            previous = self._conversation.id_before(response.item_id)
            self._emit(*responses.message_added(response, previous))
        response.contents.append(modality)
        part = scope(response, modality)
        self._emit(events.PartAdded(part=events.ItemPart(type=modality), **part))
        if modality == "audio":
            self._emit(events.ResponseSpeak(**part))

    def _add_call(self, response: OpenResponse, call: FunctionCall) -> None:
        response.calls.append(item := call_item(call))
        if response.in_conversation:
            self._add(Entry(item))
        self._emit(*responses.called(response, item, self._conversation.id_before(item.id)))

    def _add(self, entry: Entry) -> None:
        self._emit(*(events.ItemDeleted(item_id=id) for id in self._conversation.add(entry)))

    def _add_transcript(self, transcript: InputTranscript) -> None:
        # The item may have been deleted meanwhile.
        if self._conversation.get(transcript.item_id) is None:
            return
        item = self._conversation.update(transcript.item_id, text=transcript.text)
        is_wanted = self._dialect.wants_transcripts(self._state.settings)
        self._emit(responses.transcribed(item), private=not is_wanted)
