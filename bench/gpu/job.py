"""What the benchmark asks of one system's process, and what that process reports."""

from msgspec import Struct

STEPS = 32
"""The steps that are timed. The release copies its cache once in this many steps."""
WARM_UP_STEPS = 3
CHURN_ROWS = 8


class Job(Struct, frozen=True, kw_only=True):
    system: str
    folder: str
    device: str
    tokens: int
    rows: tuple[int, ...]
    churn: bool
    calls: bool
    deadline: float
    release: str | None = None
    """The folder with the release's source, if the job is to run the release."""


class Figures(Struct):
    """Times are the mean seconds of one step."""

    decode: dict[int, float] = {}
    churn: float | None = None
    first_sentence: dict[int, float] = {}
    """The p95 of the seconds to the first sentence, for each number of calls that was tried."""
    attention: str | None = None
    """The attention that transformers' continuous batching chose."""
