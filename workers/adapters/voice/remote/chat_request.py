"""A chat request, which finds a version of the conversation that its server accepts.

Each server words its refusals differently. So after a refusal that it does not recognize, the
request tries the possible causes one by one: a setting, the template, the length, and one item.
"""

import re
from collections.abc import AsyncIterator, Collection, Iterator
from typing import Any

import aiohttp
import structlog
from msgspec.structs import replace

from workers.adapters.voice.history import to_leave_out, unanswered, without
from workers.adapters.voice.messages import FORMS, Message, to_messages, tool_definitions
from workers.adapters.voice.remote.chat_stream import read_answer
from workers.adapters.voice.remote.failures import RequestFailed
from workers.adapters.voice.remote.request import Adjustments, Request, Server
from workers.adapters.voice.stages import Piece, Question

_log = structlog.get_logger()

# Not every server can extend an assistant message, so a prompt asks the model to continue.
_CONTINUE_PROMPT = "You were cut off. Go on from exactly where you stopped, and repeat nothing."
_CONTEXT_IS_FULL = re.compile(r"context.(length|size|window)|prompt is too long", re.IGNORECASE)
_TEMPLATE_FAILED = re.compile(r"template|jinja|\broles?\b", re.IGNORECASE)
_OTHER_LIMIT_FIELD = ("max_tokens", "")
_KEPT_FRACTION = 0.5


class ChatRequest(Request[Piece]):
    """`failed_turns` has the ids of the items that were last in a request that failed."""

    path = "chat/completions"

    def __init__(
        self, question: Question, failed_turns: Collection[str] = (), *, may_adjust: bool = True
    ) -> None:
        super().__init__(question.session_id)
        self._question = question
        self._failed_turns = failed_turns
        self._may_adjust = may_adjust
        self._guesses: Iterator[Adjustments] | None = None
        self._first_refusal = ""
        self._attempts = 0

    def begin(self, server: Server) -> None:
        super().begin(server)
        self._attempts += 1
        self._guesses, self._first_refusal = None, ""
        if self._question.out_of_band:
            self.adjustments = replace(self.adjustments, left_out=frozenset())

    def fields(self) -> dict[str, Any]:
        question, extra = self._question, self.server.extra
        is_renamed = _OTHER_LIMIT_FIELD in self.adjustments.refused or "max_tokens" in extra
        limit = "max_completion_tokens" if is_renamed else "max_tokens"
        return {
            "model": self.server.model,
            "messages": self._messages(self.adjustments),
            limit: max(question.max_tokens - question.prefix_tokens, 1),
            "stream": True,
            "stream_options": {"include_usage": True},
            "tools": tool_definitions(question.tools) or None,
            "tool_choice": question.tool_choice if question.tools else None,
        }

    def optional(self) -> tuple[str, ...]:
        return ("stream_options",)

    def settings(self) -> dict[str, Any]:
        question, settings = self._question, self._question.settings
        return {
            "temperature": question.temperature,
            "parallel_tool_calls": settings.parallel_tool_calls if question.tools else None,
            "reasoning_effort": settings.reasoning.effort,
        }

    def _messages(self, adjustments: Adjustments) -> list[Message]:
        question, form = self._question, FORMS[adjustments.form]
        history = without(question.history, adjustments.left_out)
        messages = to_messages(
            question.instructions, history, form, out_of_band=question.out_of_band
        )
        if question.prefix:
            messages.append({"role": "assistant", "content": question.prefix})
            messages.append({"role": "user", "content": _CONTINUE_PROMPT})
        return messages

    def read(self, response: aiohttp.ClientResponse) -> AsyncIterator[Piece]:
        return read_answer(response, self._question)

    def may_guess(self, failure: RequestFailed) -> bool:
        return False

    def adjust(self, failure: RequestFailed) -> bool:
        if not (self._may_adjust and failure.may_be_refusal):
            return False
        self._first_refusal = self._first_refusal or failure.detail or failure.reason
        if _CONTEXT_IS_FULL.search(failure.detail):
            failure.is_refusal, failure.retryable = True, False
            failure.code = "context_length_exceeded"
            return self._use(self._shorter(self.adjustments))
        if failure.mentions("max_tokens") and "max_tokens" in self.body():
            if _OTHER_LIMIT_FIELD not in self.adjustments.refused:
                self.refuse(*_OTHER_LIMIT_FIELD)
                return True
        elif super().adjust(failure):
            return True
        if _TEMPLATE_FAILED.search(failure.detail) and failure.status != 404:
            failure.is_refusal, failure.retryable = True, False
        guess = self._all_guesses if failure.is_refusal else self._safe_guesses
        self._guesses = self._guesses or guess(self.adjustments)
        return any(map(self._use, self._guesses))

    def _safe_guesses(self, start: Adjustments) -> Iterator[Adjustments]:
        """Guess after a status that may also be an outage, and so leave no old turns out."""
        failed = self._earlier_failed_turns()
        yield self._leaving_out(start, failed)
        # `transformers serve` answers a template's objection with a bare 500, every time.
        if failed or self._attempts > 1:
            yield from (replace(start, form=form) for form in range(start.form + 1, len(FORMS)))

    def _use(self, adjustments: Adjustments | None) -> bool:
        """Switch to these adjustments, and return whether the request is now different."""
        before = self.body()
        self.adjustments = adjustments or self.adjustments
        return self.body() != before

    def _all_guesses(self, start: Adjustments) -> Iterator[Adjustments]:
        settings = tuple((name, str(value)) for name, value in self.sent_settings().items())
        if failed := self._earlier_failed_turns():
            yield self._leaving_out(start, failed)
        if settings:
            yield replace(start, refused=start.refused + settings)
        for form in range(start.form + 1, len(FORMS)):
            yield replace(start, form=form)
        # After a takeover the failed turns are not known, but they are among the unanswered items.
        ids = {item.id for item in unanswered(without(self._question.history, start.left_out))}
        if (shorter := self._shorter(start)) and not (ids and ids < shorter.left_out):
            yield shorter
            shorter = self._shorter(shorter)
        if ids:
            yield self._leaving_out(start, ids)
        while shorter:
            yield shorter
            shorter = self._shorter(shorter)

    def _earlier_failed_turns(self) -> set[str]:
        return {item.id for item in self._question.history[:-1] if item.id in self._failed_turns}

    def _leaving_out(self, start: Adjustments, ids: set[str]) -> Adjustments:
        known = {item.id for item in self._question.history}
        return replace(start, left_out=(start.left_out | ids) & known)

    def _shorter(self, start: Adjustments) -> Adjustments | None:
        settings = self._question.settings
        keep = _KEPT_FRACTION if settings.retention_ratio is None else settings.retention_ratio
        ids = to_leave_out(without(self._question.history, start.left_out), keep)
        if settings.truncation == "disabled" or ids <= start.left_out:
            return None
        return self._leaving_out(start, ids)

    def remember(self) -> None:
        if self._first_refusal:
            _log.info(
                "chat request was changed after a refusal",
                session=self.session_id,
                server=self.server.origin,
                detail=self._first_refusal,
                items_left_out=len(self.adjustments.left_out),
            )
        if not self._question.out_of_band:
            super().remember()
