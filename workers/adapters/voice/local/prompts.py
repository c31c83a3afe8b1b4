"""Turns a conversation into tokens that fit."""

from collections.abc import Sequence
from typing import Any

from stayline import Item, StaylineError
from workers.adapters.voice.stages import without_oldest

# The cache is of no use once the first turn changes. So make room for more than one turn.
_AFTER_A_CUT = 0.75
_LONGEST_TOKEN = 32


class Prompts:
    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.chat_template:
            raise ValueError("it has no chat template: choose a model tuned for instructions")
        self._tokenizer = tokenizer
        added = [
            token.content for token in tokenizer.added_tokens_decoder.values() if token.special
        ]
        self._controls = {*tokenizer.all_special_tokens, *added}

    def fit(self, instructions: str, turns: Sequence[Item], most: int) -> tuple[list[int], int]:
        """The oldest turns give way. Returns the tokens, and how many turns they hold."""
        wanted = most
        while True:
            prompt, fewer = self._render(instructions, turns, most), without_oldest(turns, 0.25)
            is_least = len(fewer) == len(turns)
            if prompt is not None and len(prompt) <= (most if is_least else wanted):
                return prompt, len(turns)
            if is_least and len(turns) <= 1:
                raise StaylineError(
                    "context_length_exceeded",
                    f"The instructions and the last turn are over {most} tokens",
                )
            turns, wanted = turns[1:] if is_least else fewer, int(most * _AFTER_A_CUT)

    def _render(self, instructions: str, turns: Sequence[Item], most: int) -> list[int] | None:
        said = [("system", instructions), *((item.role, item.text) for item in turns)]
        if sum(len(text) for _, text in said) > most * _LONGEST_TOKEN:
            return None
        messages = [{"role": role, "content": self._as_plain_text(text)} for role, text in said]
        prompt: list[int] = self._tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False, enable_thinking=False
        )
        return prompt

    def _as_plain_text(self, text: str) -> str:
        """A caller who types a control token must not get to speak as the system."""
        for token in self._controls:
            text = text.replace(token, " ".join(token))
        return text
