"""Events that a client receives."""

from typing import Any

import msgspec
from msgspec import Struct

from stayline._audio import Encoding
from stayline._errors import ErrorInfo
from stayline.events._objects import (
    DeltaMetadata,
    DurationUsage,
    ItemInfo,
    ItemPart,
    Playback,
    ResponseInfo,
    SessionInfo,
)


class ServerEvent(Struct, tag_field="type", kw_only=True, omit_defaults=True):
    server_event_seq: int | None = None
    """The event's sequence number in the events log. Events about the socket have no number."""
    event_id: str = ""


class Error(ServerEvent, tag="error", kw_only=True):
    """A command was rejected or an operation failed. If the session is open, it continues."""

    error: ErrorInfo


# Events about the socket. The gateway sends them, and they are not stored or replayed.


class SessionCreated(ServerEvent, tag="session.created", kw_only=True):
    """A worker has accepted the new session. Keep `resume_token` to resume the session."""

    session: SessionInfo
    resume_token: str
    attachment_generation: int
    max_event_size: int | None = None
    binary_audio: bool = False


class SessionResumed(ServerEvent, tag="session.resumed", kw_only=True):
    """The session continues on this socket, with a new `resume_token`."""

    session_id: str
    session: SessionInfo
    resume_token: str
    attachment_generation: int
    last_received_client_event_seq: int
    """The number of the last input that the server stored. Resend all later input."""
    max_event_size: int | None = None
    binary_audio: bool = False


class SessionReplaced(ServerEvent, tag="session.replaced", kw_only=True):
    """Another socket has resumed the session, so this socket will be closed."""

    session_id: str
    attachment_generation: int


class ResyncRequired(ServerEvent, tag="session.resync_required", kw_only=True):
    """The resume failed, because the events that the client missed are no longer stored."""

    session_id: str
    reason: str


class HeartbeatAck(ServerEvent, tag="session.heartbeat_ack", kw_only=True):
    """The reply to `SessionHeartbeat`."""

    session_id: str


class InputAck(ServerEvent, tag="session.input_ack", kw_only=True):
    """Redis has stored all input up to `client_event_seq`."""

    client_event_seq: int


# Events about the session.


class SessionUpdated(ServerEvent, tag="session.updated", kw_only=True):
    """The reply to `SessionUpdate`, with the settings that now apply."""

    session: SessionInfo


class SessionClosed(ServerEvent, tag="session.closed", kw_only=True):
    """The session has ended, for `reason`. This is its last event."""

    session_id: str
    reason: str
    retryable: bool = False
    """Whether a new session is likely to work."""


class SessionExpired(SessionClosed, tag="session.expired", kw_only=True):
    """The session has ended because it was idle, disconnected or open for too long."""


class TurnEvent(ServerEvent, tag="turn.event", kw_only=True):
    """The reply to `TurnSignal`. It is not sent for an interruption, such as `barge_in`."""

    session_id: str
    event: str
    epoch: int


class PlaybackAcknowledged(ServerEvent, tag="playback.acknowledged", kw_only=True):
    """The reply to `PlaybackAck`."""

    event: Playback


# Events about input and the conversation.


class SpeechStarted(ServerEvent, tag="input_audio_buffer.speech_started", kw_only=True):
    """The user has started to speak. Stop playback and discard the unplayed audio."""

    item_id: str
    audio_start_ms: int


class SpeechStopped(ServerEvent, tag="input_audio_buffer.speech_stopped", kw_only=True):
    """Turn detection has found the end of the user's speech. `InputCommitted` follows."""

    item_id: str
    audio_end_ms: int


class IdleTimeout(ServerEvent, tag="input_audio_buffer.timeout_triggered", kw_only=True):
    """Both sides were silent for `idle_timeout_ms`. `InputCommitted` follows, for the silence."""

    item_id: str
    audio_start_ms: int
    audio_end_ms: int


class InputCommitted(ServerEvent, tag="input_audio_buffer.committed", kw_only=True):
    """The buffered audio has become the user item `item_id`."""

    item_id: str
    previous_item_id: str | None


class InputCleared(ServerEvent, tag="input_audio_buffer.cleared", kw_only=True):
    """The reply to `InputClear`."""


class KeyPressed(ServerEvent, tag="input_audio_buffer.dtmf_event_received", kw_only=True):
    """The caller has pressed the key `event` of a phone, at the Unix time `received_at`."""

    event: str
    received_at: int


class InputTranscribed(
    ServerEvent, tag="conversation.item.input_audio_transcription.completed", kw_only=True
):
    """The transcript of the user's speech in the item `item_id`."""

    item_id: str
    content_index: int
    transcript: str
    usage: DurationUsage


class InputTranscriptDelta(
    ServerEvent, tag="conversation.item.input_audio_transcription.delta", kw_only=True
):
    """The next words of a transcript. `InputTranscribed` has the final text."""

    item_id: str
    content_index: int
    delta: str


class InputTranscriptionFailed(
    ServerEvent, tag="conversation.item.input_audio_transcription.failed", kw_only=True
):
    """The user's speech in the item `item_id` could not be transcribed. The session continues."""

    item_id: str
    content_index: int
    error: ErrorInfo


class ItemAdded(ServerEvent, tag="conversation.item.added", kw_only=True):
    """An item was added to the conversation. Its content may not be complete yet."""

    item: ItemInfo
    previous_item_id: str | None


class ItemDone(ServerEvent, tag="conversation.item.done", kw_only=True):
    """An item has its final content and status."""

    item: ItemInfo


class ItemRetrieved(ServerEvent, tag="conversation.item.retrieved", kw_only=True):
    """The reply to `ItemRetrieve`."""

    item: ItemInfo


class ItemDeleted(ServerEvent, tag="conversation.item.deleted", kw_only=True):
    """An item was removed, by `ItemDelete` or because the conversation was full."""

    item_id: str


class ItemTruncated(ServerEvent, tag="conversation.item.truncated", kw_only=True):
    """The reply to `ItemTruncate`."""

    item_id: str
    content_index: int
    audio_end_ms: int


# Events about a response.


class ResponseCreated(ServerEvent, tag="response.created", kw_only=True):
    response_id: str
    response: ResponseInfo


class ResponseDone(ServerEvent, tag="response.done", kw_only=True):
    """A response has ended. `response.status` says whether it completed."""

    response_id: str
    response: ResponseInfo


class ResponseListen(ServerEvent, tag="response.listen", kw_only=True):
    """The user's turn ended with a request for a response, but the model chose not to respond."""

    session_id: str
    epoch: int
    response: ResponseInfo


class OutputCleared(ServerEvent, tag="output_audio_buffer.cleared", kw_only=True):
    """The reply to `OutputClear`."""

    response_id: str | None


class OutputItemAdded(ServerEvent, tag="response.output_item.added", kw_only=True):
    """A response has started a message or a function call."""

    response_id: str
    output_index: int
    item: ItemInfo


class OutputItemDone(ServerEvent, tag="response.output_item.done", kw_only=True):
    """A response has finished a message or a function call."""

    response_id: str
    output_index: int
    item: ItemInfo


class ArgumentsDelta(ServerEvent, tag="response.function_call_arguments.delta", kw_only=True):
    """The next piece of a function call's JSON arguments."""

    response_id: str
    item_id: str
    output_index: int
    call_id: str
    delta: str


class ArgumentsDone(ServerEvent, tag="response.function_call_arguments.done", kw_only=True):
    """A complete function call. Run the tool, then reply with `Call.send_tool_output`."""

    response_id: str
    item_id: str
    output_index: int
    call_id: str
    name: str
    arguments: str


class _PartEvent(ServerEvent, kw_only=True):
    response_id: str
    item_id: str
    output_index: int
    content_index: int


class PartAdded(_PartEvent, tag="response.content_part.added", kw_only=True):
    """A response has started the audio part or the text part of its message."""

    part: ItemPart


class PartDone(_PartEvent, tag="response.content_part.done", kw_only=True):
    """A response has finished the audio part or the text part of its message."""

    part: ItemPart


class ResponseSpeak(_PartEvent, tag="response.speak", kw_only=True):
    """The model has started to speak. `AudioDelta` events follow."""


class AudioDelta(_PartEvent, tag="response.output_audio.delta", kw_only=True):
    """The next piece of a response's audio. `delta` holds the samples, not base64."""

    format: Encoding
    sample_rate_hz: int
    metadata: DeltaMetadata
    delta: bytes


class AudioDone(_PartEvent, tag="response.output_audio.done", kw_only=True):
    """A response has no more audio."""


class TranscriptDelta(_PartEvent, tag="response.output_audio_transcript.delta", kw_only=True):
    """The next words of the transcript of a response's audio."""

    delta: str


class TranscriptDone(_PartEvent, tag="response.output_audio_transcript.done", kw_only=True):
    transcript: str


class TextDelta(_PartEvent, tag="response.output_text.delta", kw_only=True):
    delta: str


class TextDone(_PartEvent, tag="response.output_text.done", kw_only=True):
    text: str


class UnknownEvent(ServerEvent, kw_only=True):
    """An event from a newer server that this release cannot parse. `fields` holds its JSON."""

    fields: dict[str, Any]


def _event_union() -> object:
    union: object = SessionExpired
    for kind in (*ServerEvent.__subclasses__(), *_PartEvent.__subclasses__()):
        if kind not in (_PartEvent, UnknownEvent):
            union = kind | union
    return union


_decoder: msgspec.json.Decoder[ServerEvent] = msgspec.json.Decoder(_event_union())


def decode_server_event(text: str | bytes) -> ServerEvent:
    """Parse one server event.

    An event of an unknown type or shape becomes an `UnknownEvent` with the same sequence number.
    """
    try:
        return _decoder.decode(text)
    except msgspec.ValidationError:
        fields = msgspec.json.decode(text, type=dict[str, Any])
        return UnknownEvent(fields=fields, server_event_seq=fields.get("server_event_seq"))
