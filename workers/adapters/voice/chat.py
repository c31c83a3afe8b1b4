"""A chat model through transformers, a token at a time so that sessions take turns."""

import inspect
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any, TypedDict

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, RepetitionPenaltyLogitsProcessor

from stayline import StaylineError, Usage
from workers.adapters.voice.lane import Lane

_LONGEST_CONTEXT = 4096
_PREFILL_TOKENS = 256
_REPETITION_PENALTY = 1.15
# Below this, dividing by the temperature overflows, and the choice is greedy anyway.
_COLDEST = 0.01


class Message(TypedDict):
    role: str
    content: str


@dataclass
class _Answer:
    unread: list[int]
    tokens: list[int]
    temperature: float
    cache: Any = None


class Chat:
    def __init__(self, name: str, device: torch.device, max_tokens: int) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(name)
        if not self._tokenizer.chat_template:
            raise ValueError("it has no chat template: choose a model tuned for instructions")
        dtype = "auto" if device.type == "cuda" else torch.float32
        self._model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
        stops = self._model.generation_config.eos_token_id
        self._stops = {self._tokenizer.eos_token_id, *(stops if type(stops) is list else [stops])}
        positions = getattr(self._model.config, "max_position_embeddings", _LONGEST_CONTEXT)
        self._longest_prompt = min(positions, _LONGEST_CONTEXT) - max_tokens
        if self._longest_prompt <= 0:
            raise ValueError(f"max_tokens={max_tokens} leaves no room for a prompt")
        self._max_tokens = max_tokens
        # Its name differs between releases of transformers.
        takes = inspect.signature(self._model.forward).parameters
        self._cache_name = "cache" if "cache" in takes else "past_key_values"
        self._penalty = RepetitionPenaltyLogitsProcessor(_REPETITION_PENALTY)
        self._lane = Lane("chat")
        self.weight_bytes: int = self._model.get_memory_footprint()

    async def write(
        self, messages: list[Message], said: str, temperature: float | None, limit: int | None
    ) -> AsyncIterator[str | Usage]:
        """Yields what each step adds to an answer that begins with `said`, then its cost."""
        answer = await self._lane.run(self._begin, messages, said, temperature or 0)
        written, prompt_tokens = len(said), len(answer.unread) - len(answer.tokens)
        limit = min(limit or self._max_tokens, self._max_tokens)
        while (
            len(answer.tokens) < limit
            and (text := await self._lane.run(self._step, answer)) is not None
        ):
            # A character can span tokens, and decodes as U+FFFD until its last one has come.
            piece = text[written:].rstrip("\ufffd")
            written += len(piece)
            yield piece
        yield Usage(input_tokens=prompt_tokens, output_tokens=len(answer.tokens))

    def _begin(self, messages: list[Message], said: str, temperature: float) -> _Answer:
        tokens = self._tokenizer.encode(said, add_special_tokens=False)
        return _Answer(self._prompt(messages) + tokens, tokens, temperature)

    def _prompt(self, messages: list[Message]) -> list[int]:
        """The oldest turns give way when the context is full."""
        system, *turns = [
            Message(role=message["role"], content=self._as_plain_text(message["content"]))
            for message in messages
        ]
        while True:
            prompt: list[int] = self._tokenizer.apply_chat_template(
                [system, *turns], add_generation_prompt=True, return_dict=False
            )
            if len(prompt) <= self._longest_prompt:
                return prompt
            if len(turns) <= 1:
                raise StaylineError(
                    "context_length_exceeded",
                    f"The instructions and the last turn are over {self._longest_prompt} tokens",
                )
            turns = turns[max(len(turns) // 4, 1) :]

    def _as_plain_text(self, text: str) -> str:
        """A caller who types a control token must not get to speak as the system."""
        for token in self._tokenizer.all_special_tokens:
            text = text.replace(token, " ".join(token))
        return text

    def _step(self, answer: _Answer) -> str | None:
        """Returns the whole answer so far, or `None` once it is complete."""
        read, answer.unread = answer.unread[:_PREFILL_TOKENS], answer.unread[_PREFILL_TOKENS:]
        with torch.inference_mode():
            cache = {self._cache_name: answer.cache}
            output = self._model(self._row(read), use_cache=True, **cache)
            answer.cache = output[self._cache_name]
            if not answer.unread:
                if (token := self._choose(answer, output.logits[:, -1].float())) in self._stops:
                    return None
                answer.tokens.append(token)
                answer.unread = [token]
        return str(self._tokenizer.decode(answer.tokens, skip_special_tokens=True))

    def _choose(self, answer: _Answer, logits: torch.Tensor) -> int:
        scores = self._penalty(self._row(answer.tokens), logits)[0]
        if answer.temperature < _COLDEST:
            return int(scores.argmax())
        return int(torch.multinomial((scores / answer.temperature).softmax(0), 1))

    def _row(self, tokens: list[int]) -> torch.Tensor:
        return torch.tensor([tokens], dtype=torch.long, device=self._model.device)
