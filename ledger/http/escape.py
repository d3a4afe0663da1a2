"""Takes a halt out through a library that would retry or rename any `Exception`."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from typing import Any


class _Escape(BaseException):
    """Holds one of our errors. Like a cancellation, it passes `except Exception`."""


@dataclass
class _Call:
    is_open: bool = True  # a task that the call started inherits this, and may outlive it


_call: ContextVar[_Call | None] = ContextVar("haltledger_escape", default=None)


def escape_with(error: Exception) -> None:
    """Have the surrounding `with_escape` call raise `error`. Return if there is none."""
    if _is_in_call():
        raise _Escape(error)


def with_escape(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, raising whatever is given to `escape_with` below it."""

    @wraps(function)
    def blocking(*arguments: Any, **keywords: Any) -> Any:
        with _outermost_call():
            return function(*arguments, **keywords)

    @wraps(function)
    async def awaited(*arguments: Any, **keywords: Any) -> Any:
        with _outermost_call():
            return await function(*arguments, **keywords)

    return awaited if inspect.iscoroutinefunction(function) else blocking


def _is_in_call() -> bool:
    return (call := _call.get()) is not None and call.is_open


@contextmanager
def _outermost_call() -> Iterator[None]:
    if _is_in_call():
        yield
        return
    # It is closed and not reset, since the collector may end a coroutine in another context.
    _call.set(call := _Call())
    try:
        yield
    except _Escape as escape:
        [error] = escape.args
        context = error.__context__
        try:
            raise error
        finally:
            error.__context__ = context  # so that a traceback does not show the escape
    finally:
        call.is_open = False
