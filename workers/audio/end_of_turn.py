"""Decides how long a pause may be before the caller's turn ends, for `semantic_vad`."""

import asyncio
import math
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import structlog

from stayline import Audio, Eagerness, StaylineError
from workers.audio import smart_turn
from workers.audio.smart_turn import SmartTurn

_log = structlog.get_logger()

PAUSE_MS = 192
"""A pause is judged once, when it has lasted this long."""
SECONDS_JUDGED = smart_turn.SECONDS
MAX_SILENCE_MS: dict[Eagerness, int] = {"low": 8000, "medium": 4000, "auto": 4000, "high": 2000}
"""A turn ends after this much silence at the latest, as in OpenAI's API."""

# Probabilities that the turn is complete, and the silence in ms that each of them needs.
_MEDIUM = ((0.0, 0.5, 0.8), (2100, 1350, PAUSE_MS))
_SILENCE: dict[Eagerness, tuple[Sequence[float], Sequence[int]]] = {
    "low": ((0.0, 0.95, 0.99), (4200, 1500, 600)),
    "medium": _MEDIUM,
    "auto": _MEDIUM,
    "high": ((0.0, 0.3, 0.6), (1000, 600, PAUSE_MS)),
}
_WITHOUT_MODEL_MS: dict[Eagerness, int] = {"low": 1500, "medium": 500, "auto": 500, "high": 300}

# One core is left for the event loop.
_THREADS = min(max((os.cpu_count() or 1) - 1, 1), 4)
# Seconds that a pause may wait for a free thread, and then for the model's result.
_QUEUE_TIMEOUT, _MODEL_TIMEOUT = 0.3, 2.0
_RELOAD_INTERVAL, _WARNING_INTERVAL = 300, 60


class EndOfTurn:
    """One worker's end-of-turn model. Whenever the model gives no result, a fixed silence applies.

    Each session waits for its result, so it has at most one pause in the queue for the threads.
    """

    def __init__(self, model: SmartTurn | str | None = None, threads: int = _THREADS) -> None:
        """`model` is a loaded model, or a file or repository to load when it is first needed."""
        self._source = model if isinstance(model, str) else None
        self._model = None if isinstance(model, str) else model
        self._threads = ThreadPoolExecutor(threads, "end-of-turn")
        self._free_threads = asyncio.Semaphore(threads)
        self._loading: asyncio.Task[None] | None = None
        self._next_load = self._next_warning = -math.inf
        self._has_warned = False
        self._unjudged = 0

    def start_loading(self) -> None:
        """Load the model in the background, unless it is loaded or has failed to load recently."""
        if self._model is not None or time.monotonic() < self._next_load:
            return
        self._next_load = math.inf
        if self._source is None:
            self._warn_of_no_model("The worker runs with --turn-model=none")
        else:
            self._loading = asyncio.create_task(self._load(self._source))

    async def _load(self, source: str) -> None:
        try:
            loop = asyncio.get_running_loop()
            self._model = await loop.run_in_executor(self._threads, SmartTurn, source)
            _log.info("turn model loaded", source=source)
        except StaylineError as error:
            self._next_load = time.monotonic() + _RELOAD_INTERVAL
            self._warn_of_no_model(str(error))

    def _warn_of_no_model(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            _log.warning("semantic_vad has no model, so a fixed silence ends turns", cause=cause)

    async def silence_needed(
        self, speech: Sequence[Audio], pause_ms: int, eagerness: Eagerness
    ) -> int:
        """Return how many ms the pause must last to end the turn. `speech` ends with the pause."""
        self.start_loading()
        has_speech = sum(frame.seconds for frame in speech) * 1000 > pause_ms
        if self._model is None or not has_speech:
            return _WITHOUT_MODEL_MS[eagerness]
        try:
            # After a long frame or a takeover, the pause is longer. The model hears only its start.
            probability = await self._run(self._model, speech, max(pause_ms - PAUSE_MS, 0))
            return round(np.interp(probability, *_SILENCE[eagerness]))
        except Exception as error:
            self._warn_of_failure("overloaded" if isinstance(error, TimeoutError) else repr(error))
            return _WITHOUT_MODEL_MS[eagerness]

    async def _run(self, model: SmartTurn, speech: Sequence[Audio], ignored_ms: int) -> float:
        async with asyncio.timeout(_QUEUE_TIMEOUT):
            await self._free_threads.acquire()
        loop = asyncio.get_running_loop()
        result = loop.run_in_executor(self._threads, model.probability, speech, ignored_ms)
        # The thread stays busy until the model returns, even if the session has stopped waiting.
        result.add_done_callback(lambda _: self._free_threads.release())
        async with asyncio.timeout(_MODEL_TIMEOUT):
            return await asyncio.shield(result)

    def _warn_of_failure(self, cause: str) -> None:
        self._unjudged += 1
        if (now := time.monotonic()) >= self._next_warning:
            _log.warning("turn model gave no result", cause=cause, pauses=self._unjudged)
            self._next_warning, self._unjudged = now + _WARNING_INTERVAL, 0
