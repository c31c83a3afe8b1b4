"""A session's input as it was sent, in numbered parts, for as long as a takeover would need it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec import Struct

from stayline import Audio, Item


class Span(NamedTuple):
    """The parts that follow `after`, up to and including `through`."""

    after: int
    through: int


class Part(Struct, frozen=True, array_like=True):
    """A frame of audio or an item."""

    number: int
    audio: Audio | None = None
    item: Item | None = None


class Ledger:
    """A checkpoint seals new parts into a segment, which is written once and removed whole."""

    def __init__(self, segments: Sequence[list[Part]] = ()) -> None:
        self.segments = sorted(segments, key=lambda segment: segment[0].number)
        self._unsealed: list[Part] = []

    def add(self, part: Part) -> None:
        self._unsealed.append(part)

    def parts(self, span: Span) -> Iterator[Part]:
        for segment in (*self.segments, self._unsealed):
            if _overlaps(segment, span):
                yield from (part for part in segment if span.after < part.number <= span.through)

    def speech(self, span: Span) -> list[Audio]:
        return [part.audio for part in self.parts(span) if part.audio is not None]

    def seal(self, needed: Sequence[Span]) -> None:
        """Forget what lies outside the spans."""
        self.segments = [
            segment for segment in self.segments if any(_overlaps(segment, span) for span in needed)
        ]
        newest = [
            part
            for part in self._unsealed
            if any(after < part.number <= through for after, through in needed)
        ]
        self._unsealed = []
        if newest:
            self.segments.append(newest)


def _overlaps(segment: list[Part], span: Span) -> bool:
    return bool(segment) and max(span.after, segment[0].number - 1) < min(
        span.through, segment[-1].number
    )
