"""One call's way to the upstream, over as many upstream sessions as it takes."""

import asyncio
import random
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

import structlog
from msgspec.structs import replace

from stayline import (
    Chunk,
    InputTranscript,
    Item,
    ResponseContext,
    Session,
    StaylineError,
)
from workers.adapters.relay.live import LiveInput
from workers.adapters.relay.mirror import Mirror
from workers.adapters.relay.upstream import OPTIONAL, Address, Lost
from workers.adapters.relay.wire import Terms

_log = structlog.get_logger()

_FIRST_PAUSE, _LONGEST_PAUSE = 0.2, 2.0


class Line:
    def __init__(self, address: Address, terms: Terms, retries: int, session: Session) -> None:
        self._address = address
        self._terms = terms
        self._retries = retries
        self._session = session
        self._mirror: Mirror | None = None
        self._opening: asyncio.Task[Mirror] | None = self._open()
        self._is_unsure = False
        """It was interrupted while it changed the upstream's conversation."""
        self._closing: set[asyncio.Task[None]] = set()
        self._unanswered: LiveInput | None = None
        self.inherited = b""
        """What the caller was saying when the last worker drained."""

    @property
    def utterance(self) -> bytes:
        return self.inherited if self._unanswered is None else self._unanswered.utterance

    def _open(self) -> asyncio.Task[Mirror]:
        return asyncio.create_task(Mirror.open(self._address, self._terms, self._session.settings))

    async def respond(self, context: ResponseContext) -> AsyncGenerator[Chunk]:
        """Begins again on a new upstream session, as long as the caller has had none of it."""
        live_input = self._unanswered = LiveInput(context.input, self.inherited)
        self.inherited = b""
        try:
            for attempt in range(self._retries + 1):
                has_begun = False
                try:
                    async with aclosing(self._attempt(context, live_input)) as chunks:
                        async for chunk in chunks:
                            has_begun |= not isinstance(chunk, InputTranscript)
                            if has_begun:
                                self._unanswered = None
                            yield chunk
                    self._unanswered = None
                    return
                except Lost as lost:
                    _log.warning("upstream lost", session=self._session.id, cause=lost.problem)
                    self._discard()
                    if has_begun or not lost.passing or attempt == self._retries:
                        self._unanswered = None
                        message = f"The upstream server {lost.problem}"
                        raise StaylineError(
                            "upstream_error", message, retryable=lost.passing
                        ) from None
                pause = _FIRST_PAUSE * 2**attempt * random.uniform(0.5, 1)
                await asyncio.sleep(min(pause, _LONGEST_PAUSE))
        finally:
            live_input.stop()

    async def _attempt(
        self, context: ResponseContext, live_input: LiveInput
    ) -> AsyncGenerator[Chunk]:
        mirror = await self._prepared(context)
        answer = mirror.answer(f"item_{context.response_id}")
        if self._terms.live:
            answer = live_input.during(answer, mirror)
        async with aclosing(answer):
            async for chunk in answer:
                yield chunk

    async def _prepared(self, context: ResponseContext) -> Mirror:
        if self._mirror is not None and (self._is_unsure or self._mirror.upstream.is_lost):
            self._discard()
        is_new = self._mirror is None
        mirror = self._mirror = self._mirror or await self._opened()
        self._is_unsure = False
        await mirror.let_finish()
        self._is_unsure = True
        await mirror.configure(
            replace(
                context.session.settings,
                instructions=context.instructions,
                modalities=context.modalities,
                tools=context.tools,
                tool_choice=context.tool_choice,
                max_output_tokens=context.max_output_tokens,
            ),
            wait=not self._terms.live,
        )
        if not self._terms.live:
            await mirror.catch_up(context.history)
            await mirror.ask()
        else:
            # What was spoken on this upstream session, it has heard or said itself.
            for item in context.history:
                if (is_new or _is_typed(item)) and not mirror.knows(item):
                    await mirror.add(item)
            for item in context.history[-1:]:
                if _is_typed(item) and item.role != "system":
                    await mirror.ask()
        self._is_unsure = False
        return mirror

    async def _opened(self) -> Mirror:
        if self._closing:
            await asyncio.wait(self._closing)
        self._opening = opening = self._opening or self._open()
        await asyncio.wait([opening])
        self._opening = None
        return opening.result()

    async def update_settings(self) -> None:
        if self._terms.live and self._mirror is not None and not self._is_unsure:
            with suppress(Lost):
                await self._mirror.configure(self._session.settings, wait=False)

    async def cancel(self) -> None:
        self._unanswered = None
        if self._mirror is not None and self._mirror.is_responding:
            with suppress(Lost):
                await self._mirror.upstream.send("response.cancel", event_id=OPTIONAL)

    def _discard(self) -> None:
        mirror, self._mirror = self._mirror, None
        if mirror is not None:
            self._closing.add(task := asyncio.create_task(mirror.upstream.close()))
            task.add_done_callback(self._closing.discard)

    async def close(self) -> None:
        if self._opening is not None:
            self._opening.cancel()
            (opened,) = await asyncio.gather(self._opening, return_exceptions=True)
            self._mirror = opened if isinstance(opened, Mirror) else None
        self._discard()
        if self._closing:
            await asyncio.wait(self._closing)


def _is_typed(item: Item) -> bool:
    return item.modality == "text" and item.role != "assistant"
