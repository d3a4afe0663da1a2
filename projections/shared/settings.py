"""A budget and the breaker, as the application gives them and as the log keeps them."""

import re
from datetime import timedelta
from decimal import Decimal
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, PlainSerializer, model_validator

from projections.durations import parse_duration
from projections.full_dump import dump_in_full
from projections.limits import CountOrOff, DollarsOrOff, DurationOrOff, ShareOrOff, duration_text
from projections.values import Setting


def _name(given: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,63}", given):
        raise ValueError(f"{given!r} is not allowed; use up to 64 letters, digits, _ . and -")
    return given


def _per(given: str | None) -> str | None:
    if given is not None and not re.fullmatch(r"user|route|tag:[^\0]{1,256}", given):
        raise ValueError(f'{given!r} is not allowed; give "user", "route" or "tag:KEY"')
    return given


def _window(given: object) -> timedelta:
    if not (length := parse_duration(given)):
        raise ValueError('a window cannot be empty; give one such as "1h"')
    return length


def _average_or_off(given: object) -> Decimal | None:
    if given is not None and not re.fullmatch(r"[0-9]{1,12}(\.[0-9]{1,3})?", str(given)):
        raise ValueError(f"{given!r} is not allowed; give a number such as 5 or 4.5, or 0 for off")
    return Decimal(str(given or 0)) or None


Window = Annotated[
    timedelta, BeforeValidator(_window), PlainSerializer(duration_text, when_used="json")
]


class Budget(Setting):
    """A limit on spend, on runs or on both, over a sliding window.

    Without `per` all runs share it. With "user", "route" or "tag:KEY", each value has its own.
    """

    name: Annotated[str, AfterValidator(_name)]
    window: Window
    max_cost: DollarsOrOff = None
    max_runs: CountOrOff = None
    per: Annotated[str | None, AfterValidator(_per)] = None
    enforce: bool = True  # False only records what would have been refused
    warn_at: ShareOrOff = None

    def __init__(self, name: str | None = None, **fields: Any) -> None:
        super().__init__(**{"name": name, **fields})

    @model_validator(mode="after")
    def _limits_something(self) -> Self:
        if self.max_cost is None and self.max_runs is None:
            raise ValueError("a budget needs max_cost or max_runs above zero")
        return self


class Breaker(Setting):
    """Refuses new runs once the window's runs, `min_runs` or more, pass either threshold.

    It closes again after `cool_down`, or with 0 or None only when an operator closes it.
    """

    max_average_steps: Annotated[Decimal | None, BeforeValidator(_average_or_off)] = None
    max_cost_per_hour: DollarsOrOff = None
    window: Window = timedelta(minutes=15)
    min_runs: CountOrOff = 10
    cool_down: DurationOrOff = timedelta(minutes=15)

    def __init__(self, **fields: Any) -> None:
        super().__init__(**fields)


# With its defaults, so that a run audits the same after a default has changed.
KeptBreaker = Annotated[Breaker, PlainSerializer(dump_in_full)]
