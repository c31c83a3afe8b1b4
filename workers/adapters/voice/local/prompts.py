"""Renders a conversation as a prompt that fits a token limit."""

import json
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from stayline import Item, StaylineError, Tool
from workers.adapters.voice.history import to_leave_out, without
from workers.adapters.voice.messages import FORMS, to_messages, tool_definitions
from workers.adapters.voice.stages import TEST_QUESTION, Question

# Dropping the first turn invalidates the KV cache, so trim enough to make room for several turns.
_FILL_AFTER_TRIM = 0.75
_KEPT_IN_EACH_STEP = 0.75
_MAX_TOKEN_CHARS = 32
_TEST_TOOL = Tool(name="test_tool", description="A test", parameters={"properties": {}})
_FORMS_WITHOUT_TOOLS = tuple(dict.fromkeys(f._replace(has_tool_roles=False) for f in FORMS))
_UNLIKELY_TURN = Item(id="unlikely", role="user", modality="text", text="~")


class Prompts:
    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.chat_template:
            raise ValueError("the model has no chat template: choose an instruction-tuned model")
        self._tokenizer = tokenizer
        added = [
            token.content
            for token in tokenizer.added_tokens_decoder.values()
            if token.special or token.content.startswith("<")
        ]
        self._control_tokens = {*tokenizer.all_special_tokens, *added}
        self.shows_tools = self._shows_tools()
        """Whether the template tells the model about tools."""

    def _shows_tools(self) -> bool:
        try:
            prompt = self._render(
                replace(TEST_QUESTION, tools=(_TEST_TOOL,)), TEST_QUESTION.history
            )
        except StaylineError:
            return False
        return _TEST_TOOL.name in self._tokenizer.decode(prompt)

    def fit(self, question: Question, limit: int) -> tuple[list[int], Sequence[Item]]:
        """Leave out items until the prompt fits. Return the tokens, and the items that are left."""
        history, settings = question.history, question.settings
        ratio, base = settings.retention_ratio, 0
        if ratio is not None:
            base = len(self._render_if_short(question, [], limit) or ())
            limit = min(limit, base + (settings.history_tokens or limit))
        wanted = limit
        while True:
            prompt = self._render_if_short(question, history, limit)
            ids = (
                set()
                if settings.truncation == "disabled"
                else to_leave_out(history, _KEPT_IN_EACH_STEP)
            )
            # Only a prompt that does not fit at all may lose a system message or its last turn.
            is_minimal = sum(item.role == "user" for item in history) <= 1 or not ids
            if prompt is not None and len(prompt) <= (limit if is_minimal else wanted):
                return prompt, history
            if (fewer := without(history, ids)) == list(history):
                what = "the conversation" if settings.truncation == "disabled" else "the last turn"
                message = f"The instructions and {what} exceed {limit} tokens"
                raise StaylineError("context_length_exceeded", message)
            fill = _FILL_AFTER_TRIM if ratio is None else ratio
            history, wanted = fewer, base + int((limit - base) * fill)

    def instruction_tokens(self, question: Question, prompt: list[int]) -> int:
        """Return the length of the prompt's start that depends only on instructions and tools."""
        try:
            other = self._render(question, [_UNLIKELY_TURN])
        except StaylineError:
            return 0
        pairs = enumerate(zip(prompt, other, strict=False))
        return next((index for index, (own, others) in pairs if own != others), 0)

    def _render_if_short(
        self, question: Question, history: Sequence[Item], limit: int
    ) -> list[int] | None:
        """Do not tokenize text that cannot fit, which could take seconds."""
        characters = len(question.instructions) + sum(len(item.text) for item in history)
        return None if characters > limit * _MAX_TOKEN_CHARS else self._render(question, history)

    def _render(self, question: Question, history: Sequence[Item]) -> list[int]:
        tools = self._as_plain_text(tool_definitions(question.tools)) or None
        # Without tools, a template may drop the earlier calls, or the model may write more of them.
        for form in FORMS if tools else _FORMS_WITHOUT_TOOLS:
            messages = to_messages(
                question.instructions, history, form, out_of_band=question.out_of_band
            )
            for call in (call for message in messages for call in message.get("tool_calls", ())):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
            try:
                prompt: list[int] = self._tokenizer.apply_chat_template(
                    self._as_plain_text(messages),
                    tools=tools,
                    add_generation_prompt=True,
                    return_dict=False,
                    enable_thinking=False,
                )
            except Exception as error:
                # A template is a program, so it can raise any exception.
                cause = f"{type(error).__name__}: {error}"
            else:
                return prompt
        raise StaylineError("engine_error", f"The model's chat template failed. {cause}")

    def _as_plain_text(self, value: Any) -> Any:
        """Break up control tokens, so that a caller cannot inject a system message."""
        if isinstance(value, list):
            return list(map(self._as_plain_text, value))
        if isinstance(value, dict):
            return {self._as_plain_text(k): self._as_plain_text(v) for k, v in value.items()}
        if isinstance(value, str):
            for token in self._control_tokens:
                value = value.replace(token, " ".join(token))
        return value
