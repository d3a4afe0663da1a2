"""What every recorded value has in common."""

from collections.abc import Callable, Iterable
from difflib import get_close_matches
from functools import wraps
from operator import is_
from typing import Any, TypeVar, TypeVarTuple

from pydantic import BaseModel, ConfigDict, Field, model_validator

T = TypeVar("T")
Given = TypeVarTuple("Given")

MAX_TOTAL = 2**63 - 1
MAX_LABEL_CHARS = 256
# The default of a mapping. pydantic deep-copies a plain {} for each value, which is slow.
EMPTY: Any = Field(default_factory=dict)


class Value(BaseModel):
    """An immutable record that refuses fields it does not know."""

    # Schemas are built on first use, so a command pays only for the models that it touches.
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class Setting(Value):
    """A value that people type, so a misspelt field is answered with the nearest right one."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_fields(cls, given: Any) -> Any:
        if isinstance(given, dict):
            known = cls.__pydantic_fields__
            for name in given:
                if name not in known:
                    raise ValueError(f"unknown field {name!r}; {suggest(name, known)}")
        return given


def keeps_last_result(function: Callable[[*Given], T]) -> Callable[[*Given], T]:
    """For a pure function of values that the rules, the fold and a check each call in turn.

    `lru_cache` cannot serve, since a value that holds a mapping has no hash.
    """
    last: tuple[tuple[*Given], T] | None = None

    @wraps(function)
    def call(*given: *Given) -> T:
        nonlocal last
        known = last  # another thread may replace it
        if known is None or not all(map(is_, given, known[0])):
            known = last = given, function(*given)
        return known[1]

    return call


def suggest(name: object, known: Iterable[str]) -> str:
    """Point from a wrong name to the nearest valid one, or else to all of them."""
    names = list(known)
    nearest = get_close_matches(str(name), names, n=1)
    return f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(names)}"


def saturate(total: int) -> int:
    """Stop a total at the largest integer that both stores hold."""
    return total if total < MAX_TOTAL else MAX_TOTAL


def label(text: object) -> str:
    """Make a name storable: bounded, valid UTF-8, and free of the NUL that PostgreSQL refuses."""
    storable = str(text).encode(errors="backslashreplace").decode().replace("\0", "\\x00")
    return storable[:MAX_LABEL_CHARS]
