"""Finds how much of a text has been spoken."""

import re

# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_WORD = re.compile(r"[\u2e80-\u9fff][^\w\s]*|[^\s\u2e80-\u9fff]+")


def end_of_word_at(text: str, position: float) -> int:
    """Return the end of the last word that starts at or before `position`."""
    return max((word.end() for word in _WORD.finditer(text) if word.start() <= position), default=0)


def rest_after(text: str, spoken: str) -> str:
    """Return what follows `spoken` in `text`, or nothing if `text` does not begin that way.

    Only letters and digits are compared, because a speech service may change the punctuation.
    """
    wanted = [character.lower() for character in spoken if character.isalnum()]
    places = [place for place, character in enumerate(text) if character.isalnum()]
    if [text[place].lower() for place in places[: len(wanted)]] != wanted or not places:
        return ""
    return text[end_of_word_at(text, places[len(wanted) - 1]) if wanted else 0 :]
