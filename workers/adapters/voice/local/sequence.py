"""One request's tokens, and the pages that hold their keys and values."""

from typing import Any

import numpy as np
from msgspec import Struct

from stayline.engine import Prompt
from workers.adapters.voice.local.kv import NO_PAGES, Layers, PagedCache

EMBEDDING = -1


class Turn(Struct, frozen=True):
    number: int
    prompt: Prompt
    instruction_tokens: int = 0
    """The length of the prompt's start that other requests with the same start may share."""


class KVCache(Struct, frozen=True):
    tokens: list[int]
    layers: Layers


class Sequence:
    """The first `cached` pages hold keys and values. The other pages are reserved for the turn.

    A sequence writes only to its reserved pages, so a page that it shares never changes.
    """

    def __init__(self, id: str, turn: Turn, cache: PagedCache, imported: KVCache | None) -> None:
        self.id = id
        self.turn = turn
        self.tokens = imported.tokens if imported else []
        self.cached = len(self.tokens)
        self.prompt_length = 0
        self.pages = NO_PAGES
        self.imported = imported.layers if imported else None
        """The cached keys and values, while they wait in host memory for pages."""
        self.own_cache: Any = None
        """The cache of a model that cannot use pages."""
        self._cache = cache

    def begin(self, turn: Turn) -> None:
        prompt, self.turn = turn.prompt, turn
        embedded = 0 if prompt.embeddings is None else len(prompt.embeddings)
        tokens = [*[EMBEDDING] * embedded, *prompt.tokens, *prompt.written]
        # Always process the last token again, because its logits give the next token.
        limit, same = min(self.cached, len(tokens) - 1), 0
        while same < limit and tokens[same] == self.tokens[same] != EMBEDDING:
            same += 1
        self.tokens, self.prompt_length = tokens, len(tokens) - len(prompt.written)
        self.keep(same if self.own_cache is None else 0)

    def keep(self, count: int) -> None:
        """Keep the cache of the first `count` tokens, and release all other pages."""
        self._cache.release(self.pages[count:])
        self.cached, self.pages = count, self.pages[:count]
        if not count:
            self.imported = self.own_cache = None

    @property
    def missing_pages(self) -> int:
        """How many more pages the sequence needs to reach the end of its turn."""
        length = max(self.prompt_length + self.turn.prompt.sampling.max_tokens, len(self.tokens))
        return length - len(self.pages)

    def reserve(self) -> None:
        self.pages = np.concatenate([self.pages, self._cache.allocate(self.missing_pages)])

    @property
    def instructions(self) -> list[int]:
        """The tokens that may be shared. They never include the last token."""
        if self.turn.prompt.embeddings is not None:
            return []
        return self.tokens[: min(self.turn.instruction_tokens, len(self.tokens) - 1)]

    def share(self, other: "Sequence", count: int) -> None:
        """Replace the first `count` pages with those of `other`."""
        shared = self._cache.share(other.pages[:count])
        self._cache.release(self.pages[:count])
        self.cached, self.imported = count, None
        self.pages = np.concatenate([shared, self.pages[count:]])

    @property
    def is_decoding(self) -> bool:
        return len(self.tokens) - self.cached == 1 and self.tokens[-1] != EMBEDDING

    @property
    def prefill_length(self) -> int:
        """How many inputs one pass can prefill. A pass cannot mix embeddings and tokens."""
        unread = self.tokens[self.cached :]
        return unread.count(EMBEDDING) or len(unread)
