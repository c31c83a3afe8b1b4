"""The three loads for a runner: a steady batch, calls that join and leave, and timed turns."""

import heapq
import math
import random
import statistics
from collections import deque

from bench.gpu.calls import Calls
from bench.gpu.job import CHURN_ROWS, STEPS, WARM_UP_STEPS

QUESTION_TOKENS = 20
ANSWER_TOKENS = 40
_FIRST_SENTENCE_TOKENS = 12
_SECONDS_BETWEEN_ANSWERS = (5, 15)
_MIN_TURNS, _TURNS_PER_CALL = 20, 2


def steady_step(calls: Calls, rows: int) -> float:
    for id in calls.open(rows):
        calls.ask(id, new_tokens=1, max_tokens=WARM_UP_STEPS + STEPS + 1)
    times = [calls.step() for _ in range(WARM_UP_STEPS + STEPS)]
    assert list(calls.written.values()) == [len(times)] * rows
    return statistics.mean(times[WARM_UP_STEPS:])


def churn_step(calls: Calls) -> float:
    """Whenever an answer ends, an idle call starts a turn. The ends are evenly spaced."""
    idle, times = deque(calls.open(2 * CHURN_ROWS)), []
    for row in range(CHURN_ROWS):
        calls.ask(idle.popleft(), new_tokens=1, max_tokens=1 + row * ANSWER_TOKENS // CHURN_ROWS)
    for _ in range(WARM_UP_STEPS + ANSWER_TOKENS):
        running = list(calls.written)
        times.append(calls.step())
        for id in running:
            if id not in calls.written:
                idle.append(id)
                calls.ask(idle.popleft(), QUESTION_TOKENS, ANSWER_TOKENS)
    return statistics.mean(times[WARM_UP_STEPS:])


def first_sentence_p95(calls: Calls, count: int, deadline: float) -> float:
    """Return the p95 of the seconds to a first sentence. Stop once that must exceed `deadline`.

    The clock advances by each step's measured time, and skips the time when no answer runs.
    """
    chance, now = random.Random(count), 0.0
    period = statistics.mean(_SECONDS_BETWEEN_ANSWERS)
    due = sorted((chance.uniform(0, period), id) for id in calls.open(count))
    turns = max(_MIN_TURNS, _TURNS_PER_CALL * count)
    allowed_late = turns - math.ceil(0.95 * turns)
    asked_at: dict[str, float] = {}
    waits: list[float] = []
    while len(waits) < turns and sum(wait > deadline for wait in waits) <= allowed_late:
        if not calls.written:
            now = max(now, due[0][0])
        while due and due[0][0] <= now:
            at, id = heapq.heappop(due)
            asked_at[id] = at
            calls.ask(id, QUESTION_TOKENS, ANSWER_TOKENS)
        running = list(calls.written)
        now += calls.step()
        for id in running:
            if id not in calls.written:
                heapq.heappush(due, (now + chance.uniform(*_SECONDS_BETWEEN_ANSWERS), id))
            elif id in asked_at and calls.written[id] == _FIRST_SENTENCE_TOKENS:
                waits.append(now - asked_at.pop(id))
    return sorted(waits)[-1 - allowed_late]
