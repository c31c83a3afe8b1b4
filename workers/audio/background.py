"""Tells the caller's speech from other people's by its level, which Silero does not consider.

Babble has a nearly constant level, so the caller is what rises above it. A single distant talker
has no such level, and is recognised when a much louder voice speaks over it. A caller who only
gets softer is never taken for someone else.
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
# A voice's level follows the windows that are within this many dB of it, at this rate.
_LOUD, _VOICE_RATE = 6.0, 0.03
# That level is known after this much speech, and is forgotten after this much silence.
_KNOWS_VOICE_MS, _FORGETS_MS = 1024, 960
# The voice is another person's once speech has been this many dB louder than it, for this long.
_LOUDER, _CALLER_MS = 12.0, 160


class Background(Struct, kw_only=True, omit_defaults=True):
    """What is known of the sound behind a caller. Levels are in dBFS."""

    windows: int = 0
    """How many windows of background the means are based on."""
    mean: float = 0
    deviation: float = 3
    mean_score: float = 0
    voice: float = 0
    """The level of the loud windows of the first voice since the last silence."""
    voice_ms: int = 0
    louder_ms: int = 0
    silence_ms: int = 0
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
        return 0 if self._is_talker(level, is_speech) or is_babble else score

    def _learn(self, score: float, level: float) -> None:
        self.windows = min(self.windows + 1, _WINDOWS_AVERAGED)
        self.mean += (level - self.mean) / self.windows
        self.mean_score += (score - self.mean_score) / self.windows
        difference = min(abs(level - self.mean), _MARGIN)
        self.deviation += (difference - self.deviation) / _WINDOWS_AVERAGED

    def _is_talker(self, level: float, is_speech: bool) -> bool:
        self.silence_ms = 0 if is_speech else min(self.silence_ms + WINDOW_MS, _FORGETS_MS)
        if self.silence_ms == _FORGETS_MS:
            self.voice_ms = self.louder_ms = 0
        elif is_speech and self.voice_ms >= _KNOWS_VOICE_MS and level > self.voice + _LOUDER:
            self.louder_ms = min(self.louder_ms + WINDOW_MS, _CALLER_MS)
        elif is_speech:
            self._follow_voice(level)
        return self.louder_ms == _CALLER_MS and level < self.voice + _MARGIN

    def _follow_voice(self, level: float) -> None:
        is_new = self.voice_ms < _KNOWS_VOICE_MS
        if not self.voice_ms or (is_new and level > self.voice + _LOUD):
            self.voice = level
        elif abs(level - self.voice) < _LOUD:
            self.voice += (level - self.voice) * _VOICE_RATE
        self.voice_ms = min(self.voice_ms + WINDOW_MS, _KNOWS_VOICE_MS)
        if self.louder_ms < _CALLER_MS and level < self.voice:
            self.louder_ms = 0
