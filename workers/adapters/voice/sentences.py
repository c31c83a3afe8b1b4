"""Splits streamed text into sentences. No characters are added or dropped.

Each cut depends only on the text since the previous cut. So the cuts do not depend on the size of
the pieces, and another worker that continues after a cut makes the same later cuts.
"""

import unicodedata
from functools import cache

from yasbd import BoundaryDetector
from yasbd.rules import get_supported_langs

# A longer sentence is cut, so that its speech does not wait for its end.
_MAX_CHARS, _MAX_CHARS_WITH_LINK = 160, 1000
# A shorter clause would finish playing before the rest of its sentence is ready.
_MIN_CLAUSE_BYTES = 10
_CLAUSE_MARKS, _UNSPACED_CLAUSE_MARKS = ",;:\u060c\u061b", "\u2014\u3001\uff0c\uff1a\uff1b"
_CLOSING_MARKS = '*_`")\u201d\u00bb\u300d\u300f\uff09'
# The detector misses an end that these marks follow, and the full stops of Khmer and Tibetan.
_FOR_DETECTOR = str.maketrans(
    dict.fromkeys(_CLOSING_MARKS, " ") | dict.fromkeys("\u17d4\u17d5\u0f0d", "\u3002")
)
_LANGUAGES = set(get_supported_langs()) - {"auto"}


def language_code(language: str) -> str:
    """Reduce a tag such as `en-US` to its language."""
    return language.lower().replace("_", "-").partition("-")[0]


@cache
def _detector(code: str) -> BoundaryDetector:
    return BoundaryDetector(code, preserve_quote_and_paren=False)


class SentenceSplitter:
    """With `cuts_first_clause`, the first cut may come after a clause, so speech starts sooner."""

    def __init__(self, language: str | None = None, *, cuts_first_clause: bool = False) -> None:
        self.rest = ""
        # The English rules know the sentence marks of other scripts, but not their abbreviations.
        code = language_code(language or "")
        self._detector = _detector(code if code in _LANGUAGES else "en")
        self._cuts_clause = cuts_first_clause
        self._checked = 0

    def add(self, text: str) -> list[str]:
        self.rest += text
        complete = []
        while self._checked < len(self.rest):
            self._checked += 1
            if cut := self._cut_in(self.rest[: self._checked]):
                complete.append(self._take(cut))
        return complete

    def flush(self) -> list[str]:
        """Return the rest as a sentence, without the whitespace at its end."""
        return [self._take(cut)] if (cut := len(self.rest.rstrip())) else []

    @property
    def seems_complete(self) -> bool:
        """Whether the rest would be cut as a sentence if a new sentence followed."""
        text = self.rest.rstrip()
        may_be_decimal = self.rest[-2:-1].isdigit() and self.rest.endswith(".")
        return not may_be_decimal and bool(text) and self._sentence_end(f"{text} The") > 0

    def _take(self, count: int) -> str:
        taken, self.rest = self.rest[:count], self.rest[count:]
        self._checked, self._cuts_clause = 0, False
        return taken

    def _cut_in(self, text: str) -> int:
        """Return where the last character of `text` allows a cut, or 0."""
        if text[-1] == "\n" and not text.isspace():
            return len(text.rstrip())
        if _is_word_after_mark(text) and (cut := self._sentence_end(text.rstrip())):
            return cut
        if self._cuts_clause and (cut := _clause_end(text)):
            return cut
        return _cut_in_long_text(text) if len(text) > _MAX_CHARS else 0

    def _sentence_end(self, text: str) -> int:
        words = text.translate(_FOR_DETECTOR).lstrip()
        for end in self._detector.detect(words):
            cut = len(text) - len(text[len(text) - len(words) + end :].lstrip(_CLOSING_MARKS))
            if cut < len(text) and not _ends_inside_link(text[: cut + 1]):
                return cut
        return 0


def _is_word_after_mark(text: str) -> bool:
    """Whether such a word has just begun or ended. After "no.", only the whole word decides."""
    before = text[:-1]
    if not text[-1].isalnum():
        before, _, word = before.rpartition(" ")
        if not word.isalpha():
            return False
    before = before.rstrip()
    return bool(before) and unicodedata.category(before[-1])[0] in "PS"


def _clause_end(text: str) -> int:
    # A space must follow the mark, or the mark could be part of a number or a time.
    if text[-1] == " " and len(text) > 1 and text[-2] in _CLAUSE_MARKS:
        clause = text[:-1]
    elif text[-1] in _UNSPACED_CLAUSE_MARKS:
        clause = text
    else:
        return 0
    is_long_enough = len(clause.strip().encode(errors="replace")) >= _MIN_CLAUSE_BYTES
    return len(clause) if is_long_enough and not _ends_inside_link(text) else 0


def _cut_in_long_text(text: str) -> int:
    after_comma = text.rfind(", ", _MAX_CHARS // 2) + 1
    cut = after_comma or max(text.rfind(" ", 1), 0) or len(text) - 1
    is_in_link = _ends_inside_link(text) or _ends_inside_link(text[: cut + 1])
    return 0 if is_in_link and len(text) <= _MAX_CHARS_WITH_LINK else cut


def _ends_inside_link(text: str) -> bool:
    """Whether a link is unfinished. Half a link would not be recognized, and would be spoken."""
    is_in_brackets = text.rfind("[") > text.rfind("]") or text.rfind("](") > text.rfind(")")
    return is_in_brackets or "://" in text.rpartition(" ")[2]
