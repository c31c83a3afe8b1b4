"""The two forward passes over the paged cache: prefill for one sequence, and decode for a batch."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from workers.adapters.voice.local.devices import upload
from workers.adapters.voice.local.graphs import Graphs, sizes
from workers.adapters.voice.local.kv import PagedCache, Pages
from workers.adapters.voice.local.language_model import LanguageModel

# A row of the decode table has a token, the token's position, and then the left-padded pages.
_TOKEN, _POSITION, _PAGES = range(3)
_SMALLEST_GRAPH_TOKENS = 128
# On a GPU, attention pads any other mask again in each layer.
_TOKEN_MULTIPLE = 16


class Passes:
    """Each pass returns the logits of each row's last token, and does not wait for the device."""

    def __init__(self, model: LanguageModel, cache: PagedCache) -> None:
        self._model = model
        self._cache = cache
        self._decode_table = partial(_decode_table, model, cache)
        self._graphs: Graphs | None = None

    def capture_graphs(self, rows: int, tokens: int) -> None:
        """Capture the decode pass up to this size. The cache must be empty: page 0 is written."""
        columns = [_PAGES + size for size in sizes(_SMALLEST_GRAPH_TOKENS, tokens)]
        self._graphs = Graphs(self._decode_table, sizes(1, rows), columns, self._model.device)

    def prefill(self, inputs: torch.Tensor, pages: Pages) -> torch.Tensor:
        """Process one row of tokens or embeddings, which belong to the last of `pages`."""
        count, device = inputs.shape[1], self._model.device
        cache = self._cache.for_pass(upload(pages[None], device), count)
        positions = torch.arange(len(pages) - count, len(pages), device=device)
        return self._model.forward(inputs, cache, position_ids=positions[None])[0]

    def decode(self, tokens: Sequence[int], pages: Sequence[Pages]) -> torch.Tensor:
        """Process one token for each row. The token belongs to the last of the row's pages."""
        rows, longest = len(tokens), max(map(len, pages))
        captured = self._graphs.shape_for(rows, _PAGES + longest) if self._graphs else None
        width = math.ceil(longest / _TOKEN_MULTIPLE) * _TOKEN_MULTIPLE
        table = np.empty(captured or (rows, _PAGES + width), np.int64)
        for row, token, own in zip(table, tokens, pages, strict=False):
            row[_TOKEN], row[_POSITION] = token, len(own) - 1
            # A mask does not hide a NaN, so the padding must not be another sequence's page.
            row[_PAGES : -len(own)], row[-len(own) :] = own[0], own
        # The spare rows of a graph repeat the first row, so they write the same values.
        table[rows:] = table[0]
        run = self._graphs.replay if self._graphs and captured else self._decode_table
        return run(upload(table, self._model.device))[:rows]


def _decode_table(model: LanguageModel, cache: PagedCache, table: torch.Tensor) -> torch.Tensor:
    pages, positions = table[:, _PAGES:], table[:, _POSITION, None]
    distances = torch.arange(pages.shape[1] - 1, -1, -1, device=table.device)
    arguments = {"attention_mask": distances <= positions, "position_ids": positions}
    return model.forward(table[:, _TOKEN, None], cache.for_pass(pages, 1), **arguments)[0]
