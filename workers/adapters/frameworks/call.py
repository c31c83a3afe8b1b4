"""What a bot reports of its call, and the snapshots from which the next worker continues it."""

import json
import secrets
from typing import Any

import msgspec
import structlog
from msgspec.structs import replace

from stayline import FunctionCall, Item, Session
from workers.adapters.frameworks import recovery
from workers.adapters.frameworks.answers import Answers
from workers.adapters.frameworks.bot import Bot
from workers.adapters.frameworks.recovery import Saved
from workers.adapters.frameworks.reports import Reports

_log = structlog.get_logger()

# The conversation refuses longer items. The bot's own context keeps the whole text.
_MAX_TEXT, _MAX_ID = 2**15, 128


class Call:
    def __init__(self, session: Session, saved: Saved, *, is_resumed: bool) -> None:
        self.session = session
        self.saved = saved
        self.is_resumed = is_resumed
        self.state: dict[str, Any] = json.loads(saved.state)
        self.reports = Reports(session)
        self.answers = Answers(session, self.reports)
        self.seen = {item.id for item in session.conversation}
        """The ids of the items that the bot knows of, apart from its own answers and tool calls."""
        self.restored: set[str] = set()
        """The ids of the items that a resumed bot got with its history."""
        self.is_speaking = False
        self.is_committed = False
        """Whether the client has committed the caller's speech before the bot ended the turn."""
        self.has_new_items = False
        """Whether a client has added items that the model has not been run on."""
        self._running_tools: set[str] = set()
        self._has_tool_result = False
        self._hang_up_reason: str | None = None
        self._warned: set[str] = set()

    @property
    def is_text_only(self) -> bool:
        return "audio" not in self.session.settings.modalities

    # What the bot reports

    def speech_started(self) -> None:
        if not (self.is_speaking or self.is_committed):
            self.reports.add(self.session.speech_started)
        self.is_speaking = True

    def speech_stopped(self, transcript: str = "") -> None:
        if not (self.is_speaking or transcript):
            return
        self.speech_started()
        self.is_speaking = self.is_committed = False
        self.has_new_items &= not transcript
        self.reports.add(lambda: self._commit_speech(transcript[:_MAX_TEXT]))

    def _commit_speech(self, transcript: str) -> None:
        before = {item.id for item in self.session.conversation}
        self.session.speech_stopped(transcript)
        self.seen.update(item.id for item in self.session.conversation if item.id not in before)

    def tool_started(self, call_id: str, name: str, arguments: str) -> None:
        if call_id not in self._running_tools:
            self._running_tools.add(call_id)
            kept = arguments if len(arguments) <= _MAX_TEXT else "{}"
            self._add_item(role="assistant", call=FunctionCall(name, kept, call_id[:_MAX_ID]))

    def tool_finished(self, call_id: str, output: str) -> None:
        if call_id in self._running_tools:
            self._running_tools.remove(call_id)
            self._has_tool_result = True
            self._add_item(role="tool", text=output[:_MAX_TEXT], call_id=call_id[:_MAX_ID])

    def _add_item(self, **fields: Any) -> None:
        item = Item(id=f"item_{secrets.token_hex(12)}", modality="text", **fields)
        self.reports.add(lambda: self.session.add_item(item))

    def will_end(self) -> None:
        """Note that the bot ends after its current answers, so that a resumed bot does too."""
        self.saved = replace(self.saved, is_ending=True)
        self.reports.save()

    def hang_up(self, reason: str = "agent_hangup") -> None:
        self._hang_up_reason = self._hang_up_reason or reason
        self.answers.end()
        # The worker would wait for these outputs before it hangs up.
        for call_id in list(self._running_tools):
            self.tool_finished(call_id, "CANCELLED")
        self.reports.save()

    def warn_once(self, event: str, **fields: object) -> None:
        if (key := f"{event} {fields}") not in self._warned:
            self._warned.add(key)
            _log.warning(event, session=self.session.id, **fields)

    # Recovery

    def saved_context(self) -> Any | None:
        context = self.saved.context
        return None if context is None else msgspec.msgpack.decode(context)

    async def missed_items(self) -> list[Item]:
        """Return the items that the saved context lacks. A tool that was running gets an error."""
        for call_id in recovery.open_calls(self.session.conversation):
            self._add_item(role="tool", text=recovery.LOST_TOOL_OUTPUT, call_id=call_id)
            self.saved = replace(self.saved, is_thinking=True)
        # By then, the runtime has also made an item of the response that the takeover cut.
        await self.reports.wait_until_stored()
        self.restored = {item.id for item in self.session.conversation}
        self.seen |= self.restored
        return recovery.missed_items(self.session.conversation, self.saved.known)

    def snapshot(self, bot: Bot | None, max_bytes: int) -> bytes:
        """Apply the reports, and save the bot. `bot` is `None` until it has its history back."""
        self.reports.apply()
        self.answers.request_response()
        if self._hang_up_reason is not None and len(self.answers.waiting) <= 1:
            self.session.hang_up(self._hang_up_reason)
        # Changes that a tool makes are stored with its result, or not at all.
        if self._has_tool_result or not self._running_tools:
            self._has_tool_result = False
            self._save_state()
        if not self.seen.issubset(item.id for item in self.session.conversation):
            self.warn_once("a deleted item stays in the bot's context")
        if bot is not None:
            self._save_answer(bot)
            if not (self.answers.waiting or self._running_tools):
                self._save_context(bot)
        if len(data := self.saved.encode()) > max_bytes:
            self.warn_once("bot's context is too large to save", max_bytes=max_bytes)
            self.saved = replace(self.saved, context=None, known=())
            data = self.saved.encode()
        return data

    def _save_state(self) -> None:
        try:
            self.saved = replace(self.saved, state=json.dumps(self.state))
        except (TypeError, ValueError) as error:
            self.warn_once("bot's state is not JSON, so it is not saved", cause=str(error))

    def _save_answer(self, bot: Bot) -> None:
        answers = [answer for answer in self.answers.waiting if answer.has_output]
        # An answer that has not begun is generated again, because its text may be unfinished.
        unsaid = bot.unsaid if answers or not bot.is_thinking else ""
        self.saved = replace(
            self.saved,
            text=" ".join(answer.text for answer in answers) + unsaid,
            has_response=bool(answers and answers[0].response),
            is_thinking=bot.is_thinking,
        )

    def _save_context(self, bot: Bot) -> None:
        try:
            if (context := bot.context()) is not None:
                known = (*(i.id for i in self.session.conversation), self.answers.last_item_id)
                encoded = msgspec.msgpack.encode(context)
                self.saved = replace(self.saved, context=encoded, known=known)
        except (TypeError, ValueError) as error:
            self.warn_once("bot's context cannot be saved", cause=str(error))
