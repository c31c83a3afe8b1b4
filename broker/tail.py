"""The newest writes of each session, kept so that they can be made again if Redis forgets them."""

import math
from collections import deque

from broker.messages import Write

_MOST_BYTES = 8 * 2**20


class Tails:
    """One shard's. Their clock counts only the seconds in which the shard takes writes."""

    def __init__(self, seconds: float) -> None:
        self.second = 0
        self.filled: set[Tail] = set()
        self._seconds = math.ceil(seconds)

    def tick(self) -> None:
        self.second += 1
        for tail in list(self.filled):
            tail.forget_before(self.second - self._seconds)


class Tail:
    def __init__(self, tails: Tails) -> None:
        self.lost: deque[Write] = deque()
        """What has yet to be written again."""
        self._tails = tails
        self._kept: deque[tuple[int, int, Write]] = deque()
        self._bytes = 0

    def keep(self, write: Write, size: int) -> None:
        if not self._kept:
            self._tails.filled.add(self)
        self._kept.append((self._tails.second, size, write))
        self._bytes += size
        while self._bytes > _MOST_BYTES and len(self._kept) > 1:
            self._bytes -= self._kept.popleft()[1]

    def forget_before(self, second: float) -> None:
        while self._kept and self._kept[0][0] < second:
            self._bytes -= self._kept.popleft()[1]
        if not self._kept:
            self._tails.filled.discard(self)

    def rewind(self, wanted: int) -> bool:
        """Mark the writes from this position on as lost. False if they are no longer all here."""
        self.lost = deque(write for _, _, write in self._kept if write.position >= wanted)
        return bool(self.lost) and self.lost[0].position == wanted
