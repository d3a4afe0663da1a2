"""The items that a run's requests repeat, with what has been worked out from them."""

from collections.abc import Callable
from typing import Any, Self, TypeVar

T = TypeVar("T")

_ITEMS_BETWEEN_CHECKPOINTS = 8  # each costs a copy of what has been worked out


class ParsedItem(dict[str, Any]):
    """A message or tool, as `RequestParser` read it. Requests share it, so never change it."""

    __slots__ = ("derived",)

    def __init__(self, fields: dict[str, Any]) -> None:
        super().__init__(fields)
        self.derived: dict[object, Any] = {}


class ParsedList(list[Any]):
    """A request's list of `ParsedItem`. Once it is read, never change it."""

    __slots__ = ("checkpoints", "repeated")

    def __init__(self) -> None:
        self.repeated = 0  # how many of its first items an earlier request began with too
        # For each use of `fold_once`: a number of first items, and the result for those.
        self.checkpoints: dict[object, tuple[int, Any]] = {}

    def first(self, count: int) -> Self:
        """The start of a later request's list, which repeats so many of these items."""
        later = type(self)()
        later.extend(self[:count])
        later.repeated = count
        known = self.checkpoints.copy()  # another thread may add to them
        later.checkpoints = {name: each for name, each in known.items() if each[0] <= count}
        return later


def once_per_item(function: Callable[[Any], T], name: object = None) -> Callable[[Any], T]:
    """Keep a pure function's result with each `ParsedItem`. Any other value is read afresh.

    A function that is made anew for each request needs a `name` that stays the same.
    """
    name = name or function

    def remembered(item: Any) -> T:
        if type(item) is not ParsedItem:
            return function(item)
        try:
            result: T = item.derived[name]
        except KeyError:
            result = item.derived[name] = function(item)
        return result

    return remembered


def fold_once(
    extend: Callable[[T, list[Any]], T], empty: T, items: list[Any], name: object = None
) -> T:
    """`extend(empty, items)`, going on from the result for a start that earlier requests had.

    `extend` must leave its arguments unchanged, and give the same however the items are divided.
    """
    if type(items) is not ParsedList:
        return extend(empty, items)
    name = name or extend
    done, result = items.checkpoints.get(name, (0, empty))
    # Not at the list's end: an agent often changes its last messages in the next request.
    if items.repeated - done >= _ITEMS_BETWEEN_CHECKPOINTS:
        done, result = items.repeated, extend(result, items[done : items.repeated])
        items.checkpoints[name] = done, result
    return extend(result, items[done:])


def map_once(function: Callable[[Any], T], items: list[Any], name: object = None) -> list[T]:
    """Map `once_per_item` over a long list, with no call for an item whose result is known."""
    name, read = name or function, once_per_item(function, name)

    def extend(earlier: list[T], more: list[Any]) -> list[T]:
        return earlier + [
            item.derived[name] if type(item) is ParsedItem and name in item.derived else read(item)
            for item in more
        ]

    return fold_once(extend, [], items, name)


def gather_once(
    function: Callable[[Any], list[T]], items: list[Any], name: object = None
) -> list[T]:
    """All that `function` finds in the items, in their order."""
    name = name or function

    def extend(earlier: list[T], more: list[Any]) -> list[T]:
        return earlier + [each for found in map_once(function, more, name) for each in found]

    return fold_once(extend, [], items, ("gathered", name))
