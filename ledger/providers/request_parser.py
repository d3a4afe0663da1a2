"""Parse a run's requests, without reading again the messages and tools that they repeat.

An item is known by its exact text, so a body always equals what `json.loads` makes of it. The
start of a list that a recent request had too is compared in one piece.
"""

import json
import re
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from ledger.log.parsed_item import ParsedItem, ParsedList, map_once
from ledger.providers.base import Json

# All is forgotten once it outweighs so many of the longest request, or passes the fixed limit.
_REMEMBERED_REQUESTS, _MAX_REMEMBERED_BYTES = 8, 32 * 2**20
_REMEMBERED_REQUESTS_WITH_NO_REPEAT = 2  # a run of unrelated calls gains nothing from more
_ITEM_OVERHEAD_BYTES = 500  # so that tiny items count too
_RECENT_REQUESTS = 8  # how many interleaved conversations each have a request to go on from
_OUTGROWN_SHARE = 0.75  # a request is dropped once a later one repeats so much of it in one list
_OWN_TEXT = "text"  # the name under which an item keeps the text that it was read from

PriceMark = Literal["cache", "long_cache", "audio"]
_PRICE_MARKS: dict[PriceMark, re.Pattern[bytes]] = {
    "cache": re.compile(rb'"(cache_control|cachePoint)"'),
    "long_cache": re.compile(rb'"ttl"\s*:\s*"1h"'),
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


class _ListText(NamedTuple):
    """A list, as one request spelled it."""

    text: memoryview  # from its first item on
    items: ParsedList
    ends: list[int]  # of each item, in `text`
    marks: dict[PriceMark, int]  # the index of the first item that has each

    def repeated_in(self, content: bytes, at: int) -> int:
        """How many of the first items `content` has from `at` on.

        A binary search, which does not compare again the text that it has found equal.
        """
        least, most, compared = 0, len(self.ends), 0
        while least < most:
            end = self.ends[(middle := (least + most) // 2)]
            if content.startswith(self.text[compared:end], at + compared):
                least, compared = middle + 1, end
            else:
                most = middle
        return least


class _RequestText:
    """A request, and those of its lists that have been read."""

    def __init__(self, content: bytes) -> None:
        self.content = content
        self.lists: dict[str, _ListText] = {}
        self.is_outgrown = False


class RequestParser:
    """Threads may share it: what it remembers is a guess, which is checked against the text."""

    def __init__(self) -> None:
        self.forget()

    def parse(self, content: bytes) -> ParsedRequest:
        with suppress(ValueError, RecursionError):
            return self._parse_usual(_RequestText(content))
        return parse_afresh(content)

    def forget(self) -> None:
        self._by_text: dict[str, _Known] = {}
        self._last_after: dict[str, _Known] = {}  # by the text of an item, or the key of a list
        self._recent: list[_RequestText] = []  # the latest first
        self._remembered_bytes = self._longest_bytes = 0
        self._has_seen_a_repeat = False

    def _parse_usual(self, source: _RequestText) -> ParsedRequest:
        """Raises `ValueError` unless this is an object whose lists of objects hold nothing else."""
        text = source.content.decode(_BYTEWISE)
        request, at, weight = ParsedRequest({}, set()), _past(_BODY_START, text, 0), len(text)
        try:
            while True:
                start, (key, at) = at, _value_at(text, at)
                if not isinstance(key, str):
                    raise ValueError("a key is no string")
                at = _past(_COLON, text, at)
                if opening := _LIST_START.match(text, at):
                    request.marks.update(_marks_in(source.content[start:at]))
                    listed, at = self._list(source.content, text, opening.end(), key)
                    source.lists[key], request.body[key] = listed, listed.items
                    request.marks.update(listed.marks)
                    weight += _ITEM_OVERHEAD_BYTES * len(listed.items)
                else:
                    request.body[key], at = _value_at(text, at)
                    request.marks.update(_marks_in(source.content[start:at]))
                if _BODY_END.fullmatch(text, at):
                    return request
                at = _past(_COMMA, text, at)
        finally:
            self._remember(source, weight)

    def _remember(self, latest: _RequestText, weight: int) -> None:
        """Keep whole requests in the room that the items leave. With no room, forget all."""
        self._longest_bytes = max(self._longest_bytes, weight)
        requests = _REMEMBERED_REQUESTS_WITH_NO_REPEAT
        if self._has_seen_a_repeat:
            requests = _REMEMBERED_REQUESTS
        room = min(requests * self._longest_bytes, _MAX_REMEMBERED_BYTES) - self._remembered_bytes
        if room < 0:
            self.forget()
            return
        recent = []
        for each in latest, *self._recent:
            if each.lists and not each.is_outgrown:
                room -= len(each.content)
                if room >= 0:
                    recent.append(each)
        self._recent = recent[:_RECENT_REQUESTS]

    def _list(self, content: bytes, text: str, start: int, key: str) -> tuple[_ListText, int]:
        """The list whose first item is at `start`, and where it ends."""
        listed = self._repeated_start(content, start, key)
        items, ends, marks = listed.items, listed.ends, listed.marks  # the rest is added to these
        last_after, earlier, at = self._last_after, key, start
        if key not in last_after:
            self._remembered_bytes += len(key) + _ITEM_OVERHEAD_BYTES
        if items:
            earlier, at = items[-1].derived[_OWN_TEXT], start + ends[-1]
        while True:
            if items:
                if text[at : at + 2] == ",{":  # as nearly every client writes it
                    at += 1
                elif closing := _LIST_END.match(text, at):
                    return listed, closing.end()
                else:
                    at = _past(_COMMA, text, at)
            known = last_after.get(earlier)  # most often the same item comes next again
            if known is None or not text.startswith(known.text, at):
                known = last_after[earlier] = self._read_item(text, at)
            else:
                self._has_seen_a_repeat = True
            earlier, item, own_marks = known
            for mark in own_marks:
                marks.setdefault(mark, len(items))
            at += len(earlier)
            items.append(item)
            ends.append(at - start)

    def _repeated_start(self, content: bytes, at: int, key: str) -> _ListText:
        """As much of the list at `at` as a recent request had too."""
        text, best, count = memoryview(content)[at:], None, 0
        for recent in self._recent:
            old = recent.lists.get(key)
            if old and len(old.ends) > count and (same := old.repeated_in(content, at)) > count:
                best, count = recent, same
        if best is None:
            return _ListText(text, ParsedList(), [], {})
        _, items, ends, marks = best.lists[key]
        self._has_seen_a_repeat = True
        best.is_outgrown |= ends[count - 1] > _OUTGROWN_SHARE * len(best.content)
        kept_marks = {mark: index for mark, index in marks.items() if index < count}
        return _ListText(text, items.first(count), ends[:count], kept_marks)

    def _read_item(self, text: str, at: int) -> _Known:
        fields, end = _value_at(text, at)
        if not isinstance(fields, dict):
            raise ValueError("an item is no object")
        own = text[at:end]
        if (known := self._by_text.get(own)) is None:
            marks = _marks_in(own.encode(_BYTEWISE))
            item = ParsedItem(fields)
            item.derived[_OWN_TEXT] = own
            known = self._by_text[own] = _Known(own, item, marks)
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
            items = map_once(_written_after_comma, value)  # so that the body is copied only once
            pieces += [b"[", items[0][1:], *items[1:], b"]"]
        else:
            pieces.append(_written(value))
    return b"".join([b"{", *pieces[1:], b"}"])


def _written(value: Any) -> bytes:
    return _encode(value).encode(errors="backslashreplace")


def _written_after_comma(item: Json) -> bytes:
    return b"," + _written(item)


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
