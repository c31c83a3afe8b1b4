"""Removes what an untrusted caller must not see: instructions, tools, tool calls and metadata."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from stayline import Settings, Transcription, events

_ITEM_EVENTS = (events.ItemAdded, events.ItemDone, events.OutputItemAdded, events.OutputItemDone)
# LiveKit recognises the response that it has asked for by this key.
_SHOWN_METADATA = "client_event_id"


def redacted_settings(settings: Settings) -> Settings:
    return replace(
        settings,
        instructions="",
        metadata={},
        tools=(),
        tool_choice="auto",
        required_tool=None,
        transcription=settings.transcription and Transcription(),
    )


def redacted(all_events: Iterable[events.ServerEvent]) -> Iterator[events.ServerEvent]:
    for event in all_events:
        if isinstance(event, events.ResponseCreated | events.ResponseDone):
            yield replace(event, response=_redacted_response(event.response))
        elif isinstance(event, _ITEM_EVENTS):
            if _is_shown(event.item):
                yield _first_output(event)
        elif not isinstance(event, events.ArgumentsDelta | events.ArgumentsDone):
            yield _first_output(event)


def _is_shown(item: events.ItemInfo) -> bool:
    return item.role in ("user", "assistant")


def _first_output(event: events.ServerEvent) -> events.ServerEvent:
    """Without the tool calls, a response's message is its first output."""
    return replace(event, output_index=0) if getattr(event, "output_index", 0) else event


def _redacted_response(response: events.ResponseInfo) -> events.ResponseInfo:
    shown = (response.metadata or {}).get(_SHOWN_METADATA)
    return replace(
        response,
        output=list(filter(_is_shown, response.output)),
        metadata=None if shown is None else {_SHOWN_METADATA: shown},
    )
