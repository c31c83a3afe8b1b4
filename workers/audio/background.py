"""Tells the caller's speech from other people's by its level, which Silero does not consider.

Babble has a nearly constant level, so the caller is what rises above it. A single distant talker
has no such level, and is recognised by being much softer than the caller for a while.
"""

from msgspec import Struct

from workers.audio.vad import WINDOW_MS

_WINDOWS_AVERAGED = 48
# Silero alone rejects a background that varies by less than this many dB and has so low a score.
_STEADY_DEVIATION, _STEADY_SCORE = 1.4, 0.15
# In babble, the caller must be this many dB above the babble's mean.
_MARGIN = 8.0
# Within a turn, a window with this score needs no margin, because it is a soft syllable.
_CERTAIN = 0.95
# Babble rarely falls this many dB below its mean. At the start, such a dip shows a single speaker.
_DEEPEST_DIP = 14.0
# The dB for each window by which the mean rises during speech, to follow babble that begins late.
_DRIFT = 0.03
# The caller's level follows the windows that are at most this many dB below it, at this rate.
_LOUD, _CALLER_RATE = 6.0, 0.15
# Speech is distant if it is this many dB below the caller's level.
_DISTANT = 12.0
# Distant speech is another person's after this long. It stays so until a silence of this length.
_TALKER_MS = 1500


class Background(Struct, kw_only=True, omit_defaults=True):
    """What is known of the sound behind a caller. Levels are in dBFS."""

    windows: int = 0
    """How many windows of background the means are based on."""
    mean: float = 0
    deviation: float = 3
    mean_score: float = 0
    caller: float = -100
    talker_ms: int = 0
    """Grows during distant speech, and shrinks while nobody speaks."""
    doubtful_ms: int = 0
    """Speech at the very start of the audio, which was taken for babble."""

    def take_missed_speech(self, level: float) -> int:
        """Return the ms of speech that a dip has shown to be the caller's. Call before `filter`."""
        if level >= self.mean - _DEEPEST_DIP:
            return 0
        missed, self.doubtful_ms = self.doubtful_ms, 0
        return missed

    def filter(self, score: float, level: float, threshold: float, in_turn: bool) -> float:
        """Return the speech score of a window, or 0 if the sound is not the caller's."""
        margin = 0 if in_turn and score > _CERTAIN else _MARGIN
        is_steady = self.deviation < _STEADY_DEVIATION and self.mean_score < _STEADY_SCORE
        is_babble = not is_steady and level < self.mean + margin
        is_speech = score > threshold and not is_babble
        if self.windows < _WINDOWS_AVERAGED:
            self.mean = min(self.mean, level + _DEEPEST_DIP)
        if self.windows == _WINDOWS_AVERAGED or in_turn:
            self.doubtful_ms = 0
        elif self.doubtful_ms or (is_babble and score > threshold):
            self.doubtful_ms += WINDOW_MS
        if is_speech:
            self.mean += _DRIFT
        elif not (in_turn and score > threshold) or level < self.mean:
            self._learn(self.mean_score if in_turn else score, level)
        return 0 if self._is_talker(level, is_speech, in_turn) or is_babble else score

    def _learn(self, score: float, level: float) -> None:
        self.windows = min(self.windows + 1, _WINDOWS_AVERAGED)
        self.mean += (level - self.mean) / self.windows
        self.mean_score += (score - self.mean_score) / self.windows
        difference = min(abs(level - self.mean), _MARGIN)
        self.deviation += (difference - self.deviation) / _WINDOWS_AVERAGED

    def _is_talker(self, level: float, is_speech: bool, in_turn: bool) -> bool:
        is_known = self.talker_ms >= _TALKER_MS
        if not is_speech:
            self.talker_ms = max(self.talker_ms - WINDOW_MS, 0)
            return is_known and level < self.caller - _DISTANT
        if not (in_turn or self.talker_ms):
            self.caller = level
        if level < self.caller - _DISTANT:
            self.talker_ms = 2 * _TALKER_MS if is_known else self.talker_ms + WINDOW_MS
            return is_known
        if level > self.caller - _LOUD:
            self.caller += (level - self.caller) * _CALLER_RATE
            self.talker_ms = self.talker_ms if is_known else 0
        return False
