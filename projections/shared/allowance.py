"""What a budget allows one key at one time, and how much of that is used."""

from datetime import datetime, timedelta
from decimal import Decimal
from typing import NamedTuple

from projections.shared.budget_periods import longest_window, span_of
from projections.shared.meter import Meter, Reading
from projections.shared.settings import Budget

# A call that is sent before a period begins is charged to it if it ends there, so its hold counts.
# After this long it is taken for the hold of a dead process.
HOLDS_CARRY_OVER_FOR = timedelta(hours=1)


class Allowance(NamedTuple):
    max_cost: Decimal | None
    max_runs: int | None
    is_blocked: bool = False
    is_overridden: bool = False
    until: datetime | None = None  # when the override ends


def allowance(budget: Budget, at: datetime) -> Allowance:
    """An override changes only the limits that its budget has, since nothing else is counted."""
    override = budget.for_key.override
    if override is None or not override.applies_at(at):
        return Allowance(budget.max_cost, budget.max_runs)
    return Allowance(
        budget.max_cost and (override.max_cost or budget.max_cost),
        budget.max_runs and (override.max_runs or budget.max_runs),
        override.blocked,
        True,
        override.until,
    )


def window_at(budget: Budget, meter: Meter, at: datetime) -> timedelta:
    """How far back from the meter's time the budget counts."""
    if (span := span_of(budget, at)) is None:
        return longest_window(budget)
    return meter.now(at) - span.starts + timedelta.resolution  # the first instant is inside


def used(budget: Budget, meter: Meter, at: datetime) -> Reading:
    """What the budget's window or period holds."""
    reading = meter.reading(at, window_at(budget, meter, at))
    if (span := span_of(budget, at)) is None:
        return reading
    recent = meter.now(at) - HOLDS_CARRY_OVER_FOR
    carried = (h for h in meter.holds.values() if recent < h.at < span.starts and not h.estimated)
    reading = reading._replace(held_micros=reading.held_micros + sum(h.micros for h in carried))
    if (opening := budget.for_key.opening) is None or not span.holds(opening.at):
        return reading
    return reading._replace(
        runs=reading.runs + opening.runs, settled_micros=reading.settled_micros + opening.micros
    )
