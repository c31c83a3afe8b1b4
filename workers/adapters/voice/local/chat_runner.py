"""Continuous batching for chat. A session has one request, which keeps its cache between turns."""

from collections.abc import Iterator

import numpy as np
import torch
from msgspec import Struct

from stayline import StaylineError
from stayline.engine import Batch, Exported, Failed, Outcome, Result, Runner
from stayline.engine.metrics import TOKENS
from workers.adapters.voice.local.devices import as_failure, check_device, is_out_of_memory, upload
from workers.adapters.voice.local.kv import PagedCache
from workers.adapters.voice.local.language_model import LanguageModel
from workers.adapters.voice.local.passes import Passes
from workers.adapters.voice.local.sampling import NOT_FINITE, choose
from workers.adapters.voice.local.sequence import EMBEDDING, KVCache, Sequence, Turn

# A long prompt is prefilled over several steps, so that other sessions can keep decoding.
_PREFILL_TOKENS = 256


class Output(Struct, frozen=True):
    turn: int
    token: int | None
    is_last: bool


_Chosen = list[tuple[list[Sequence], torch.Tensor]]
"""The sequences of each pass, and their next tokens, which are still on the device."""


class ChatRunner(Runner[Turn, Output, KVCache]):
    """Runs the chat model within a KV cache budget, which is given in tokens and allocated at once.

    To stay in the budget, idle caches are evicted, oldest first. If that fails, new turns wait.
    """

    def __init__(self, model: LanguageModel, budget: int) -> None:
        self._model = model
        self._is_paged = model.empty_layers is not None
        self._cache = PagedCache(model.empty_layers or [], budget, model.device)
        self._passes = Passes(model, self._cache)
        # The sequences are ordered by the start of their latest turn.
        self._sequences: dict[str, Sequence] = {}

    def capture_graphs(self, rows: int, tokens: int) -> None:
        """Replay decode passes up to this size as CUDA graphs. Call this before the first step."""
        assert not self._sequences
        with torch.inference_mode():
            self._passes.capture_graphs(rows, tokens)

    def step(self, batch: Batch[Turn, KVCache]) -> list[Outcome[Output, KVCache]]:
        with torch.inference_mode():
            outcomes = list(self._apply_batch(batch))
            wanted = {new.id for new in batch.new} | {old.id for old in batch.running}
            admitted, too_long = self._admit(wanted)
            outcomes += [self._fail(s, as_failure(MemoryError())) for s in too_long]
            decoding = [sequence for sequence in admitted if sequence.is_decoding]
            chosen: _Chosen = []
            allowance = _PREFILL_TOKENS
            for sequence in [s for s in admitted if not s.is_decoding]:
                # An earlier sequence of this step may have prefilled the same instructions.
                self._share_instructions(sequence)
                if count := min(sequence.prefill_length, allowance):
                    allowance -= count
                    outcomes += self._try_advance([sequence], count, chosen)
            for group in self._decode_groups(decoding):
                outcomes += self._try_advance(group, 1, chosen)
            if chosen:
                # This is the step's only transfer to the host.
                tokens = torch.cat([tokens for _, tokens in chosen]).tolist()
                sequences = [sequence for group, _ in chosen for sequence in group]
                outcomes += map(self._append_token, sequences, tokens)
        return outcomes

    def _decode_groups(self, decoding: list[Sequence]) -> list[list[Sequence]]:
        if not self._is_paged:
            return [[sequence] for sequence in decoding]
        # LongRoPE scales a whole pass by its longest row, so short rows need a pass of their own.
        short = [s for s in decoding if len(s.tokens) <= self._model.unscaled_positions]
        long = [s for s in decoding if len(s.tokens) > self._model.unscaled_positions]
        return [group for group in (short, long) if group]

    def _apply_batch(self, batch: Batch[Turn, KVCache]) -> Iterator[Outcome[Output, KVCache]]:
        for id in batch.export:
            if (sequence := self._sequences.get(id)) and (cache := self._export(sequence)):
                yield Exported(id, cache)
        for id in (*batch.finished, *batch.aborted):
            if sequence := self._sequences.pop(id, None):
                sequence.keep(0)
        turns = {old.id: old.chunks[-1] for old in batch.running if old.chunks}
        for new in batch.new:
            imported = new.state if self._is_paged else None
            self._sequences[new.id] = Sequence(new.id, new.input, self._cache, imported)
            turns[new.id] = new.input
        for id, turn in turns.items():
            sequence = self._sequences.pop(id)
            sequence.begin(turn)
            if sequence.tokens:
                self._sequences[id] = sequence
                TOKENS.labels("chat", "reused").inc(sequence.cached)
            else:
                yield Failed(id, StaylineError("empty_prompt", "The prompt is empty"))

    def _export(self, sequence: Sequence) -> KVCache | None:
        if not (self._is_paged and (count := sequence.cached)):
            return None
        if sequence.imported is not None:
            layers = [(keys[:, :count], values[:, :count]) for keys, values in sequence.imported]
            return KVCache(sequence.tokens[:count], layers)
        try:
            return KVCache(sequence.tokens[:count], self._cache.read(sequence.pages[:count]))
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return None

    def _admit(self, wanted: set[str]) -> tuple[list[Sequence], list[Sequence]]:
        """Return the sequences that have pages for their turn, and those that can never fit."""
        admitted: list[Sequence] = []
        too_long = []
        active = (s for s in self._sequences.values() if s.id in wanted)
        # Sequences that have their pages come first, so that no other sequence evicts them.
        for sequence in sorted(active, key=lambda s: s.missing_pages > 0):
            if len(sequence.pages) + sequence.missing_pages > self._cache.size:
                too_long.append(sequence)
                continue
            if sequence.missing_pages:
                self._share_instructions(sequence)
                if not self._make_room(sequence, admitted):
                    break
                sequence.reserve()
                self._load_imported(sequence)
            admitted.append(sequence)
        return admitted, too_long

    def _make_room(self, sequence: Sequence, admitted: list[Sequence]) -> bool:
        needed, kept = sequence.missing_pages, {sequence, *admitted}
        if self._cache.free >= needed:
            return True
        if self._cache.free_if_only([s.pages for s in kept]) < needed:
            return False
        others = [s for s in self._sequences.values() if s not in kept and len(s.pages)]
        # An interrupted turn still has its reserved pages.
        for other in others:
            other.keep(other.cached)
        for other in others:
            if self._cache.free < needed:
                other.keep(0)
        return True

    def _share_instructions(self, sequence: Sequence) -> None:
        """Use the pages of another sequence that has cached the same instructions.

        Only whole instructions match. With any common prefix, a caller could use response times to
        guess another call's prompt token by token.
        """
        if not self._is_paged or sequence.cached >= (count := len(tokens := sequence.instructions)):
            return
        for other in self._sequences.values():
            if other.cached >= count and other.imported is None and other.instructions == tokens:
                TOKENS.labels("chat", "reused").inc(count - sequence.cached)
                sequence.share(other, count)
                return

    def _load_imported(self, sequence: Sequence) -> None:
        layers, sequence.imported = sequence.imported, None
        if layers is not None:
            try:
                self._cache.write(sequence.pages[: sequence.cached], layers)
            except (RuntimeError, ValueError):
                # The device is out of memory or the cache is incomplete, so prefill the tokens.
                check_device(self._model.device)
                sequence.cached = 0

    def _try_advance(self, group: list[Sequence], count: int, chosen: _Chosen) -> list[Failed]:
        try:
            self._advance(group, count, chosen)
            return []
        except Exception as error:
            failure = as_failure(error)
        check_device(self._model.device)
        if (half := len(group) // 2) == 0:
            return [self._fail(group[0], failure)]
        # Retry in halves. That needs less memory, and isolates the request that fails.
        halves = group[:half], group[half:]
        return [failed for part in halves for failed in self._try_advance(part, count, chosen)]

    def _fail(self, sequence: Sequence, error: Exception) -> Failed:
        sequence.keep(0)
        return Failed(sequence.id, error)

    def _advance(self, group: list[Sequence], count: int, chosen: _Chosen) -> None:
        first = group[0]
        kind = "decoded" if first.is_decoding else "prefilled"
        if not self._is_paged:
            inputs = self._inputs(first, count)
            logits, first.own_cache = self._model.forward(inputs, first.own_cache)
        elif first.is_decoding:
            pages = [s.pages[: s.cached + 1] for s in group]
            logits = self._passes.decode([s.tokens[-1] for s in group], pages)
        else:
            inputs = self._inputs(first, count)
            logits = self._passes.prefill(inputs, first.pages[: first.cached + count])
        if first.cached + count == len(first.tokens):
            rows = [(s.turn.prompt.sampling, s.tokens[s.prompt_length :]) for s in group]
            chosen.append((group, choose(logits, rows)))
        # Update the state only now, so that a failure above can be retried.
        for sequence in group:
            sequence.cached += count
        TOKENS.labels("chat", kind).inc(count * len(group))

    def _inputs(self, sequence: Sequence, count: int) -> torch.Tensor:
        span, module = slice(sequence.cached, sequence.cached + count), self._model.module
        if sequence.tokens[sequence.cached] == EMBEDDING:
            return sequence.turn.prompt.embeddings[span][None].to(module.device, module.dtype)
        return upload(np.array([sequence.tokens[span]], np.int64), self._model.device)

    def _append_token(self, sequence: Sequence, token: int) -> Outcome[Output, KVCache]:
        if token == NOT_FINITE:
            problem = "The model's logits are not finite: try a higher precision"
            return self._fail(sequence, StaylineError("engine_error", problem))
        if not (is_stop := token in self._model.stops):
            sequence.tokens.append(token)
        length = len(sequence.tokens) - sequence.prompt_length
        if is_last := is_stop or length >= sequence.turn.prompt.sampling.max_tokens:
            sequence.keep(sequence.cached if self._is_paged else 0)
        written = Output(sequence.turn.number, None if is_stop else token, is_last)
        return Result(sequence.id, written, then="wait" if is_last else "run")
