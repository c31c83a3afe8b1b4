"""A response from its `response.created` to its `response.done`."""

import secrets

from stayline import (
    Audio,
    Chunk,
    InputTranscript,
    Item,
    Modality,
    Progress,
    StaylineError,
    Text,
    events,
)
from workers.dialogue.conversation import Conversation
from workers.dialogue.conversion import Converter
from workers.dialogue.hearing import Hearing
from workers.dialogue.state import OpenResponse, State
from workers.duplex.renderer import Ending, Renderer
from workers.duplex.settings import choose_modalities

_NO_OVERRIDES = events.ResponseConfig()


class Speaking:
    def __init__(
        self, state: State, conversation: Conversation, hearing: Hearing, renderer: Renderer
    ) -> None:
        self._state = state
        self._turn = state.turn
        self._position = state.position
        self._conversation = conversation
        self._hearing = hearing
        self._renderer = renderer
        self._converter = Converter()

    @property
    def progress(self) -> Progress | None:
        if (response := self._turn.response) is None:
            return None
        return Progress(
            audio_bytes=self._position.audio_bytes,
            transcript=response.transcript,
            text=response.text,
        )

    def start(self, config: events.ResponseConfig | None = None, trigger: int = 0) -> None:
        config, modalities = config or _NO_OVERRIDES, self._state.settings.modalities
        if config.modalities is not None:
            modalities = choose_modalities(config.modalities, self._renderer.capabilities)
        self.cancel("superseded")
        self._turn.response = response = OpenResponse(
            id=f"resp_{secrets.token_hex(12)}",
            modalities=modalities,
            instructions=config.instructions,
            metadata=config.metadata,
            trigger=trigger,
        )
        previous = self._conversation.last_id
        self._conversation.add(
            Item(id=response.item_id, role="assistant", modality="text", status="in_progress")
        )
        self._renderer.response_created(response, previous)

    def add(self, response: OpenResponse, chunk: Chunk) -> None:
        """Raises, having changed nothing, at a chunk that cannot be sent."""
        check_chunk(chunk)
        self._hearing.settle()
        if isinstance(chunk, InputTranscript):
            self._transcribed(chunk)
        elif isinstance(chunk, Text):
            self._write(response, chunk.text)
        elif "audio" in response.modalities:
            self._speak(response, chunk)
        else:
            self._write(response, chunk.transcript)

    def cancel(self, reason: str) -> None:
        if self._turn.response is not None:
            self._turn.epoch += 1
            self.finish(Ending("cancelled", reason))

    def fail(self, error: StaylineError) -> None:
        self._renderer.error(error)
        self.finish(Ending("failed", error.code, error))

    def finish(self, ending: Ending) -> None:
        response = self._turn.response
        assert response is not None
        if ending.status == "completed":
            self._send_audio(response, self._converter.flush())
            self._conversation.mark_answered(response.item_id)
        self._conversation.update(
            response.item_id,
            modality="audio" if "audio" in response.contents else "text",
            text=response.transcript or response.text,
            status="completed" if ending.status == "completed" else "incomplete",
        )
        self._renderer.response_done(response, ending)
        self._conversation.drop_old_speech()
        self._hearing.skip_live(response.trigger)
        response.end_reason = ending.reason
        self._turn.response, self._converter = None, Converter()
        self._position.audio_bytes, self._position.audio_seconds = 0, 0

    def _speak(self, response: OpenResponse, audio: Audio) -> None:
        self._position.audio_bytes += len(audio.data)
        pieces = self._converter.convert(audio, self._state.settings.output_format)
        if audio.transcript:
            # None of the words may stay behind in the resampler, where a takeover would lose them.
            pieces += self._converter.flush()
            response.transcript += audio.transcript
            self._open_content(response, "audio")
            self._renderer.transcript_delta(response, audio.transcript)
        self._send_audio(response, pieces)

    def _send_audio(self, response: OpenResponse, pieces: list[Audio]) -> None:
        for piece in pieces:
            self._open_content(response, "audio")
            self._renderer.audio_delta(response, piece, self._position.audio_seconds)
            self._position.audio_seconds += piece.seconds

    def _write(self, response: OpenResponse, text: str) -> None:
        if text:
            response.text += text
            self._open_content(response, "text")
            self._renderer.text_delta(response, text)

    def _open_content(self, response: OpenResponse, modality: Modality) -> None:
        if modality not in response.contents:
            response.contents.append(modality)
            self._renderer.content_added(response, modality)

    def _transcribed(self, transcript: InputTranscript) -> None:
        # The item may have been pushed out of the conversation meanwhile.
        if self._conversation.get(transcript.item_id) is not None:
            self._renderer.transcribed(
                self._conversation.update(transcript.item_id, text=transcript.text)
            )


def check_chunk(chunk: object) -> None:
    """Types are not enforced on an adapter, and a bad chunk must fail only its own response."""
    if isinstance(chunk, Audio):
        if not isinstance(chunk.data, bytes):
            raise TypeError(f"Audio.data must be bytes, not {type(chunk.data).__name__}")
        if len(chunk.data) % chunk.format.sample_width:
            raise ValueError(
                f"{len(chunk.data)} bytes are not whole {chunk.format.encoding} samples"
            )
        text = chunk.transcript
    elif isinstance(chunk, Text | InputTranscript):
        text = chunk.text
    else:
        raise TypeError(
            f"respond yields Audio, Text or InputTranscript, not {type(chunk).__name__}"
        )
    if not isinstance(text, str):
        raise TypeError(f"A chunk's text must be str, not {type(text).__name__}")
    text.encode()
