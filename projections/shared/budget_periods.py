"""The stretch of time over which a budget counts.

These are functions because every method of `Budget` would be public.
"""

from datetime import datetime, timedelta

from projections.shared import periods
from projections.shared.settings import Budget


def longest_window(budget: Budget) -> timedelta:
    """How long anything can count for."""
    return budget.window or periods.LONGEST[budget.period or ""]


def calendar_of(budget: Budget) -> str | None:
    """Its period in words, such as "month (Europe/Berlin)"."""
    return budget.period and f"{budget.period} ({budget.timezone or 'UTC'})"


def span_of(budget: Budget, at: datetime) -> periods.Span | None:
    """The period that holds `at`, as recorded if it was. None for a sliding window."""
    if budget.period is None:
        return None
    span = budget.for_key.span
    return span if span and span.holds(at) else periods.span_at(budget.period, budget.timezone, at)


def dated(budget: Budget, at: datetime) -> Budget:
    """With the period that holds `at` written down."""
    span = span_of(budget, at)
    return budget if span == budget.for_key.span else with_for_key(budget, span=span)


def with_for_key(budget: Budget, **facts: object) -> Budget:
    return budget.model_copy(update={"for_key": budget.for_key.model_copy(update=facts)})
