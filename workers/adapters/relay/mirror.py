"""Keeps an upstream session's conversation the same as ours. A new one starts empty."""

import asyncio
import base64
import secrets
from collections import deque
from collections.abc import AsyncGenerator, Sequence
from typing import Any, NamedTuple

from stayline import (
    Audio,
    AudioFormat,
    Chunk,
    FunctionCall,
    InputTranscript,
    Item,
    Settings,
    StaylineError,
    Text,
    Usage,
)
from workers.adapters.relay.upstream import OPTIONAL, Address, Lost, Upstream
from workers.adapters.relay.wire import FORMAT, Details, Event, Terms, in_words

_APPEND_SECONDS = 1.0
_OWN_LIMITS = ("max_output_tokens", "content_filter")


class _Known(NamedTuple):
    key: str
    text: str | None
    """`None` for speech, whose words are the upstream's own."""
    ids: list[str]


def _key(item: Item) -> str:
    """The runtime names a call's item, so only its `call_id` is known beforehand."""
    return item.call.call_id if item.call else item.id


class Mirror:
    def __init__(self, upstream: Upstream, terms: Terms) -> None:
        self.upstream = upstream
        self.is_responding = False
        self._terms = terms
        self._session: dict[str, Any] = {}
        self._known: list[_Known] = []
        self._committing: deque[_Known] = deque()
        self._transcripts: list[InputTranscript] = []

    @classmethod
    async def open(cls, address: Address, terms: Terms, settings: Settings) -> "Mirror":
        mirror = cls(Upstream(address, await address.dial()), terms)
        try:
            await mirror.configure(settings)
        except BaseException:
            await asyncio.shield(mirror.upstream.close())
            raise
        return mirror

    async def configure(self, settings: Settings, *, wait: bool = True) -> None:
        old, self._session = self._session, self._terms.session(settings)
        changes = {
            name: v for name, v in self._session.items() if name not in old or old[name] != v
        }
        if not changes:
            return
        if self._terms.dialect == "ga":
            changes["type"] = "realtime"
        await self.upstream.send("session.update", session=changes, **_optional(not wait))
        try:
            while wait and (await self._next()).type != "session.updated":
                pass
        except Lost as lost:
            # Some settings, such as the voice, can be chosen only at the start.
            lost.passing |= bool(old)
            raise

    async def catch_up(self, history: Sequence[Item]) -> None:
        """Delete what is gone or has changed, with all that follows it, and add the rest."""
        wanted = [item for item in history if item.text or item.audio or item.call or item.call_id]
        keys = {_key(item) for item in history}
        kept, same = [known for known in self._known if known.key in keys], 0
        wanted_keys = {_key(item) for item in wanted} | {known.key for known in kept}
        items = [item for item in history if _key(item) in wanted_keys]
        for known, item in zip(kept, items, strict=False):
            if known.key != _key(item) or known.text not in (None, item.text):
                break
            same += 1
        stale = [id for known in self._known if known not in kept[:same] for id in known.ids]
        self._known = kept[:same]
        for id in stale:
            await self.upstream.send("conversation.item.delete", item_id=id, event_id=OPTIONAL)
        for item in items[same:]:
            await self.add(item)
        while self._committing:
            await self._next()

    def knows(self, item: Item) -> bool:
        return any(known.key == _key(item) for known in self._known)

    async def add(self, item: Item) -> None:
        if item.audio is not None:
            await self.append(item.audio)
            await self.commit(item, respond=False)
        elif item.text or item.call or item.call_id:
            id = f"item_{secrets.token_hex(12)}"
            self._known.append(_Known(_key(item), item.text, [id]))
            # A model that only listens still serves a call whose past it will not read.
            fields = {"item": in_words(item, id), **_optional(self._terms.live)}
            await self.upstream.send("conversation.item.create", **fields)

    async def append(self, audio: Audio) -> None:
        for frame in audio.frames(_APPEND_SECONDS):
            await self.upstream.send("input_audio_buffer.append", audio=frame)

    async def commit(self, item: Item, *, respond: bool) -> None:
        self._known.append(known := _Known(item.id, None, []))
        self._committing.append(known)
        is_duplex, fields = self._terms.dialect == "duplex", _optional(self._terms.live)
        asking = {"response_create": respond} if is_duplex else {}
        await self.upstream.send("input_audio_buffer.commit", **fields, **asking)
        if respond and not is_duplex:
            await self.ask()

    async def ask(self) -> None:
        self.is_responding |= not self._terms.live
        await self.upstream.send("response.create", **_optional(self._terms.live))

    async def let_finish(self) -> None:
        """Read to the end of a response that was cancelled. What it left is deleted later."""
        while self.is_responding:
            if (event := await self._next()).type == "response.done":
                self._known.append(_Known("", "", [out.id for out in event.response.output or ()]))

    async def answer(self, item_id: str) -> AsyncGenerator[Chunk]:
        """The upstream's next response, which our conversation has as that item."""
        said = unspoken = ""
        while True:
            while self._transcripts:
                yield self._transcripts.pop(0)
            event = await self._next(patiently=self._terms.live)
            match event.type.replace("output_", "").removeprefix("response."):
                case "audio.delta":
                    yield _audio(event, unspoken)
                    unspoken = ""
                case "audio_transcript.delta":
                    said, unspoken = said + event.delta, unspoken + event.delta
                case "text.delta":
                    said += event.delta
                    yield Text(event.delta)
                case "item.done" if event.item and event.item.type == "function_call":
                    call = event.item
                    yield FunctionCall(call.name or "", call.arguments or "{}", call.call_id or "")
                case "done":
                    break
                case "listen" if event.response_id:
                    break
        details = event.response.status_details or Details()
        if event.response.status == "incomplete" and details.reason not in _OWN_LIMITS:
            raise Lost("cut its answer short")
        self._remember(event, item_id, said)
        if unspoken:
            yield Audio(b"", FORMAT, unspoken)
        if (usage := event.response.usage) is not None:
            yield Usage(input_tokens=usage.input_tokens, output_tokens=usage.output_tokens)
        if event.response.status == "failed":
            cause = details.error and details.error.message
            raise StaylineError("upstream_error", f"The upstream's response failed: {cause}")

    def _remember(self, done: Event, item_id: str, said: str) -> None:
        outputs = done.response.output or []
        messages = [output.id for output in outputs if output.call_id is None]
        self._known.append(_Known(item_id, said, messages))
        self._known += [_Known(out.call_id, None, [out.id]) for out in outputs if out.call_id]

    async def _next(self, *, patiently: bool = False) -> Event:
        event = await self.upstream.next(patiently=patiently)
        if event.type == "response.created":
            self.is_responding = True
        elif event.type == "response.done" or (
            event.type == "response.listen" and event.response_id
        ):
            self.is_responding = False
        elif event.type == "input_audio_buffer.committed" and self._committing and event.item_id:
            self._committing.popleft().ids.append(event.item_id)
        elif event.type.endswith("input_audio_transcription.completed") and event.transcript:
            ours = [known.key for known in self._known if event.item_id in known.ids]
            self._transcripts += [InputTranscript(key, event.transcript) for key in ours]
        return event


def _optional(is_optional: bool) -> dict[str, Any]:
    return {"event_id": OPTIONAL} if is_optional else {}


def _audio(event: Event, transcript: str) -> Audio:
    format = AudioFormat(event.format or "pcm16", event.sample_rate_hz or FORMAT.sample_rate)
    return Audio(base64.b64decode(event.delta), format, transcript)
