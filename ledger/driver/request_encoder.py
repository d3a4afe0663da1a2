"""Encode the requests of one conversation, and each of its messages only once."""

from collections import defaultdict
from typing import Any

from ledger.log.json_value import JsonValue, to_json
from ledger.providers.base import Json


class RequestEncoder:
    """Gives what `to_json` gives, provided that no message is changed once it has been sent."""

    def __init__(self) -> None:
        self._lists: defaultdict[str, _EncodedList] = defaultdict(_EncodedList)

    def __call__(self, body: Json) -> JsonValue:
        parts, exact = list[bytes](), True
        for key, value in body.items():
            encoded = self._lists[key].encode(value) if type(value) is list else to_json(value)
            parts += [b"," if parts else b"", to_json(key).data, b":", encoded.data]
            exact &= encoded.exact
        return JsonValue(b"".join([b"{", *parts, b"}"]), exact)


class _EncodedList:
    def __init__(self) -> None:
        self._items: list[Any] = []
        self._encoded = to_json([])

    def encode(self, items: list[Any]) -> JsonValue:
        known = len(self._items)
        # This is quick, since a list takes an item that is the same object to be equal.
        if not known or items[:known] != self._items:
            self._encoded = to_json(items)
        elif len(items) > known:
            old, new = self._encoded, to_json(items[known:])
            data = b"".join([memoryview(old.data)[:-1], b",", new.data[1:]])
            self._encoded = JsonValue(data, old.exact and new.exact)
        self._items = items.copy()
        return self._encoded
