"""Voice activity detection, with Silero or with WebRTC's lighter detector."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, Protocol

import webrtcvad

from stayline import Audio, AudioFormat
from workers.audio.conversion import Converter
from workers.audio.levels import levels_of
from workers.audio.silero import Silero

WINDOW_MS = 32
"""A detector gives each window of this length a speech score from 0 to 1."""

Window = tuple[float, float | None]
"""A window's speech score, and its level in dBFS unless the score already includes the level."""

Scored = Sequence[tuple[Audio, Sequence[Window]]]
"""Audio in short pieces. Each piece comes with the windows that end in that piece."""

Choice = Literal["auto", "silero", "light"]

_FORMAT = AudioFormat("pcm16", 16_000)
_WINDOW = _FORMAT.sample_rate * WINDOW_MS // 1000
_PIECE_SECONDS = 0.1
_WINDOW_BYTES = 2 * _WINDOW


class _Model(Protocol):
    def new_state(self) -> Any: ...

    def score(self, states: Sequence[Any], windows: Sequence[bytes]) -> list[float]:
        """Score one window of PCM16 at 16 kHz for each session, and update the sessions' states."""


class _WebRtc:
    """WebRTC's detector, whose score is either 0 or 1."""

    _FRAME_BYTES = 960

    def new_state(self) -> Any:
        return webrtcvad.Vad(2)

    def score(self, states: Sequence[Any], windows: Sequence[bytes]) -> list[float]:
        return list(map(self._score, states, windows))

    def _score(self, vad: Any, window: bytes) -> float:
        return float(vad.is_speech(window[: self._FRAME_BYTES], _FORMAT.sample_rate))


class Detector:
    """One worker's model. It scores the frames that arrive together in one batch."""

    def __init__(self, choice: Choice) -> None:
        self._is_light = choice == "light"
        self.model: _Model = _WebRtc() if self._is_light else Silero()
        self._waiting: dict[Scorer, tuple[Callable[[], None], Callable[[Exception], None]]] = {}

    def score_soon(
        self,
        scorer: "Scorer",
        on_scored: Callable[[], None],
        on_error: Callable[[Exception], None],
    ) -> None:
        """Score the scorer's windows before any task that is woken after this call runs."""
        if not self._waiting:
            asyncio.get_running_loop().call_soon(self._score_waiting)
        self._waiting[scorer] = (on_scored, on_error)

    def _score_waiting(self) -> None:
        waiting, self._waiting = self._waiting, {}
        try:
            self.score(waiting)
        except Exception as error:
            for _, on_error in waiting.values():
                on_error(error)
        else:
            for on_scored, _ in waiting.values():
                on_scored()

    def score(self, scorers: Iterable["Scorer"]) -> None:
        while scorers := [scorer for scorer in scorers if scorer.windows]:
            windows, results = zip(*(scorer.windows.popleft() for scorer in scorers), strict=True)
            scores = self.model.score([scorer.state for scorer in scorers], windows)
            levels = levels_of(b"".join(windows), _WINDOW)
            for result, score, level in zip(results, scores, levels, strict=True):
                if self._is_light:
                    # The threshold then selects a loudness, where 0.5 is -40 dBFS.
                    result.append((score * max(1 + level / 80, 0), None))
                else:
                    result.append((score, level))


class Scorer:
    """Scores one session's audio. Checkpoints omit this state, as a new detector adapts quickly."""

    def __init__(self, detector: Detector) -> None:
        self.windows: deque[tuple[bytes, list[Window]]] = deque()
        """Each window that has not been scored yet, and the list that its score belongs in."""
        self.state: Any = None
        self._detector = detector
        # The quick filter adds almost no delay, so the end of a turn is detected on time.
        self._converter = Converter("QQ")
        self._rest = b""

    def score(self, audio: Audio) -> Scored:
        scored = self.cut(audio)
        self._detector.score([self])
        return scored

    def cut(self, audio: Audio) -> Scored:
        """Cut audio into windows. The result has its scores once the detector has scored them."""
        if 0 < audio.seconds <= _PIECE_SECONDS:
            return ((audio, self._cut_piece(audio)),)
        pieces = (Audio(data, audio.format) for data in audio.frames(_PIECE_SECONDS))
        return [(piece, self._cut_piece(piece)) for piece in pieces]

    def _cut_piece(self, piece: Audio) -> list[Window]:
        data = self._rest
        scores: list[Window] = []
        if self.state is None:
            self.state = self._detector.model.new_state()
        for converted in self._converter.convert(piece, _FORMAT):
            data += converted.data
        while len(data) >= _WINDOW_BYTES:
            self.windows.append((data[:_WINDOW_BYTES], scores))
            data = data[_WINDOW_BYTES:]
        self._rest = data
        return scores
