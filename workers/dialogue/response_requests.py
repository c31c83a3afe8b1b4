"""Handles `response.create`, including responses that are out of band.

A text response with `conversation: "none"` runs in parallel with the others. Its output is sent
when it is complete, so after a takeover it can simply run again.
"""

from collections.abc import Mapping, Sequence
from functools import partial

from msgspec import Raw
from msgspec.structs import replace

from stayline import (
    Audio,
    Chunk,
    FunctionCall,
    Incomplete,
    Item,
    StaylineError,
    Text,
    Usage,
    events,
)
from workers.dialects import responses
from workers.dialects.dialect import Dialect
from workers.dialects.responses import Ending, scope
from workers.dialogue import optional_settings, settings
from workers.dialogue.conversation import Conversation
from workers.dialogue.item_commands import ItemCommands
from workers.dialogue.response_output import (
    ResponseOutput,
    add_usage,
    call_item,
    ending_of,
    new_response,
)
from workers.state.session_state import OpenResponse, ParallelResponse, State

_MAX_PARALLEL = 4


class ResponseRequests:
    def __init__(
        self,
        state: State,
        conversation: Conversation,
        output: ResponseOutput,
        items: ItemCommands,
        dialect: Dialect,
    ) -> None:
        self._state = state
        self._conversation = conversation
        self._output = output
        self._items = items
        self._dialect = dialect

    def create(
        self, config: events.ResponseConfig, unknown: Mapping[str, Raw], backend: str | None
    ) -> None:
        state, dialect = self._state, self._dialect
        if state.turn.hang_up:
            raise StaylineError("session_closed", "The agent is hanging up")
        if state.settings.transcribes_only:
            raise StaylineError("unsupported_parameter", "A transcription session has no responses")
        own = settings.with_response_fields(state.settings, config, dialect.capabilities)
        own = optional_settings.with_extra(own, unknown, dialect)
        if not backend and (violated := settings.violated(state.turn.locked, state.settings, own)):
            raise settings.lock_error(violated)
        response = new_response(
            own,
            metadata=config.metadata,
            in_conversation=config.conversation != "none",
            has_own_input=config.input is not None,
        )
        if response.is_out_of_band and not dialect.capabilities.out_of_band:
            message = (
                "This model answers only the conversation: leave out `conversation` and `input`"
            )
            raise StaylineError("unsupported_parameter", message)
        read = partial(self._items.read_input, backend=backend)
        input = None if config.input is None else tuple(map(read, config.input))
        optional_settings.warn_if_ignored(own, unknown, dialect, state.turn)
        if not response.in_conversation and "audio" not in own.modalities:
            whole = tuple(item.id for item in self._conversation.finished)
            history = whole if input is None else input
            return self._start_parallel(ParallelResponse(response, own, history))
        self._output.start(response, own)
        if input is not None:
            ids = (item if isinstance(item, str) else item.id for item in input)
            state.history_ids = (*ids, response.item_id)
            state.history_items = {item.id: item for item in input if isinstance(item, Item)}

    def _start_parallel(self, parallel: ParallelResponse) -> None:
        if len(self._state.parallel) >= _MAX_PARALLEL:
            message = f"At most {_MAX_PARALLEL} responses can run outside the conversation"
            raise StaylineError("response_already_active", message)
        self._state.parallel[parallel.response.id] = parallel
        self._emit(responses.created(parallel.response))

    def history_of(self, parallel: ParallelResponse) -> tuple[Item, ...]:
        get = self._conversation.get
        return tuple(filter(None, (get(i) if isinstance(i, str) else i for i in parallel.history)))

    def complete_parallel(self, response_id: str, chunks: Sequence[Chunk]) -> None:
        parallel = self._state.parallel.pop(response_id)
        response, emit = replace(parallel.response, calls=[], contents=[]), self._emit
        for chunk in chunks:
            match chunk:
                case Audio(transcript=text) | Text(text=text):
                    response.text += text
                case Usage():
                    add_usage(response, chunk)
                case Incomplete():
                    response.cut_reason = chunk.reason
        if response.text:
            self._send_text(response)
        for call in (chunk for chunk in chunks if isinstance(chunk, FunctionCall)):
            response.calls.append(item := call_item(call))
            emit(*responses.called(response, item, None))
        add_usage(self._state.turn, response.usage)
        emit(*responses.closing(response, ending_of(response, parallel.settings)))

    def _send_text(self, response: OpenResponse) -> None:
        response.contents.append("text")
        self._emit(
            *responses.message_added(response, None),
            events.PartAdded(part=events.ItemPart(type="text"), **scope(response, "text")),
            events.TextDelta(delta=response.text, **scope(response, "text")),
        )

    def end_parallel(self, response_id: str, ending: Ending) -> None:
        response = self._state.parallel.pop(response_id).response
        response.end_reason = ending.reason
        self._emit(*responses.closing(response, ending))

    def _emit(self, *parallel_events: events.ServerEvent) -> None:
        # If the caller is untrusted, only a backend can have asked for a parallel response.
        self._dialect.emit(*parallel_events, private=self._dialect.is_restricted)
