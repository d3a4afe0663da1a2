"""An item of a request that later requests repeat, with what has been worked out from it."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

T = TypeVar("T")


class ParsedItem(dict[str, Any]):
    """A message or tool, as `RequestParser` read it. Requests share it, so never change it."""

    __slots__ = ("derived",)

    def __init__(self, fields: dict[str, Any]) -> None:
        super().__init__(fields)
        self.derived: dict[object, Any] = {}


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


def map_once(function: Callable[[Any], T], items: Iterable[Any], name: object = None) -> list[T]:
    """Map `once_per_item` over a long list, with no call for an item whose result is known."""
    name, read = name or function, once_per_item(function, name)
    return [
        item.derived[name] if type(item) is ParsedItem and name in item.derived else read(item)
        for item in items
    ]
