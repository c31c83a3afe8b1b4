"""Runs one call's bot, and passes the session's input and requests on to it."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress

import structlog

from stayline import Audio, AudioFormat, Chunk, Item, ResponseContext, StaylineError, Text
from workers.adapters.frameworks import exits
from workers.adapters.frameworks.answers import OWN_REQUEST, Answer
from workers.adapters.frameworks.bot import Bot
from workers.adapters.frameworks.call import Call
from workers.adapters.frameworks.microphone import Microphone
from workers.adapters.frameworks.recovery import is_message

_log = structlog.get_logger()

INPUT_FORMAT = AudioFormat("pcm16", 16_000)
_START_TIMEOUT = 60.0
_STOP_TIMEOUT, _CANCEL_TIMEOUT = 10.0, 2.0
# Both frameworks end a turn after at most 3 s of silence, by default.
_END_OF_TURN = Audio(bytes(INPUT_FORMAT.byte_count(4)), INPUT_FORMAT)
_DETECTOR_DELAY, _TRANSCRIPT_TIMEOUT, _POLL = 0.5, 15.0, 0.02


class Runner:
    def __init__(self, call: Call, bot: Bot) -> None:
        self._call = call
        self._bot = bot
        self._session = call.session
        self._answers = call.answers
        self._microphone = Microphone()
        self._is_ready = self._has_new_audio = False
        self._early_items: list[Item] = []
        self._commit: asyncio.Task[None] | None = None
        self._bot_task = asyncio.create_task(self._guarded(self._run_bot))
        self._input_task = asyncio.create_task(self._guarded(self._serve))
        self._warn_of_settings()
        last = self._session.conversation[-1] if self._session.conversation else None
        if last is not None and last.audio is not None and not last.text:
            self._on_speech_item(last)

    async def _guarded(self, job: Callable[[], Awaitable[None]]) -> None:
        exits.on_exit.set(self._fail)
        try:
            await job()
        except BaseException as error:
            if (task := asyncio.current_task()) is None or task.cancelling():
                raise
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        if isinstance(error, StaylineError):
            _log.error("bot failed", session=self._session.id, cause=error.message)
        else:
            _log.error("bot failed", session=self._session.id, exc_info=error)
        self._call.hang_up("engine_error")

    async def _run_bot(self) -> None:
        await self._bot.run()
        self._call.hang_up()

    async def _serve(self) -> None:
        call, bot = self._call, self._bot
        try:
            await asyncio.wait_for(bot.wait_until_started(), _START_TIMEOUT)
        except TimeoutError:
            message = f"The bot did not start within {_START_TIMEOUT:.0f} s"
            raise StaylineError("bot_failed", message) from None
        await self._apply_modalities()
        await self._add_early_items()
        if call.is_resumed and call.saved.text:
            await bot.say(call.saved.text)
        if call.is_resumed and call.saved.is_thinking:
            await bot.reply()
        if call.is_resumed and call.saved.is_ending:
            await bot.end()
        await self._add_early_items()
        self._is_ready = True
        await self._microphone.run(bot.hear)

    async def _add_early_items(self) -> None:
        while self._early_items:
            if (item := self._early_items.pop(0)).id not in self._call.restored:
                await self._bot.add([item])

    # Input

    def _warn_of_settings(self) -> None:
        settings = self._session.settings
        if ignored := [name for name in ("instructions", "tools") if getattr(settings, name)]:
            self._call.warn_once("settings ignored", fields=ignored)

    async def on_settings(self) -> None:
        self._warn_of_settings()
        if self._is_ready:
            await self._apply_modalities()

    async def _apply_modalities(self) -> None:
        if self._call.is_text_only != self._bot.is_text_only:
            await self._bot.set_text_only(self._call.is_text_only)

    async def on_input(self, input: Audio | Item) -> None:
        if isinstance(input, Audio):
            self._has_new_audio = True
            await self._microphone.wait_for_room()
            return self._microphone.add(input)
        if input.id in self._call.seen:
            return None
        self._call.seen.add(input.id)
        if is_message(input):
            self._call.has_new_items = True
            if self._is_ready:
                return await self._bot.add([input])
            self._early_items.append(input)
        elif input.audio is not None:
            self._on_speech_item(input)
        elif input.call or input.role == "tool":
            self._call.warn_once("a client's tool calls and outputs are not passed to the bot")

    def _on_speech_item(self, item: Item) -> None:
        """End the bot's turn, because the client has committed speech or sent it in an item."""
        assert item.audio is not None
        if not self._has_new_audio:
            self._microphone.add(item.audio)
        self._microphone.add(_END_OF_TURN)
        self._call.is_committed, self._has_new_audio = True, False
        if self._commit is not None:
            self._commit.cancel()
        self._commit = asyncio.create_task(self._expire_commit())

    async def _expire_commit(self) -> None:
        await self._microphone.wait_until_heard()
        await asyncio.sleep(_DETECTOR_DELAY)
        if self._call.is_speaking:
            await asyncio.sleep(_TRANSCRIPT_TIMEOUT)
        self._call.is_committed = False

    # Responses

    async def respond(self, context: ResponseContext) -> AsyncIterator[Chunk]:
        call, answers = self._call, self._answers
        if context.text != OWN_REQUEST:
            answers.has_waiting_response = True
            try:
                while not self._is_ready or call.is_committed:
                    if self._bot_task.done() or self._input_task.done():
                        raise StaylineError("engine_error", "The bot has ended")
                    yield Text("")
                    await asyncio.sleep(_POLL)
                answer = await self._answer_for_client(context)
            finally:
                answers.has_waiting_response = False
                call.reports.save()
        elif answers.waiting:
            answer = answers.assign(context)
        else:
            return
        async for chunk in answers.chunks(answer):
            yield chunk

    async def _answer_for_client(self, context: ResponseContext) -> Answer:
        """Run the model, unless the bot is already answering all that it has been told."""
        has_instructions = context.instructions != self._session.settings.instructions
        if is_new := self._call.has_new_items or has_instructions:
            await self._interrupt()
        answer = self._answers.assign(context)
        if is_new or not (answer.has_output or self._bot.is_thinking):
            self._call.has_new_items = False
            await self._bot.reply(context.instructions if has_instructions else None)
        return answer

    async def on_interrupt(self, response_id: str) -> None:
        if self._answers.is_sending(response_id):
            await self._interrupt()

    async def _interrupt(self) -> None:
        self._answers.is_muted = True
        self._answers.drop_all()
        try:
            await self._bot.interrupt()
        finally:
            self._answers.is_muted = False
            self._call.reports.save()

    # Leaving the worker

    def snapshot(self, max_bytes: int) -> bytes:
        return self._call.snapshot(self._bot if self._is_ready else None, max_bytes)

    async def close(self, *, has_moved: bool) -> None:
        self._answers.is_muted = True
        self._answers.drop_all()
        await self._call.reports.close()
        tasks = [task for task in (self._input_task, self._commit) if task]
        for task in tasks:
            task.cancel()
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(_STOP_TIMEOUT):
                    await self._bot.stop(has_moved=has_moved)
                    await asyncio.wait([self._bot_task])
        finally:
            self._bot_task.cancel()
        if (await asyncio.wait([self._bot_task, *tasks], timeout=_CANCEL_TIMEOUT))[1]:
            _log.warning("bot ignores cancellation", session=self._session.id)
