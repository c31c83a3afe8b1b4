"""Recognises a transcript that stops inside a long number, such as a phone number."""

import re

# Fewer digits are usually an amount, 10 or 11 are a phone number, and 16 are a card number.
_UNFINISHED = {*range(3, 10), *range(12, 16)}
_DIGIT_WORDS = "zero|oh|one|two|three|four|five|six|seven|eight|nine"
_DIGIT = re.compile(rf"\d|\b(?:{_DIGIT_WORDS})\b", re.IGNORECASE)
_SEPARATORS = " ,.-()\u2026\u3001\u3002\uff0c"


def ends_inside_number(transcript: str) -> bool:
    ending = _DIGIT.sub("0", transcript[-200:])
    number = ending.removeprefix(ending.rstrip(f"0{_SEPARATORS}"))
    return number.count("0") in _UNFINISHED
