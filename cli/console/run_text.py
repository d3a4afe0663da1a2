"""Recorded values as lines of text, cut to what one page should hold."""

import json
from typing import NamedTuple

from cli.views.formats import recorded
from cli.views.imported import said_words
from ledger.queries.rows import ShownContent

_EXCERPT_CHARS, _EXCERPT_LINES = 700, 12


class Excerpt(NamedTuple):
    lines: list[str]
    is_cut: bool


def excerpt(content: ShownContent, *, chat: bool = False) -> Excerpt:
    """With `chat`, a message or reply is cut down to what it says."""
    is_message = chat and not isinstance(content["value"], list)
    text = recorded(content, chat=True) if is_message else said_words(content)
    lines = lines_of(text[:_EXCERPT_CHARS])
    is_cut = len(text) > _EXCERPT_CHARS or len(lines) > _EXCERPT_LINES
    return Excerpt(lines[:_EXCERPT_LINES], is_cut)


def whole_text(content: ShownContent) -> str:
    if (value := content["value"]) is None:
        return recorded(content)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, indent=2)


def lines_of(text: str) -> list[str]:
    """A page spells out every control character, so line ends and tabs are taken out first."""
    return text.replace("\r\n", "\n").expandtabs(4).split("\n")
