"""Steps a `ChatRunner` without an engine. This works with today's runner and with the release's."""

import random
import time
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch

from stayline.engine import Batch, Failed, NewRequest, Prompt, RunningRequest, Sampling

_runner_module = import_module("workers.adapters.voice.local.chat_runner")

_REPETITION_PENALTY = 1.15


class Calls:
    """Calls that each have `history` tokens in the runner's KV cache."""

    def __init__(self, model: Any, runner: Any, history: int) -> None:
        self._runner = runner
        self._random = random.Random(0)
        config = model.module.config
        self._vocabulary = range(config.vocab_size)
        self._history = self._random.choices(self._vocabulary, k=history)
        shape = (config.num_key_value_heads, history, config.head_dim)
        values = torch.randn(shape, dtype=model.module.dtype, device=model.device)
        # The history arrives as a cache from another worker does, which saves prefilling it.
        layers = [(values, values)] * config.num_hidden_layers
        self._cache = SimpleNamespace(tokens=self._history, layers=layers)
        self._known: set[str] = set()
        self._turns: dict[str, Any] = {}
        self.written: dict[str, int] = {}
        """The number of tokens in each running answer."""

    def ask(self, id: str, new_tokens: int, max_tokens: int) -> None:
        """Start a turn in the next step. Its prompt is the history and some new tokens."""
        tokens = (*self._history, *self._random.choices(self._vocabulary, k=new_tokens))
        sampling = Sampling(max_tokens=max_tokens, repetition_penalty=_REPETITION_PENALTY)
        self._turns[id] = _runner_module.Turn(0, Prompt(tokens=tokens, sampling=sampling))
        self.written[id] = 0

    def step(self) -> float:
        """Run one step, and return its seconds."""
        new, running = [], []
        for id in self.written:
            turn: Any = self._turns.pop(id, None)
            if id in self._known:
                running.append(RunningRequest(id, (turn,) if turn else ()))
            else:
                new.append(NewRequest(id=id, client_id=id, row=0, input=turn, state=self._cache))
                self._known.add(id)
        start = time.perf_counter()
        outcomes = self._runner.step(Batch(new=tuple(new), running=tuple(running)))
        seconds = time.perf_counter() - start
        for outcome in outcomes:
            if isinstance(outcome, Failed):
                raise outcome.error
            self.written[outcome.id] += 1
            if outcome.then == "wait":
                del self.written[outcome.id]
        return seconds

    def open(self, count: int) -> list[str]:
        """End all calls, and open `count` idle calls. Return their ids."""
        self._runner.step(Batch(aborted=tuple(self._known)))
        self._known, self._turns, self.written = set(), {}, {}
        ids = [str(number) for number in range(count)]
        for id in ids:
            self.ask(id, new_tokens=1, max_tokens=1)
        while self.written:
            self.step()
        return ids
