"""Find literal text in a recorded value, whatever its case and however JSON escaped it."""

import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import suppress
from unicodedata import normalize

from ledger.errors import LedgerError

CONTEXT_CHARS = 30
_QUOTED = re.compile(r'"([^"\\]*(?:\\.[^"\\]*)*)"?', re.DOTALL)


def folded(text: str) -> str:
    """The same for texts that differ only in case, or in how their accents are encoded."""
    if text.isascii():
        return text.lower()
    return normalize("NFC", normalize("NFD", text).casefold()).replace("i\u0307", "i")


class Matcher:
    """Looks for one text."""

    def __init__(self, text: str) -> None:
        if not text:
            raise LedgerError("the text to search for is empty; give an order number or a message")
        self._wanted = folded(text)
        # A key is the name of a field, unless it is an id, as in {"ORD-9": "sent"}.
        self._is_like_an_id = re.search(r"[\d@]", text) is not None
        self._is_like_json = re.search(r'["{}\[\]:,]', text) is not None

    def texts_in(self, value: object) -> Iterator[str]:
        """The strings and numbers within `value` that hold the text, in order."""
        waiting = [value]
        while waiting:
            match part := waiting.pop():
                case str():
                    inner = _json_within(part)
                    if (inner is None or self._is_like_json) and self._wanted in folded(part):
                        yield part
                    elif inner is not None:
                        waiting.append(inner)
                    elif "\\" in part:
                        waiting += reversed(_unescaped_quotations(part))
                case dict():
                    for key, item in reversed(part.items()):
                        waiting += (item, key) if self._is_like_an_id else (item,)
                case list():
                    waiting += reversed(part)
                case int() | float() if not isinstance(part, bool):
                    waiting.append(str(part))

    def excerpt(self, text: str) -> str:
        """The first match in one of `texts_in`, with a little of each side."""

        def folded_length(end: int) -> int:
            return len(folded(text[:end]))

        at, places = folded(text).find(self._wanted), range(len(text) + 1)
        start = max(bisect_right(places, at, key=folded_length) - 1 - CONTEXT_CHARS, 0)
        stop = bisect_left(places, at + len(self._wanted), key=folded_length) + CONTEXT_CHARS
        return "..." * (start > 0) + text[start:stop] + "..." * (stop < len(text))


def _json_within(text: str) -> object:
    """What a string holds if it is all JSON, as a tool's arguments often are. Otherwise None."""
    if text.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            # Numbers stay as they were written, and so does a word such as NaN.
            return json.loads(text, parse_int=str, parse_float=str, parse_constant=str)
    return None


def _unescaped_quotations(text: str) -> list[str]:
    """For JSON that is only part of a string, as in an error's message or a value that was cut."""
    found = []
    for quoted in _QUOTED.findall(text):
        if "\\" in quoted:
            with suppress(ValueError):
                found.append(json.loads(f'"{quoted}"'))
    return found
