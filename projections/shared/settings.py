"""A budget and the breaker, as the application gives them and as the log keeps them."""

import re
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    AwareDatetime,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PlainSerializer,
    model_validator,
)

from projections.durations import parse_duration
from projections.full_dump import dump_in_full
from projections.limits import CountOrOff, DollarsOrOff, DurationOrOff, ShareOrOff, duration_text
from projections.shared import periods
from projections.values import Setting, Value
from projections.zero import is_zero, warn_caller_once


def _name(given: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,63}", given):
        raise ValueError(f"{given!r} is not allowed; use up to 64 letters, digits, _ . and -")
    return given


def _per(given: str | None) -> str | None:
    if given is not None and not re.fullmatch(r"user|route|tag:[^\0]{1,256}", given):
        raise ValueError(
            f'{given!r} is not allowed; give "user", "route", "tag:KEY" or "tag:KEY=VALUE"'
        )
    return given


def _window(given: object) -> timedelta:
    if not (length := parse_duration(given)):
        raise ValueError('a window cannot be empty; give one such as "1h"')
    return length


def _not_zero(given: object) -> object:
    if given is not None and re.fullmatch(r"[$0.]+", str(given)):
        raise ValueError("an override cannot be zero; to allow nothing, give blocked instead")
    return given


def _average_or_off(given: object) -> Decimal | None:
    if given is not None and not re.fullmatch(r"[0-9]{1,12}(\.[0-9]{1,3})?", str(given)):
        raise ValueError(f"{given!r} is not allowed; give a number such as 5 or 4.5, or 0 for off")
    return Decimal(str(given or 0)) or None


Window = Annotated[
    timedelta, BeforeValidator(_window), PlainSerializer(duration_text, when_used="json")
]


class Override(Setting):
    """The limits of one user, route or tag value, in place of its budget's."""

    max_cost: Annotated[DollarsOrOff, BeforeValidator(_not_zero)] = None
    max_runs: Annotated[CountOrOff, BeforeValidator(_not_zero)] = None
    blocked: bool = False
    until: AwareDatetime | None = None

    @model_validator(mode="after")
    def _says_one_thing(self) -> Self:
        if self.blocked == bool(self.max_cost or self.max_runs):
            raise ValueError(
                "give max_cost or max_runs above zero, or else blocked to allow nothing"
            )
        return self

    def applies_at(self, at: datetime) -> bool:
        return self.until is None or at < self.until


class Opening(Value):
    """What one key had used in the period when its budget was set."""

    at: AwareDatetime
    micros: NonNegativeInt = 0
    runs: NonNegativeInt = 0
    corrected_micros: int = 0  # the part of `micros` that comes from corrections


class ForKey(Value):
    """What a budget gains when it binds a run."""

    span: periods.Span | None = None  # as the writer's time-zone data had it
    override: Override | None = None
    opening: Opening | None = None
    is_missing: bool = False  # the run lacks the key that the budget requires


class Budget(Setting):
    """A limit on spend, on runs or on both, over a sliding window or a calendar period.

    Without `per` all runs share it. With "user", "route" or "tag:KEY", each value has its own.
    """

    name: Annotated[str, AfterValidator(_name)]
    window: Window | None = None
    max_cost: DollarsOrOff = None
    max_runs: CountOrOff = None
    per: Annotated[str | None, AfterValidator(_per)] = None
    enforce: bool = True  # False only records what would have been refused
    warn_at: ShareOrOff = None
    period: periods.Period | None = None
    timezone: Annotated[str | None, AfterValidator(periods.known_zone)] = None  # None is UTC
    require_key: bool = False
    for_key: ForKey = Field(default=ForKey.model_construct(), repr=False)  # the ledger fills it

    def __init__(self, name: str | None = None, **fields: Any) -> None:
        super().__init__(**{"name": name, **fields})
        for field in "max_cost", "max_runs":
            if is_zero(fields.get(field)):
                advice = "give None for off, or block one key with override_budget"
                warn_caller_once(f"{field}=0 turns that limit of the budget off; {advice}.")

    # So that pydantic does not call it for a budget in a log or from a command.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    @model_validator(mode="after")
    def _limits_something(self) -> Self:
        if self.max_cost is None and self.max_runs is None:
            raise ValueError("a budget needs max_cost or max_runs above zero")
        return self

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if (self.window is None) == (self.period is None):
            raise ValueError("a budget needs either window or period")
        if self.timezone is not None and self.period is None:
            raise ValueError("timezone goes only with period")
        if self.require_key and (self.per is None or "=" in self.per):
            raise ValueError("require_key needs per, with no =VALUE")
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
