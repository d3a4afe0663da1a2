"""Zero turns a limit off, so allowing nothing has a word of its own, which the log keeps too."""

import inspect
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal, InvalidOperation
from functools import cache
from typing import Final, Literal, TypeVar

Nothing = Literal["nothing"]
NOTHING: Final = "nothing"
_CAN_ALLOW_NOTHING = re.compile(
    r"max_(cost|total_tokens|model_calls|tool_calls)|tools\..*\.max_calls", re.DOTALL
)
_MICRO_DOLLAR = Decimal("0.000001")

A = TypeVar("A", int, float, Decimal, str)


def at_most(amount: A) -> A | Nothing:
    """A computed amount as a limit: itself, or "nothing" once it is zero or below."""
    if (number := _number(amount)) is None:
        raise ValueError(f"{amount!r} is not an amount; give the dollars or the count that is left")
    return NOTHING if number < _MICRO_DOLLAR else amount


def zero_warnings(settings: Iterable[tuple[str, object]]) -> Iterator[str]:
    """A sentence for each setting whose zero may have been meant to allow nothing."""
    for name, value in settings:
        if _CAN_ALLOW_NOTHING.fullmatch(name) and is_zero(value):
            yield f'{name}=0 turns that limit off; to allow nothing, give "{NOTHING}"'


def is_zero(given: object) -> bool:
    return _number(given) == 0


def warn_caller_once(message: str) -> None:
    """Warn at the line that called the function which calls this."""
    frame = inspect.currentframe()
    caller = frame and frame.f_back and frame.f_back.f_back
    warn_once(message, *((caller.f_code.co_filename, caller.f_lineno) if caller else ("", 0)))


@cache
def warn_once(message: str, file: str, line: int) -> None:
    """Python's own "once" starts again whenever a library touches the warning filters."""
    warnings.warn_explicit(message, UserWarning, file, line)


def flattened(fields: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    """The fields of `Limits` as they were given, named as `--set` names them."""
    yield from fields.items()
    if isinstance(tools := fields.get("tools"), Mapping):
        for tool, own in tools.items():
            if isinstance(own, Mapping):
                yield from ((f"tools.{tool}.{name}", value) for name, value in own.items())


def _number(given: object) -> Decimal | None:
    if not isinstance(given, int | float | Decimal | str):
        return None
    try:
        number = Decimal(str(given).replace("$", "", 1))
    except InvalidOperation:
        return None
    return number if number.is_finite() else None
