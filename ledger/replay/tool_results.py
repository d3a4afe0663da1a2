"""Make, from a recorded outcome, the Python value or the exception that the code got."""

import builtins
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, get_type_hints

from pydantic import TypeAdapter

from ledger.log.json_value import JsonValue, to_json


def result_of(function: Callable[..., Any], recorded: JsonValue) -> Any:
    """As the type that `function` says it returns, if that changes nothing of the value."""
    plain = recorded.value()
    with suppress(Exception):
        hint = get_type_hints(function)["return"]
        typed = TypeAdapter(hint).validate_json(recorded.data, by_name=True)
        if to_json(typed, sort_keys=True).data == to_json(plain, sort_keys=True).data:
            return typed
    return plain


def names_visible_to(function: Callable[..., Any]) -> Mapping[str, Any]:
    return getattr(inspect.unwrap(function), "__globals__", {})


def error_of(type_name: str | None, recorded: object, near: Mapping[str, Any]) -> Exception:
    """An exception with the recorded name and text, of the real class where that is loaded.

    The class is looked for in `near` first. Nothing is imported on the word of a log.
    """
    name = type_name or "Exception"
    text = str(recorded).removeprefix(f"{name}: ")
    named = (near.get(name), getattr(builtins, name, None))
    loaded = (kind for kind in _descendants(Exception) if kind.__name__ == name)
    kinds = (k for k in (*named, *loaded) if isinstance(k, type) and issubclass(k, Exception))
    kind = next(kinds, Exception)
    with suppress(Exception):
        error = kind(text)
        if (type(error).__name__, str(error)) == (name, text):
            return error
    # Its constructor wants more than the log has, or words the text in its own way.
    members = {"__init__": Exception.__init__, "__str__": lambda self: text}
    try:
        likeness: Exception = type(name, (kind,), members)(text)
    except TypeError:  # a class that cannot be derived from
        likeness = type(name, (Exception,), members)(text)
    return likeness


def _descendants(kind: type[Exception]) -> Iterator[type[Exception]]:
    for child in kind.__subclasses__():
        yield child
        yield from _descendants(child)
