"""Says what happened in a session as the duplex dialect's events."""

from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple, TypedDict

from stayline import (
    Audio,
    Capabilities,
    Item,
    ItemStatus,
    Modality,
    Role,
    Settings,
    StaylineError,
    events,
)
from workers.dialogue.state import OpenResponse

# Above the largest append, so that `echo` answers each with one delta.
_LARGEST_DELTA = 12 * 2**20


class Ending(NamedTuple):
    status: Literal["completed", "cancelled", "failed", "incomplete"]
    reason: str | None = None
    error: StaylineError | None = None


class _Scope(TypedDict):
    response_id: str
    item_id: str
    output_index: int
    content_index: int


class Renderer:
    def __init__(
        self,
        session_id: str,
        model: str,
        capabilities: Capabilities,
        emit: Callable[[events.ServerEvent], None],
    ) -> None:
        self.capabilities = capabilities
        self._session_id = session_id
        self._model = model
        self._emit = emit

    # The session

    def session(self, settings: Settings) -> events.SessionInfo:
        return events.SessionInfo(
            id=self._session_id,
            object="realtime.session",
            model=self._model,
            capabilities=self.capabilities,
            modalities=list(settings.modalities),
            instructions=settings.instructions,
            voice=settings.voice,
            temperature=settings.temperature,
            metadata=settings.metadata,
            input_audio_format=settings.input_format.encoding,
            output_audio_format=settings.output_format.encoding,
            sample_rate_hz=settings.input_format.sample_rate,
            audio=events.AudioConfig(
                input=events.StreamConfig(sample_rate_hz=settings.input_format.sample_rate),
                output=events.StreamConfig(sample_rate_hz=settings.output_format.sample_rate),
            ),
            extra_body=events.ExtraBody(auto_response=settings.auto_response),
        )

    def session_updated(self, settings: Settings) -> None:
        self._emit(events.SessionUpdated(session=self.session(settings)))

    def error(self, error: StaylineError, event_id: str | None = None) -> None:
        self._emit(events.Error(error=error.to_info(event_id)))

    def turn_event(self, name: str, epoch: int) -> None:
        self._emit(events.TurnEvent(session_id=self._session_id, event=name, epoch=epoch))

    def played(self, item_id: str, played_ms: int, committed_ms: int, epoch: int) -> None:
        playback = events.Playback(
            session_id=self._session_id,
            epoch=epoch,
            item_id=item_id,
            played_ms=played_ms,
            committed_ms=committed_ms,
        )
        self._emit(events.PlaybackAcknowledged(event=playback))

    # Input

    def committed(self, item: Item, previous_id: str | None) -> None:
        self._emit(events.InputCommitted(item_id=item.id, previous_item_id=previous_id))
        self.item_added(item, previous_id)

    def cleared(self) -> None:
        self._emit(events.InputCleared())

    def item_added(self, item: Item, previous_id: str | None) -> None:
        if item.modality == "audio":
            part = events.ItemPart(type="input_audio")
        else:
            kind = "output_text" if item.role == "assistant" else "input_text"
            part = events.ItemPart(type=kind, text=item.text)
        info = _item(item.id, item.role, item.status, [part])
        self._emit(events.ItemAdded(item=info, previous_item_id=previous_id))
        self._emit(events.ItemDone(item=info))

    def transcribed(self, item: Item) -> None:
        self._emit(events.InputTranscribed(item_id=item.id, content_index=0, transcript=item.text))

    # A response

    def listening(self, epoch: int) -> None:
        info = events.ResponseInfo(object="realtime.response", status="listening", output=[])
        self._emit(events.ResponseListen(session_id=self._session_id, epoch=epoch, response=info))

    def output_cleared(self, response_id: str | None) -> None:
        self._emit(events.OutputCleared(response_id=response_id))

    def response_created(self, response: OpenResponse, previous_id: str | None) -> None:
        item = _item(response.item_id, "assistant", "in_progress", [])
        self._emit(events.ResponseCreated(response_id=response.id, response=_response(response)))
        self._emit(events.ItemAdded(item=item, previous_item_id=previous_id))
        self._emit(events.OutputItemAdded(response_id=response.id, output_index=0, item=item))

    def content_added(self, response: OpenResponse, modality: Modality) -> None:
        scope = _scope(response, modality)
        self._emit(events.PartAdded(part=events.ItemPart(type=modality), **scope))
        if modality == "audio":
            self._emit(events.ResponseSpeak(**scope))

    def audio_delta(self, response: OpenResponse, audio: Audio, seconds_before: float) -> None:
        for start in range(0, len(audio.data), _LARGEST_DELTA):
            data = audio.data[start : start + _LARGEST_DELTA]
            seconds = seconds_before + audio.format.seconds(start + len(data))
            delta = events.AudioDelta(
                format=audio.format.encoding,
                sample_rate_hz=audio.format.sample_rate,
                metadata=events.DeltaMetadata(audio_duration_ms=round(seconds * 1000)),
                delta=data,
                **_scope(response, "audio"),
            )
            self._emit(delta)

    def transcript_delta(self, response: OpenResponse, text: str) -> None:
        self._emit(events.TranscriptDelta(delta=text, **_scope(response, "audio")))

    def text_delta(self, response: OpenResponse, text: str) -> None:
        self._emit(events.TextDelta(delta=text, **_scope(response, "text")))

    def response_done(self, response: OpenResponse, ending: Ending) -> None:
        for event in closing_events(response, ending):
            self._emit(event)


def closing_events(response: OpenResponse, ending: Ending) -> Iterator[events.ServerEvent]:
    content = []
    for modality in response.contents:
        scope = _scope(response, modality)
        if modality == "audio":
            yield events.AudioDone(**scope)
            yield events.TranscriptDone(transcript=response.transcript, **scope)
            words = {"transcript": response.transcript}
        else:
            yield events.TextDone(text=response.text, **scope)
            words = {"text": response.text}
        yield events.PartDone(part=events.ItemPart(type=modality, **words), **scope)
        content.append(events.ItemPart(type=f"output_{modality}", **words))
    completed = ending.status == "completed"
    item = _item(response.item_id, "assistant", "completed" if completed else "incomplete", content)
    yield events.OutputItemDone(response_id=response.id, output_index=0, item=item)
    yield events.ItemDone(item=item)
    info = _response(response)
    info.status, info.output = ending.status, [item]
    if not completed:
        error = ending.error.to_info() if ending.error else None
        info.status_details = events.StatusDetails(
            type=ending.status, reason=ending.reason, error=error
        )
    yield events.ResponseDone(response_id=response.id, response=info)


def _response(response: OpenResponse) -> events.ResponseInfo:
    return events.ResponseInfo(
        id=response.id,
        object="realtime.response",
        status="in_progress",
        output=[],
        metadata=response.metadata,
    )


def _item(
    id: str, role: Role, status: ItemStatus, content: list[events.ItemPart]
) -> events.ItemInfo:
    return events.ItemInfo(
        id=id, object="realtime.item", type="message", role=role, status=status, content=content
    )


def _scope(response: OpenResponse, modality: Modality) -> _Scope:
    return {
        "response_id": response.id,
        "item_id": response.item_id,
        "output_index": 0,
        "content_index": response.contents.index(modality),
    }
