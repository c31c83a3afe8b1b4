"""Relays one call, and opens a new upstream session whenever the current one is lost."""

import asyncio
import time
from collections.abc import AsyncGenerator, Coroutine
from contextlib import aclosing, suppress
from typing import Any, NamedTuple

import structlog

from stayline import Audio, Chunk, InputTranscript, Item, ResponseContext, Session, Usage
from workers.adapters.relay.answer import Answer
from workers.adapters.relay.errors import ChangeRefused, Refusal, TooSlow, UpstreamError
from workers.adapters.relay.live import LiveInput
from workers.adapters.relay.retries import Policy, Retries
from workers.adapters.relay.sent_items import key_of
from workers.adapters.relay.servers import Server
from workers.adapters.relay.session_fields import Config
from workers.adapters.relay.upstream_session import UpstreamSession

_log = structlog.get_logger()

# In live mode every frame could start a response, so a failure would repeat 50 times a second.
_PAUSE_AFTER_FAILURE = 1.0
_MAX_WARNED = 64


class _Opening(NamedTuple):
    server: Server
    task: asyncio.Task[UpstreamSession]


class RelayCall:
    def __init__(self, config: Config, policy: Policy, session: Session) -> None:
        self.restored_audio = b""
        """What the caller was saying when the previous worker drained."""
        self._config = config
        self._policy = policy
        self._session = session
        self._settings = session.settings
        self._upstream: UpstreamSession | None = None
        self._closing: dict[asyncio.Task[None], Server] = {}
        self._opening: _Opening | None = self._open(Retries(policy).server)
        self._is_dirty = False
        """Whether an update of the upstream session is unfinished, so its state is unknown."""
        self._unanswered: LiveInput | None = None
        self._spoken: Answer | None = None
        self._refused: set[str] = set()
        """The keys of the items that an upstream has refused. They are not sent again."""
        self._warned: set[str] = set()
        self._paused_until = 0.0
        self._has_given_notice = False

    @property
    def utterance(self) -> bytes:
        return self.restored_audio if self._unanswered is None else self._unanswered.utterance

    @property
    def is_paused(self) -> bool:
        return time.monotonic() < self._paused_until

    # Responding

    async def respond(self, context: ResponseContext) -> AsyncGenerator[Chunk]:
        """Yield one response. Retry on a new upstream session only if no output has been sent."""
        format, restored, self.restored_audio = self._config.input_format, self.restored_audio, b""
        live_input = self._unanswered = LiveInput(context.input, Audio(restored, format))
        self._settings = context.settings
        self._warn_if_ignored()
        retries, has_begun = Retries(self._policy), False
        try:
            while True:
                server, refusals = self._choose(retries.server), len(self._refused)
                try:
                    async with aclosing(self._attempt(context, server, live_input)) as chunks:
                        async for chunk in chunks:
                            if not (has_begun or isinstance(chunk, InputTranscript | Usage)):
                                has_begun, self._unanswered = True, None
                                self._has_given_notice = False
                                server.close_breaker()
                            yield chunk
                    self._unanswered = None
                    return
                except TimeoutError:
                    seconds = self._policy.first_output_timeout
                    error: UpstreamError = TooSlow(f"did not begin to answer in {seconds:g} s")
                except UpstreamError as raised:
                    error = raised
                self._log_failure(server, error)
                has_input = not any(key_of(item) in self._refused for item in context.history[-1:])
                is_resolved = isinstance(error, ChangeRefused) or (
                    len(self._refused) > refusals and has_input and not error.keeps_session
                )
                goes_on = (is_resolved or retries.note(server, error)) and not has_begun
                if goes_on or not error.keeps_session:
                    self._discard()
                if not goes_on:
                    break
                await retries.back_off()
            self._unanswered = None
            if not has_begun:
                self._paused_until = time.monotonic() + _PAUSE_AFTER_FAILURE
                notice = self._policy.failure_notice
                if notice and not (isinstance(error, Refusal) or self._has_given_notice):
                    # In live mode, the caller hears the notice once for each outage.
                    self._has_given_notice = self._config.live
                    yield notice
            raise error.for_caller()
        finally:
            live_input.stop()

    async def _attempt(
        self, context: ResponseContext, server: Server, live_input: LiveInput
    ) -> AsyncGenerator[Chunk]:
        live = self._config.live
        deadline = asyncio.get_running_loop().time() + self._policy.first_output_timeout
        async with asyncio.timeout_at(deadline):
            upstream = await self._prepare(context, server)
        answer = Answer(upstream, context.item_id, self._settings.speed, live)
        chunks = answer.chunks(None if live else deadline)
        if live:
            chunks = live_input.forward_during(chunks, upstream)
        async with aclosing(chunks):
            async for chunk in chunks:
                if answer.upstream_id is not None:
                    self._spoken = answer
                yield chunk

    async def _prepare(self, context: ResponseContext, server: Server) -> UpstreamSession:
        is_new = self._upstream is None
        upstream = self._upstream = self._upstream or await self._wait_for_open(server)
        if not self._config.live:
            await upstream.cancel()
        await upstream.skip_cancelled()
        self._is_dirty = True
        # A live session that has no audio yet can wait, so that it never speaks with old settings.
        await upstream.configure(self._settings, wait=is_new or not self._config.live)
        if self._config.live:
            await _send_live_history(upstream, context, is_new=is_new)
            # `update_settings` does nothing while the session is dirty.
            await upstream.configure(self._settings, wait=False)
        else:
            try:
                await upstream.sync_history(context.history, self._refused)
            except UpstreamError as error:
                self._is_dirty = not error.keeps_session
                raise
            await upstream.request_response()
        self._is_dirty = False
        return upstream

    def _log_failure(self, server: Server, error: UpstreamError) -> None:
        fields = {"session": self._session.id, "cause": error.reason, "detail": error.detail}
        event = "upstream failed" if error.keeps_session else "upstream lost"
        _log.warning(event, server=server.name, **fields)

    def _warn_if_ignored(self) -> None:
        ignored = self._config.ignored(self._settings) - self._warned
        if ignored and len(self._warned) < _MAX_WARNED:
            self._warned |= ignored
            _log.warning("settings ignored", session=self._session.id, fields=sorted(ignored))

    # Changes during a response

    async def update_settings(self) -> None:
        if self._config.live:
            self._settings = self._session.settings
            self._warn_if_ignored()
            if self._upstream is not None and not self._is_dirty:
                with suppress(UpstreamError):
                    await self._upstream.configure(self._settings, wait=False)

    async def report_playback(self, item_id: str, played_ms: int) -> None:
        """Tell a live duplex upstream. Other upstreams get the heard text with the next turn."""
        answer, upstream = self._spoken, self._upstream
        is_wanted = self._config.live and self._config.dialect == "duplex"
        if is_wanted and upstream and answer and answer.upstream_id and answer.item_id == item_id:
            with suppress(UpstreamError):
                await upstream.acknowledge(answer.upstream_id, played_ms)

    async def cancel(self) -> None:
        self._unanswered = None
        if self._upstream is not None:
            with suppress(UpstreamError):
                await self._upstream.cancel()

    # Opening and closing

    def _choose(self, best: Server) -> Server:
        """Return the server to use. A call stays with a session that knows its conversation."""
        if (upstream := self._upstream) is not None:
            server, failure = upstream.connection.server, upstream.connection.failure
            if failure is not None:
                self._log_failure(server, failure)
            elif not self._is_dirty:
                return server
            self._discard()
        return best

    def _open(self, server: Server) -> _Opening:
        async def open() -> UpstreamSession:
            # The server may have only one slot.
            if closing := [task for task, closed in self._closing.items() if closed is server]:
                await asyncio.wait(closing)
            return await UpstreamSession.open(server, self._config, settings, self._session.id)

        settings = self._settings
        return _Opening(server, asyncio.create_task(open()))

    async def _wait_for_open(self, server: Server) -> UpstreamSession:
        """Return a new session. Use the one that was opened in advance, if that is still good."""
        if self._opening is not None and self._opening.server is server:
            await asyncio.wait([task := self._opening.task])
            if task.exception() is None and task.result().connection.failure is None:
                self._opening = None
                return task.result()
        self._discard()
        self._opening = self._open(server)
        await asyncio.wait([task := self._opening.task])
        self._opening = None
        return task.result()

    def _discard(self) -> None:
        upstream, opening = self._upstream, self._opening
        self._upstream = self._opening = self._spoken = None
        self._is_dirty = False
        if upstream is not None:
            self._close_later(upstream.connection.server, upstream.connection.close())
        if opening is not None:
            self._close_later(opening.server, _abandon(opening.task))

    def _close_later(self, server: Server, closing: Coroutine[Any, Any, None]) -> None:
        self._closing[task := asyncio.create_task(closing)] = server
        task.add_done_callback(self._closing.pop)

    async def close(self) -> None:
        self._discard()
        if self._closing:
            await asyncio.wait(list(self._closing))


async def _abandon(opening: asyncio.Task[UpstreamSession]) -> None:
    opening.cancel()
    (opened,) = await asyncio.gather(opening, return_exceptions=True)
    if isinstance(opened, UpstreamSession):
        await opened.connection.close()


async def _send_live_history(
    upstream: UpstreamSession, context: ResponseContext, *, is_new: bool
) -> None:
    # A new upstream session needs every item. An existing one lacks only the text input.
    for item in context.history:
        if (is_new or _is_text_input(item)) and not upstream.items.has(item):
            await upstream.add(item)
    for item in context.history[-1:]:
        if _is_text_input(item) and item.role != "system":
            await upstream.request_response()


def _is_text_input(item: Item) -> bool:
    return item.modality == "text" and item.role != "assistant"
