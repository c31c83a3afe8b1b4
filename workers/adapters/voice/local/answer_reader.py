"""Turns a model's tokens into the text of its answer and its tool calls."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from transformers.utils.chat_parsing import ResponseParser

from stayline import FunctionCall, StaylineError, Tool
from workers.adapters.voice.local.language_model import LanguageModel
from workers.adapters.voice.messages import tool_definitions
from workers.adapters.voice.reasoning import CLOSE_TAG, OPEN_TAG, ReasoningFilter

_CALL_TAG = "<tool_call>"
# The format that Hermes introduced. Many models use it without describing it in their tokenizer.
_JSON_IN_TAGS: dict[str, Any] = {
    "start_anchor": "\n",
    "fields": {
        "tool_calls": {
            "open_pattern": rf"\s*{_CALL_TAG}",
            "close": "</tool_call>",
            "repeats": True,
            "content": "json",
        },
        "content": {"content": "text"},
    },
}


class AnswerFormat:
    """How one model writes its answers. transformers calls this a response template."""

    def __init__(self, model: LanguageModel) -> None:
        self.tokenizer = tokenizer = model.tokenizer
        self.own_template = getattr(tokenizer, "response_template", None)
        self.template: dict[str, Any] | None = self.own_template
        if self.template is None:
            # `transformers serve` knows the formats of some models, but that is no public API.
            with suppress(ImportError):
                from transformers.cli.serving.utils import get_response_template

                self.template = get_response_template(tokenizer, model.module.config)
        has_tag = _CALL_TAG in str(tokenizer.chat_template)
        if self.template is None and has_tag:
            self.template = _JSON_IN_TAGS
        field = (self.template or {}).get("fields", {}).get("tool_calls")
        self.has_calls = field is not None
        start = _CALL_TAG if has_tag else (field or {}).get("open")
        self.call_start = start if isinstance(start, str) else None
        """The text with which every tool call begins, if that is known."""

    def start_tokens(self, prompt: list[int], text: str) -> list[int]:
        """Encode the start of an answer, after any reasoning that the template has opened."""
        if text and self.opens_reasoning(prompt):
            text = f"{CLOSE_TAG}\n\n{text}"
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def opens_reasoning(self, prompt: list[int]) -> bool:
        return bool(self.tokenizer.decode(prompt[-8:]).rstrip().endswith(OPEN_TAG))


class AnswerReader:
    def __init__(self, format: AnswerFormat, prompt: list[int], tools: Sequence[Tool]) -> None:
        self.text = ""
        self.calls: list[FunctionCall] = []
        self.has_begun_call = False
        self._tokenizer = format.tokenizer
        self._tokens: list[int] = []
        self._decoded = 0
        self._parser = None
        if format.own_template or (format.template and tools):
            self._parser = ResponseParser(
                format.template,
                prefix=prompt if format.own_template else [],
                tools=tool_definitions(tools),
                tokenizer=format.tokenizer,
            )
        is_reasoning = not format.own_template and format.opens_reasoning(prompt)
        self._reasoning = ReasoningFilter(is_reasoning=is_reasoning)

    def add(self, tokens: list[int]) -> None:
        if self._parser is not None:
            try:
                return self._read(self._parser.feed(tokens))
            except ValueError:
                raise _invalid_call() from None
        self._tokens += tokens
        # A character can span tokens. It is U+FFFD until its last token arrives.
        text = self._tokenizer.decode(self._tokens, skip_special_tokens=True).rstrip("\ufffd")
        self.text += self._reasoning.add(text[self._decoded :])
        self._decoded = max(len(text), self._decoded)

    def finish(self, *, is_cut: bool) -> None:
        """If the token limit cut the answer, a tool call that is still open is dropped."""
        if self._parser is not None and not (is_cut and self.has_begun_call):
            try:
                self._read(self._parser.finalize()[1])
            except ValueError:
                if not is_cut:
                    raise _invalid_call() from None
        self.text += self._reasoning.flush()

    def _read(self, events: list[dict[str, Any]]) -> None:
        for event in events:
            match event["field"], event["type"]:
                case "content", "region_chunk":
                    text = event["text"] if self.text else event["text"].lstrip()
                    self.text += self._reasoning.add(text)
                case "tool_calls", "region_open":
                    self.has_begun_call = True
                case "tool_calls", "region_close":
                    self.calls += _calls(event["value"])


def _calls(value: Any) -> list[FunctionCall]:
    match value:
        case list():
            return [call for each in value for call in _calls(each)]
        case {"function": dict() | list() as function}:
            return _calls(function)
        case {"name": str(name)}:
            arguments = value.get("arguments") or value.get("parameters") or {}
            if not isinstance(arguments, str):
                arguments = json.dumps(arguments, ensure_ascii=False)
            return [FunctionCall(name, arguments)]
    raise _invalid_call()


def _invalid_call() -> StaylineError:
    return StaylineError("invalid_tool_call", "The chat model wrote an invalid tool call")
