"""Tells the caller's speech from other people's by its level, which Silero does not consider."""

from msgspec import Struct

from workers.audio.vad import WINDOW_MS

# Noise whose level varies by less than this many dB is steady, and Silero alone rejects it.
_STEADY = 1.4
# In babble, the caller must exceed the mean by this multiple of the deviation, up to a limit in dB.
_DEVIATIONS, _MAX_MARGIN = 2.75, 7.0
# Babble never falls this many dB below its mean, so such a window shows that the mean is too high.
_DEEPEST_DIP = 14.0
_LEARNING_RATE = 1 / 48
# The dB for each window by which the mean rises during speech, to follow babble that begins late.
_DRIFT = 0.03
# Speech is distant if it is this many dB below the caller's loud windows.
_DISTANT = 14.0
_LOUD, _CALLER_RATE = 6.0, 0.15
# Distant speech is another person's after this long. It stays so until a silence of this length.
_TALKER_MS = 1500


class Background(Struct, kw_only=True, omit_defaults=True):
    """What is known of the sound behind a caller. Levels are in dBFS."""

    windows: int = 0
    """How many windows the mean is based on, until its learning rate is reached."""
    mean: float = 0
    deviation: float = 3
    caller: float = -100
    talker_ms: int = 0

    def filter(self, score: float, level: float, threshold: float, in_turn: bool) -> float:
        """Return the speech score of a window, or 0 if the sound is not the caller's."""
        margin = min(_DEVIATIONS * self.deviation, _MAX_MARGIN)
        is_babble = self.deviation > _STEADY and (not self.windows or level < self.mean + margin)
        is_speech = score > threshold and not is_babble
        self._learn(level, is_speech, in_turn and score > threshold)
        return 0 if self._is_talker(level, is_speech, in_turn) or is_babble else score

    def _learn(self, level: float, is_speech: bool, may_be_caller: bool) -> None:
        self.mean = min(self.mean, level + _DEEPEST_DIP)
        if is_speech:
            self.mean += _DRIFT
        elif not may_be_caller or level < self.mean:
            self.windows += self.windows * _LEARNING_RATE < 1
            self.mean += (level - self.mean) / self.windows
            difference = min(abs(level - self.mean), _MAX_MARGIN)
            self.deviation += (difference - self.deviation) * _LEARNING_RATE

    def _is_talker(self, level: float, is_speech: bool, in_turn: bool) -> bool:
        is_known = self.talker_ms >= _TALKER_MS
        if not is_speech:
            self.talker_ms = max(self.talker_ms - WINDOW_MS, 0)
            return is_known and level < self.caller - _DISTANT
        if not (in_turn or self.talker_ms):
            self.caller = level
        if level < self.caller - _DISTANT:
            self.talker_ms = min(self.talker_ms + WINDOW_MS * (1 + is_known * 4), 2 * _TALKER_MS)
            return is_known
        if level > self.caller - _LOUD:
            self.caller += (level - self.caller) * _CALLER_RATE
            self.talker_ms *= is_known
        return False
