"""Chooses the next token of every row at once, on the device."""

import random
from collections.abc import Sequence

import numpy as np
import torch

from stayline.engine import Sampling
from workers.adapters.voice.local.devices import upload

NOT_FINITE = -1

# A lower temperature is treated as greedy sampling, because dividing by it could overflow.
_MIN_TEMPERATURE = 0.01

_Rows = Sequence[tuple[Sampling, Sequence[int]]]


def choose(logits: torch.Tensor, rows: _Rows) -> torch.Tensor:
    """Return the next token for each row, or `NOT_FINITE` if the row's logits are not finite.

    Each entry of `rows` holds the settings and the tokens so far. The random draw depends only on
    the seed and the token count, so it is the same in any batch and on any worker.
    """
    if any(written and sampling.repetition_penalty != 1 for sampling, written in rows):
        _penalize_repeats(logits, rows)
    best, tokens = logits.max(dim=1)
    if any(sampling.temperature >= _MIN_TEMPERATURE for sampling, _ in rows):
        tokens = _sample(logits, rows, greedy=tokens)
    return tokens.masked_fill(~best.isfinite(), NOT_FINITE)


def _penalize_repeats(logits: torch.Tensor, rows: _Rows) -> None:
    repeats = np.zeros((len(rows), max(len(written) for _, written in rows)), np.int64)
    penalties = np.ones((len(rows), 1), np.float32)
    for row, (sampling, written) in enumerate(rows):
        if written:
            # The padding repeats a token, which is still penalized only once.
            repeats[row, : len(written)], repeats[row, len(written) :] = written, written[0]
            penalties[row] = sampling.repetition_penalty
    index, penalty = upload(repeats, logits.device), upload(penalties, logits.device)
    seen = logits.gather(1, index)
    logits.scatter_(1, index, torch.where(seen < 0, seen * penalty, seen / penalty))


def _sample(logits: torch.Tensor, rows: _Rows, greedy: torch.Tensor) -> torch.Tensor:
    settings = [
        (sampling.temperature, random.Random(f"{sampling.seed}/{len(written)}").random())
        for sampling, written in rows
    ]
    temperature, draw = upload(np.array(settings, np.float32), logits.device).split(1, dim=1)
    cumulative = (logits / temperature.clamp(min=_MIN_TEMPERATURE)).softmax(1).cumsum(1)
    sampled = torch.searchsorted(cumulative, cumulative[:, -1:] * draw)
    return torch.where(temperature[:, 0] >= _MIN_TEMPERATURE, sampled[:, 0], greedy)
