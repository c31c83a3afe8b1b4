"""The KV cache of all sequences: one allocation, divided into pages of one token each."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from transformers.cache_utils import Cache, CacheLayerMixin

from workers.adapters.voice.local.devices import upload

Layers = list[tuple[torch.Tensor, torch.Tensor]]
"""One sequence's keys and values for each layer, shaped (heads, tokens, width)."""

Pages = NDArray[np.int64]
NO_PAGES: Pages = np.empty(0, np.int64)


def token_count(layers: Layers) -> int:
    return int(layers[0][0].shape[1])


def _stores_by_head(device: torch.device) -> bool:
    """A CPU attends faster if a head's tokens are adjacent. A GPU needs larger pieces to gather."""
    return bool(device.type == "cpu")


class PagedCache:
    """Stores keys and values at fixed addresses, and counts the references to each page.

    A new page is not cleared, so a sequence must read only the pages that have been written.
    """

    def __init__(self, empty_layers: Layers, size: int, device: torch.device) -> None:
        self.size = self.free = size
        self._device = device
        self._layers = [(self._like(keys), self._like(values)) for keys, values in empty_layers]
        self._references = np.zeros(size, np.int32)
        # A stack reuses the latest pages, so a CPU's memory grows only to the peak of its use.
        self._free_pages = np.arange(size, dtype=np.int64)[::-1].copy()

    def _like(self, empty: torch.Tensor) -> torch.Tensor:
        """Return storage with the shape (pages, heads, width)."""
        heads, _, width = empty.shape
        if _stores_by_head(self._device):
            return empty.new_empty((heads, self.size, width)).transpose(0, 1)
        return empty.new_empty((self.size, heads, width))

    def allocate(self, count: int) -> Pages:
        assert 0 <= count <= self.free
        self.free -= count
        return self.share(self._free_pages[self.free : self.free + count][::-1])

    def share(self, pages: Pages) -> Pages:
        self._references[pages] += 1
        return pages.copy()

    def release(self, pages: Pages) -> None:
        self._references[pages] -= 1
        unused = pages[self._references[pages] == 0]
        self._free_pages[self.free : self.free + len(unused)] = unused[::-1]
        self.free += len(unused)

    def free_if_only(self, kept: Sequence[Pages]) -> int:
        """Return how many pages would be free if all pages but `kept` were released."""
        is_kept = np.zeros(self.size, np.bool_)
        is_kept[np.concatenate(kept)] = True
        return self.size - int(np.count_nonzero(is_kept))

    def read(self, pages: Pages) -> Layers:
        """Copy the pages to host memory."""
        index = upload(pages, self._device)
        return [
            (keys[index].cpu().transpose(0, 1), values[index].cpu().transpose(0, 1))
            for keys, values in self._layers
        ]

    def write(self, pages: Pages, layers: Layers) -> None:
        """Fill the pages with the first tokens of `layers`."""
        index = upload(pages, self._device)
        for stored, given in zip(self._layers, layers, strict=True):
            for target, source in zip(stored, given, strict=True):
                target[index] = source[:, : len(pages)].to(self._device).transpose(0, 1)

    def for_pass(self, table: torch.Tensor, count: int) -> Cache:
        """Return the cache for a forward pass over `count` new tokens in each row.

        `table` has the pages of each row. Its last `count` columns are for the new tokens.
        """
        access, past = _Access(table, count), table.shape[1] - count
        return Cache(layers=[_Layer(stored, access, past) for stored in self._layers])


class _Access:
    """Writes and gathers the pages of one forward pass, in any layer."""

    def __init__(self, table: torch.Tensor, count: int) -> None:
        self._read, self._written = table.flatten(), table[:, -count:].flatten()
        self._indexes: dict[int, torch.Tensor] = {}
        self._buffers: dict[object, torch.Tensor] = {}

    def extend(self, kind: str, stored: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
        """Store the new keys or values, and return those of all tokens, until the next layer."""
        stored.index_copy_(0, self._written, new.transpose(1, 2).flatten(0, 1).to(stored.dtype))
        size, heads, width = stored.shape
        if stored.is_contiguous():
            gathered = self._gather(kind, stored.flatten(1), self._read)
            return gathered.view(len(new), -1, heads, width).transpose(1, 2)
        if heads not in self._indexes:
            starts = torch.arange(heads, device=stored.device)[:, None] * size
            self._indexes[heads] = (starts + self._read).flatten()
        gathered = self._gather(kind, stored.transpose(0, 1).flatten(0, 1), self._indexes[heads])
        return gathered.view(heads, len(new), -1, width).transpose(0, 1)

    def _gather(self, kind: str, source: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
        # The layers reuse one buffer. On a CPU, a new one costs more in page faults than the copy.
        key = kind, source.shape, source.dtype
        self._buffers[key] = torch.index_select(source, 0, index, out=self._buffers.get(key))
        return self._buffers[key]


class _Layer(CacheLayerMixin):  # type: ignore[misc]
    is_sliding = False
    # Otherwise transformers reads each decode step's mask back to the host, to look for padding.
    is_compileable = True

    def __init__(self, stored: Sequence[torch.Tensor], access: _Access, length: int) -> None:
        super().__init__()
        self._stored, self._access, self._length = stored, access, length
        self.is_initialized = True

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, *_: object, **__: object
    ) -> tuple[torch.Tensor, torch.Tensor]:
        self._length += keys.shape[2]
        return (
            self._access.extend("keys", self._stored[0], keys),
            self._access.extend("values", self._stored[1], values),
        )

    def get_seq_length(self) -> int:
        return self._length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._length + query_length, 0

    def get_max_length(self) -> int:
        return -1

    def lazy_initialization(self, *_: object) -> None:
        pass
