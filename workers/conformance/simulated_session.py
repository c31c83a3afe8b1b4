"""Simulates one session, calling an adapter's hooks in the same order as the runtime."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

from msgspec.structs import replace

from stayline import (
    Adapter,
    Audio,
    Chunk,
    CloseContext,
    FunctionCall,
    InputContext,
    InputTranscript,
    Item,
    Pool,
    Progress,
    ResponseContext,
    SessionContext,
    Settings,
    StaylineError,
    Text,
    TranscriptionContext,
    Usage,
)
from workers.audio.conversion import join
from workers.dialogue.adapter_actions import (
    check_reason,
    check_reports_speech,
    checked_item,
    checked_request,
)
from workers.dialogue.chunks import check_chunk, plain_text
from workers.state.session_state import ResponseRequest

_FRAME_SECONDS = 0.1
_NO_REQUEST = ResponseRequest()


def progress_of(chunks: Sequence[Chunk]) -> Progress:
    sounds = [chunk for chunk in chunks if isinstance(chunk, Audio)]
    calls = [chunk for chunk in chunks if isinstance(chunk, FunctionCall)]
    usages = [chunk for chunk in chunks if isinstance(chunk, Usage)]
    last = max((n for n, sound in enumerate(sounds) if sound.transcript), default=0)
    return Progress(
        last_words="".join(sound.transcript for sound in sounds[last:]),
        last_words_seconds=sum(sound.seconds for sound in sounds[last:]),
        audio_bytes=sum(len(sound.data) for sound in sounds),
        transcript="".join(sound.transcript for sound in sounds),
        text="".join(chunk.text for chunk in chunks if isinstance(chunk, Text)),
        calls=tuple(
            replace(call, call_id=call.call_id or f"call_check_{n}") for n, call in enumerate(calls)
        ),
        usage=Usage(
            input_tokens=sum(usage.input_tokens for usage in usages),
            output_tokens=sum(usage.output_tokens for usage in usages),
        ),
    )


def has_output(chunks: Sequence[Chunk]) -> bool:
    """Whether the client would have received any audio, text or tool call."""
    return replace(progress_of(chunks), usage=Usage()) != Progress()


class SimulatedSession:
    model = "check"

    def __init__(self, adapter: Adapter, speech: Audio) -> None:
        self.id = f"sess_0_{secrets.token_hex(12)}"
        self.state: Any = None
        self.settings = Settings(modalities=adapter.capabilities.output_modalities)
        self.conversation: list[Item] = []
        self.response_id = self.request_id = ""
        self.requests: list[ResponseRequest] = []
        """The responses that the adapter has asked for on this worker."""
        self.added: list[Item] = []
        self._once: set[str] = set()
        self._adapter = adapter
        self._speech = join([speech], adapter.capabilities.input_format)
        self._live: list[Audio | Item] = []

    def pool(self, name: str, *, sticky: bool = False, timeout: float = 5) -> Pool:
        message = f"check-adapter runs no fleet, so it cannot check an adapter that uses {name!r}"
        raise StaylineError("pool_unavailable", message)

    def create_response(
        self, *, text: str | None = None, instructions: str | None = None, once: str | None = None
    ) -> None:
        request = checked_request(text, instructions, once)
        if once not in self._once:
            self._once.update([once] if once else [])
            self.requests.append(request)

    def cancel_response(self) -> None:
        asyncio.get_running_loop()

    def speech_started(self) -> None:
        check_reports_speech(self._adapter.capabilities)

    def speech_stopped(self, transcript: str = "") -> None:
        check_reports_speech(self._adapter.capabilities)
        plain_text(transcript)

    def add_item(self, item: Item) -> None:
        item = checked_item(item)
        if all(other.id != item.id for other in self.conversation):
            self.conversation.append(item)
            self.added.append(item)

    async def checkpoint(self) -> None:
        await asyncio.sleep(0)

    def hang_up(self, reason: str = "agent_hangup") -> None:
        check_reason(reason)

    async def open(self) -> None:
        await self._adapter.on_open(SessionContext(session=self))

    async def say(self) -> None:
        """Give the adapter one turn of input."""
        capabilities, item_id = self._adapter.capabilities, f"item_{secrets.token_hex(12)}"
        frames: list[Audio] = []
        if "audio" in capabilities.input_modalities:
            frames = [Audio(d, self._speech.format) for d in self._speech.frames(_FRAME_SECONDS)]
            kept = None if capabilities.proactive else self._speech
            item = Item(id=item_id, role="user", modality="audio", audio=kept)
        else:
            item = Item(id=item_id, role="user", modality="text", text="Hello. How are you?")
        for frame in frames:
            await self._adapter.on_input(InputContext(session=self, input=frame))
        if capabilities.transcribes and item.audio is not None:
            context = TranscriptionContext(session=self, item_id=item.id, audio=item.audio)
            pieces = [plain_text(piece) async for piece in self._adapter.transcribe(context)]
            item = replace(item, text="".join(pieces).strip())
        self.conversation.append(item)
        await self._adapter.on_input(InputContext(session=self, input=item))
        self._live = [*frames, item] if capabilities.proactive else []
        await self._adapter.should_respond(InputContext(session=self, input=[*self._live, item][0]))

    async def answer(
        self,
        chunks: list[Chunk],
        progress: Progress | None = None,
        *,
        only_begin: bool = False,
        until: Callable[[Sequence[Chunk]], bool] = has_output,
        request: ResponseRequest = _NO_REQUEST,
    ) -> None:
        """Append one response's output to `chunks`. `only_begin` stops once `until` is true."""
        if progress is None:
            self.response_id = f"resp_{secrets.token_hex(12)}"
        self.request_id = f"req_{secrets.token_hex(12)}"
        context = ResponseContext(
            session=self,
            response_id=self.response_id,
            request_id=self.request_id,
            item_id=f"item_{self.response_id}",
            history=tuple(self.conversation),
            instructions=request.instructions or "",
            text=request.text,
            modalities=self.settings.modalities,
            progress=progress or Progress(),
            input=self._input(),
            settings=self.settings,
        )
        stream = self._adapter.respond(context)
        try:
            async for chunk in stream:
                check_chunk(chunk)
                chunks.append(chunk)
                if isinstance(chunk, InputTranscript):
                    self.conversation = [
                        replace(item, text=chunk.text) if item.id == chunk.item_id else item
                        for item in self.conversation
                    ]
                elif only_begin and until(chunks):
                    return
        finally:
            if (close := getattr(stream, "aclose", None)) is not None:
                await close()

    async def _input(self) -> AsyncIterator[Audio | Item]:
        """Yield one turn of live input and then end, as when a client closes its session."""
        while self._live:
            yield self._live.pop(0)

    def moved(self, adapter: Adapter) -> "SimulatedSession":
        """Return a copy of this session as the next worker would receive it."""
        successor = SimulatedSession(adapter, self._speech)
        successor.id, successor.response_id = self.id, self.response_id
        successor.conversation, successor._live = list(self.conversation), list(self._live)
        successor._once = set(self._once)
        return successor

    async def close(self, reason: str = "client_close") -> None:
        await self._adapter.on_close(
            CloseContext(
                session=self,
                reason=reason,
                generation=1,
                term=1,
                epoch=0,
                submitted=(),
                reserved=(),
            )
        )
