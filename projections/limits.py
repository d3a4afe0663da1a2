"""The limits of one run, as the application gives them and as `run.started` keeps them."""

import re
from collections.abc import Callable, Mapping
from datetime import timedelta
from decimal import Decimal
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, PlainSerializer

from projections.durations import MILLISECOND, format_duration, parse_duration
from projections.ignore_patterns import checked_patterns
from projections.money import parse_dollars, to_micros
from projections.values import EMPTY, MAX_TOTAL, Setting
from projections.zero import NOTHING, Nothing, flattened, warn_caller_once, zero_warnings


def _whole(given: Any, least: int, advice: str) -> int:
    if isinstance(given, str) and given.isascii() and given.isdigit() and len(given) < 20:
        given = int(given)
    if isinstance(given, float) and given.is_integer():
        given = int(given)
    if isinstance(given, bool) or not isinstance(given, int) or not least <= given <= MAX_TOTAL:
        raise ValueError(f"{given!r} is not allowed; {advice}")
    return given


def _positive(given: object) -> int:
    return _whole(given, 1, "give a whole number of 1 or more (this limit cannot be off)")


def _count_or_off(given: object) -> int | None:
    if given is None:
        return None
    return _whole(given, 0, "give a whole number, or 0 or None for off") or None


def _duration_or_off(given: object) -> timedelta | None:
    return None if given is None else parse_duration(given) or None


def _dollars_or_off(given: object) -> Decimal | None:
    dollars = None if given is None else parse_dollars(given)
    if dollars and not to_micros(dollars):
        raise ValueError(f"{given!r} is under a millionth of a dollar; give more, or 0 for off")
    return dollars or None


def _or_nothing(read: Callable[[object], object]) -> BeforeValidator:
    def read_or_nothing(given: object) -> object:
        is_nothing = isinstance(given, str) and given.strip().lower() == NOTHING
        return NOTHING if is_nothing else read(given)

    return BeforeValidator(read_or_nothing)


def allowed_count(limit: int | Nothing | None) -> int | None:
    """What a limit allows, as a number. None is off."""
    return 0 if isinstance(limit, str) else limit


def allowed_micros(limit: Decimal | Nothing | None) -> int | None:
    """What a limit on dollars allows, in micro-dollars. None is off."""
    return to_micros(limit) if isinstance(limit, Decimal) else allowed_count(limit)


def _share_or_off(given: object) -> Decimal | None:
    if given is not None and not re.fullmatch(r"0|0?\.[0-9]{1,20}|1(\.0+)?", str(given)):
        raise ValueError(
            f"{given!r} is not allowed; give a share up to 1, such as 0.8, or 0 for off"
        )
    return Decimal(str(given or 0)) or None


def duration_text(length: timedelta | None) -> str | None:
    return None if length is None else format_duration(length // MILLISECOND)


Positive = Annotated[int, BeforeValidator(_positive)]
CountOrOff = Annotated[int | None, BeforeValidator(_count_or_off)]
DollarsOrOff = Annotated[Decimal | None, BeforeValidator(_dollars_or_off)]
CountOffOrNothing = Annotated[int | Nothing | None, _or_nothing(_count_or_off)]
DollarsOffOrNothing = Annotated[Decimal | Nothing | None, _or_nothing(_dollars_or_off)]
ShareOrOff = Annotated[Decimal | None, BeforeValidator(_share_or_off)]
DurationOrOff = Annotated[
    timedelta | None,
    BeforeValidator(_duration_or_off),
    PlainSerializer(duration_text, when_used="json"),
]
Patterns = Annotated[tuple[str, ...], AfterValidator(checked_patterns)]
# The fields that say what to leave out when observations are compared.
IGNORE_FIELDS = ("ignore_keys", "ignore_argument_keys", "ignore_patterns")


class ToolLimits(Setting):
    """What one tool is allowed. Without its own `loop_threshold` it has the run's."""

    max_calls: CountOffOrNothing = None
    loop_threshold: Positive | None = None
    ignore_keys: tuple[str, ...] = ()
    ignore_argument_keys: tuple[str, ...] = ()  # as well as the run's
    ignore_patterns: Patterns = ()  # likewise


class Limits(Setting):
    """The limits of one run. When several fire at once, the first in this order wins.

    The first three must be positive. For the others, `0` or `None` means off. A limit on cost,
    tokens or calls can also be "nothing", which allows none.
    """

    # A field added later must default to off. It is then left out of events: see full_dump.py.
    max_steps: Positive = 50
    max_consecutive_tool_failures: Positive = 3
    loop_threshold: Positive = 3
    cycle_threshold: CountOrOff = None
    max_active_time: DurationOrOff = None
    max_elapsed_time: DurationOrOff = None
    max_model_calls: CountOffOrNothing = None
    max_total_tokens: CountOffOrNothing = None
    max_cost: DollarsOffOrNothing = None
    max_tool_calls: CountOffOrNothing = None
    max_output_tokens_per_call: CountOrOff = None
    approval_ttl: DurationOrOff = None
    grant_ttl: DurationOrOff = None
    ignore_argument_keys: tuple[str, ...] = ()
    ignore_patterns: Patterns = ()
    enforce: bool = True  # False only records what would have been refused
    warn_at: ShareOrOff = None
    wrap_up_cost: DollarsOrOff = None  # the part of `max_cost` that is kept for a last call
    tools: Mapping[str, ToolLimits] = EMPTY

    # Fields take more types than they keep: "90s" becomes a timedelta, "0.40" a Decimal.
    def __init__(self, /, **fields: object) -> None:
        super().__init__(**fields)
        if zeros := "; ".join(zero_warnings(flattened(fields))):
            advice = "ledger.at_most(amount) gives that once an amount is used up, and None is off"
            warn_caller_once(f"{zeros}. {advice}.")

    # So that pydantic does not call it for the limits in a log or a file.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    def for_tool(self, name: str) -> ToolLimits:
        return self.tools.get(name, _NO_TOOL_LIMITS)


_NO_TOOL_LIMITS = ToolLimits.model_construct()
