"""Tracks which words of a Pipecat bot's sentences have been played.

A speech service announces each sentence before its audio. If it has no word timestamps, the words
are spread evenly over that audio.
"""

from dataclasses import dataclass

from workers.adapters.frameworks.words import begins_with, end_of_word_at, rest_after

# The assumed pace of a sentence whose audio is still arriving.
_CHARACTERS_PER_SECOND = 14


@dataclass
class _Sentence:
    text: str
    has_timestamps: bool
    request: int
    """The number of the model's request, or 0 for text that the bot says by itself."""
    seconds: float = 0
    is_complete: bool = False
    played_seconds: float = 0
    said: int = 0


class Sentences:
    def __init__(self) -> None:
        self._coming: dict[int, _Sentence] = {}
        self._last: _Sentence | None = None
        self._playing: _Sentence | None = None
        self._playing_id: int | None = None
        self._unannounced: str | None = None
        """The model's text that waits for the speech service, or `None` if that is not known."""
        self._is_all_written = False
        self._writing = 0
        """The number of the request whose text the model is writing, or wrote last."""
        self._announcing = 0
        """The number of the request whose sentences are reaching the transport, or 0."""

    def unsaid(self, answered: int) -> str:
        """Return the text that has not been played, for the requests up to the number `answered`.

        After a takeover, the model is run again for later requests.
        """
        sentences = [self._playing, *self._coming.values()]
        rest = "".join(s.text[s.said :] for s in sentences if s and s.request <= answered)
        # Text that the model is still writing may stop in the middle of a word.
        is_kept = self._is_all_written and self._writing <= answered
        waiting = (self._unannounced or "").strip() if is_kept else ""
        return f"{rest} {waiting}" if waiting else rest

    @property
    def has_audio(self) -> bool:
        return self._playing is None or self._playing.has_timestamps or self._playing.seconds > 0

    # As the model's text is sent to the speech service

    def start_writing(self, request: int) -> None:
        self._writing = request
        self._unannounced, self._is_all_written = self._unannounced or "", False

    def write(self, text: str) -> None:
        if self._unannounced is not None:
            self._unannounced += text

    def finish_writing(self) -> None:
        self._is_all_written = True

    # As frames reach the transport

    def start_announcing(self, request: int) -> None:
        self._announcing = request

    def announce(self, id: int, text: str, *, has_timestamps: bool) -> None:
        self._last = _Sentence(f" {text.strip()}", has_timestamps, self._announcing)
        self._coming[id] = self._last
        if self._announcing:
            # If the service has changed or skipped text, the place in the model's text is lost.
            written = self._unannounced or ""
            self._unannounced = rest_after(written, text) if begins_with(written, text) else None

    def finish_announcing(self) -> None:
        self._unannounced, self._announcing = None, 0

    def add_audio(self, seconds: float) -> None:
        if self._last is not None and not self._last.is_complete:
            self._last.seconds += seconds

    def complete(self) -> None:
        if self._last is not None:
            self._last.is_complete = True

    # As frames are played. The methods return the words that the caller has newly heard.

    def begin(self, id: int) -> None:
        self._playing, self._playing_id = self._coming.pop(id, None), id

    def play(self, seconds: float) -> str:
        if (sentence := self._playing) is None or sentence.has_timestamps:
            return ""
        length, total = len(sentence.text), sentence.seconds
        if not (sentence.is_complete and total):
            total = max(total, length / _CHARACTERS_PER_SECOND)
        sentence.played_seconds += seconds
        reached = max(length * sentence.played_seconds / total, 1)
        return self._say_until(sentence, end_of_word_at(sentence.text, reached))

    def confirm(self, text: str, sentence_id: int | None) -> str:
        """Take the service's report that it has spoken a word or a whole sentence."""
        sentence = self._playing
        if sentence is not None and sentence.has_timestamps:
            sentence.said = len(sentence.text) - len(
                rest_after(sentence.text[sentence.said :], text)
            )
        elif sentence is not None and sentence_id == self._playing_id:
            return self._say_until(sentence, len(sentence.text))
        return text

    def end(self) -> None:
        self._playing = None

    def _say_until(self, sentence: _Sentence, end: int) -> str:
        words, sentence.said = sentence.text[sentence.said : end], max(sentence.said, end)
        return words
