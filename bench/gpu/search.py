"""Searches for the most calls that meet a deadline."""

from collections.abc import Callable

MAX_CALLS = 1024
_PRECISION = 8


def try_loads(wait_with: Callable[[int], float], deadline: float) -> dict[int, float]:
    """Double the calls until they miss the deadline, then bisect. Return each load's wait."""
    waits: dict[int, float] = {}
    held, missed, calls = 0, 0, 1
    while held < calls <= MAX_CALLS:
        waits[calls] = wait_with(calls)
        held, missed = (calls, missed) if waits[calls] <= deadline else (held, calls)
        if missed and missed - held <= held // _PRECISION:
            break
        calls = (held + missed) // 2 if missed else 2 * held
    return waits
