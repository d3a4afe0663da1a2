"""Parse a run's requests, without reading again the messages and tools that they repeat.

An item is known by its exact text, so a body always equals what `json.loads` makes of it.
"""

import json
import re
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from ledger.log.parsed_item import ParsedItem, once_per_item
from ledger.providers.base import Json

# All is forgotten once it outweighs so many of the longest request, or passes the fixed limit.
_REMEMBERED_REQUESTS, _MAX_REMEMBERED_BYTES = 8, 32 * 2**20
_REMEMBERED_REQUESTS_WITH_NO_REPEAT = 2  # a run of unrelated calls gains nothing from more
_ITEM_OVERHEAD_BYTES = 500  # so that tiny items count too

PriceMark = Literal["cache", "long_cache", "audio"]
_PRICE_MARKS: dict[PriceMark, re.Pattern[bytes]] = {
    "cache": re.compile(rb'"(cache_control|cachePoint)"'),
    "long_cache": re.compile(rb'"ttl":\s*"1h"'),
    "audio": re.compile(rb'"input_audio"'),
}
# Text with a character for each byte has the same structure, and is far quicker to make.
_BYTEWISE = "latin-1"
_SPACE = r"[ \t\n\r]*"
_BODY_START, _BODY_END = re.compile(_SPACE + r"\{" + _SPACE), re.compile(_SPACE + r"\}" + _SPACE)
_LIST_START, _LIST_END = re.compile(r"\[" + _SPACE + r"(?=\{)"), re.compile(_SPACE + r"\]")
_COLON, _COMMA = re.compile(f"{_SPACE}:{_SPACE}"), re.compile(f"{_SPACE},{_SPACE}")

_decode = json.JSONDecoder().raw_decode
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class ParsedRequest(NamedTuple):
    body: Json  # empty unless the request is a JSON object
    marks: set[PriceMark]  # what its text names anywhere, and costs more than plain input


class _Known(NamedTuple):
    text: str
    item: ParsedItem
    marks: frozenset[PriceMark]


class RequestParser:
    """Threads may share it: what it remembers is a guess, which is checked against the text."""

    def __init__(self) -> None:
        self._forget()

    def parse(self, content: bytes) -> ParsedRequest:
        with suppress(ValueError, RecursionError):
            return self._parse_usual(content.decode(_BYTEWISE))
        return parse_afresh(content)

    def _forget(self) -> None:
        self._by_text: dict[str, _Known] = {}
        self._last_after: dict[str, _Known] = {}  # by the text of an item, or the key of a list
        self._remembered_bytes = self._longest_bytes = 0
        self._has_seen_a_repeat = False

    def _parse_usual(self, text: str) -> ParsedRequest:
        """Raises `ValueError` unless this is an object whose lists of objects hold nothing else."""
        request, at, weight = ParsedRequest({}, set()), _past(_BODY_START, text, 0), len(text)
        try:
            while True:
                start, (key, at) = at, _value_at(text, at)
                if not isinstance(key, str):
                    raise ValueError("a key is no string")
                at = _past(_COLON, text, at)
                if opening := _LIST_START.match(text, at):
                    request.marks.update(_marks_in(text[start:at].encode(_BYTEWISE)))
                    request.body[key], at = self._items(text, opening.end(), key, request.marks)
                    weight += _ITEM_OVERHEAD_BYTES * len(request.body[key])
                else:
                    request.body[key], at = _value_at(text, at)
                    request.marks.update(_marks_in(text[start:at].encode(_BYTEWISE)))
                if _BODY_END.fullmatch(text, at):
                    return request
                at = _past(_COMMA, text, at)
        finally:
            self._longest_bytes = max(self._longest_bytes, weight)
            requests = _REMEMBERED_REQUESTS_WITH_NO_REPEAT
            if self._has_seen_a_repeat:
                requests = _REMEMBERED_REQUESTS
            most = min(requests * self._longest_bytes, _MAX_REMEMBERED_BYTES)
            if self._remembered_bytes > most:
                self._forget()

    def _items(self, text: str, at: int, key: str, marks: set[PriceMark]) -> tuple[list[Json], int]:
        """The list whose first item is at `at`, and where it ends. Adds its marks to `marks`."""
        items: list[Json] = []
        last_after, earlier = self._last_after, key
        if key not in last_after:
            self._remembered_bytes += len(key) + _ITEM_OVERHEAD_BYTES
        while True:
            known = last_after.get(earlier)
            if known is None or not text.startswith(known.text, at):
                known = last_after[earlier] = self._read_item(text, at)
            else:
                self._has_seen_a_repeat = True
            earlier, item, own_marks = known
            items.append(item)
            if own_marks:
                marks |= own_marks
            at += len(earlier)
            if text[at : at + 2] == ",{":  # as nearly every client writes it
                at += 1
            elif closing := _LIST_END.match(text, at):
                return items, closing.end()
            else:
                at = _past(_COMMA, text, at)

    def _read_item(self, text: str, at: int) -> _Known:
        fields, end = _value_at(text, at)
        if not isinstance(fields, dict):
            raise ValueError("an item is no object")
        own = text[at:end]
        if (known := self._by_text.get(own)) is None:
            marks = _marks_in(own.encode(_BYTEWISE))
            known = self._by_text[own] = _Known(own, ParsedItem(fields), marks)
            self._remembered_bytes += len(own) + _ITEM_OVERHEAD_BYTES
        else:
            self._has_seen_a_repeat = True
        return known


def parse_afresh(content: bytes) -> ParsedRequest:
    """Read any request, with no shortcut."""
    body = None
    with suppress(ValueError, RecursionError):
        body = json.loads(content)
    return ParsedRequest(body if isinstance(body, dict) else {}, set(_marks_in(content)))


def write_body(body: Json) -> bytes:
    """A request as compact JSON. Not by `to_json`, which may give up exactness to be storable."""
    pieces = []
    for key, value in body.items():
        pieces += [b",", _written(key), b":"]
        if isinstance(value, list) and value and isinstance(value[0], ParsedItem):
            pieces += [b"[", b",".join(map(_written, value)), b"]"]
        else:
            pieces.append(_written(value))
    return b"".join([b"{", *pieces[1:], b"}"])


@once_per_item
def _written(value: Any) -> bytes:
    return _encode(value).encode(errors="backslashreplace")


def _value_at(text: str, at: int) -> tuple[Any, int]:
    """The value that starts at `at`, and where it ends."""
    value, end = _decode(text, at)
    own = text[at:end]
    return value if own.isascii() else _decode(own.encode(_BYTEWISE).decode())[0], end


def _marks_in(content: bytes) -> frozenset[PriceMark]:
    return frozenset(mark for mark, pattern in _PRICE_MARKS.items() if pattern.search(content))


def _past(pattern: re.Pattern[str], text: str, at: int) -> int:
    if (found := pattern.match(text, at)) is None:
        raise ValueError(f"unexpected text at {at}")
    return found.end()
