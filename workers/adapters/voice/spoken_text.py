"""Reduces a sentence of Markdown to the words that should be spoken."""

from collections.abc import Iterator, Sequence

import emoji
from markdown_it import MarkdownIt
from markdown_it.token import Token
from yarl import URL

_MARKDOWN = MarkdownIt("commonmark", {"html": False}).enable("strikethrough")


def spoken_text(sentence: str, *, starts_line: bool) -> str:
    """Return the words, or "" if there are none. Only a new line begins a heading or list."""
    text = emoji.replace_emoji(sentence, " ").strip()
    if starts_line and text.startswith("|"):
        text = ", ".join(filter(None, map(str.strip, text.split("|"))))
    tokens = _MARKDOWN.parse(text) if starts_line else _MARKDOWN.parseInline(text)
    words = " ".join(" ".join(map(_spoken_word, "".join(_parts(tokens)).split())).split())
    return words if any(map(str.isalnum, words)) else ""


def _parts(tokens: Sequence[Token]) -> Iterator[str]:
    for index, token in enumerate(tokens):
        if token.children:
            yield from _parts(token.children)
        elif token.type in ("text", "code_inline", "code_block", "fence"):
            yield token.content
        elif token.type == "list_item_open" and token.info:
            yield f"{token.info}{token.markup} "
        elif token.type in ("em_open", "em_close") and 0 < index < len(tokens) - 1:
            # Markdown reads 2*3*4 as emphasis.
            if tokens[index - 1].content[-1:].isdigit() and tokens[index + 1].content[:1].isdigit():
                yield token.markup
        elif token.block or token.type.endswith("break"):
            yield " "


def _spoken_word(word: str) -> str:
    """Shorten a URL to its host, and drop emphasis that begins or ends in another sentence."""
    if "://" in word:
        address = word.strip("<>()[].,;:!?\"'")
        try:
            host = URL(address[max(address.find("http"), 0) :]).host or ""
        except ValueError:
            host = ""
        return host.removeprefix("www.") + (word[-1] if word[-1] in ".,;:!?" else "")
    word = word.replace("**", "").replace("~~", "").replace("`", "")
    word = word if "@" in word else word.replace("_", " ")
    before, star, after = word.partition("*")
    is_product = before[-1:].isalnum() and after[:1].isalnum()
    return word.replace(star, "") if any(map(str.isalpha, word)) and not is_product else word
