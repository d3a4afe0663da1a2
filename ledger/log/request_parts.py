"""Take a request apart, so that each of its messages can be stored once."""

from typing import Any, NamedTuple

from ledger.log.json_value import JsonValue, to_json
from ledger.log.parsed_item import ParsedItem, fold_once, map_once

# A request is taken apart only this far. Anything deeper or wider is one piece.
_MAX_SHAPE_DEPTH, _MAX_SHAPE_KEYS = 3, 64

# A list's length, a dict of shapes, or None for a single piece.
Shape = int | dict[str, "Shape"] | None
# By its path, each list of a request as JSON, and its items.
_Lists = dict[str, tuple[bytes, list[JsonValue]]]


class RequestParts(NamedTuple):
    shape: Shape
    pieces: list[JsonValue]
    size_bytes: int  # of the whole request, as compact JSON


class RequestSplitter:
    """Splits requests into pieces. It remembers the last, so one that has grown is cheap."""

    def __init__(self) -> None:
        self._last: _Lists = {}

    def take_apart(self, request: object) -> RequestParts:
        pieces: list[JsonValue] = []
        lists: _Lists = {}
        shape, size_bytes = self._split(request, "", pieces, lists)
        self._last = lists
        return RequestParts(shape, pieces, size_bytes)

    def _split(
        self, part: object, path: str, pieces: list[JsonValue], lists: _Lists
    ) -> tuple[Shape, int]:
        """Add to `pieces` and `lists`, and return the shape and the bytes of `part`."""
        if isinstance(part, list) and part and isinstance(part[0], ParsedItem):
            pieces.extend(map_once(to_json, part))
            return len(part), fold_once(_with_sizes, len("["), part)
        # A list of numbers, such as token ids, is not worth a row for each.
        if isinstance(part, list | tuple) and not (part and isinstance(part[0], int | float)):
            whole, items = lists[path] = self._items(list(part), path)
            pieces.extend(items)
            return len(items), len(whole)
        if isinstance(part, dict) and _has_plain_keys(part) and path.count(".") < _MAX_SHAPE_DEPTH:
            inner = {
                key: self._split(value, f"{path}.{key}", pieces, lists)
                for key, value in part.items()
            }
            size = sum(len(f'"{key}":,'.encode()) + size for key, (_, size) in inner.items())
            return {key: shape for key, (shape, _) in inner.items()}, max(size + 1, len("{}"))
        pieces.append(to_json(part))
        return None, len(pieces[-1].data)

    def _items(self, values: list[object], path: str) -> tuple[bytes, list[JsonValue]]:
        whole = to_json(values).data
        last, known = self._last.get(path, (b"[]", []))
        # The same bytes, up to the end of an item, are the same items.
        end = len(last) - 1
        is_continued = whole[end : end + 1] in (b",", b"]") and whole.startswith(
            memoryview(last)[:end]
        )
        if not (is_continued and last.startswith(b"[")):
            known = []
        return whole, [*known, *map(to_json, values[len(known) :])]


def put_together(shape: Shape, values: list[Any]) -> Any:
    rest = iter(values)

    def build(part: Shape) -> Any:
        if isinstance(part, dict):
            return {key: build(inner) for key, inner in part.items()}
        return next(rest) if part is None else [next(rest) for _ in range(part)]

    return build(shape)


def _with_sizes(size_bytes: int, items: list[Any]) -> int:
    """Each item is followed by a comma or the closing bracket."""
    return size_bytes + sum([len(piece.data) + 1 for piece in map_once(to_json, items)])


def _has_plain_keys(part: dict[Any, Any]) -> bool:
    return len(part) <= _MAX_SHAPE_KEYS and all(type(k) is str and k.isidentifier() for k in part)
