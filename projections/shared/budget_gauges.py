"""The gauge of a budget, with the time at which a refused request would fit."""

from collections.abc import Iterator
from datetime import datetime

from projections.charges import project
from projections.durations import MILLISECOND
from projections.gauge import Gauge
from projections.halts import Cause
from projections.requests import (
    ModelRequest,
    Request,
    StartRequest,
    ToolRequest,
    TurnRequest,
)
from projections.run_gauges import (
    as_if_enforced,
    cost_gauge,
    tool_cost_gauge,
    why_tokens_are_unknown,
)
from projections.run_state import RunState
from projections.shared.allowance import allowance, used
from projections.shared.budget_periods import calendar_of, longest_window, span_of
from projections.shared.meter import Meter, Reading
from projections.shared.settings import Budget


def budget_gauges(
    state: RunState, request: Request, at: datetime, budget: Budget, meter: Meter | None
) -> Iterator[Gauge]:
    if not isinstance(request, (ModelRequest, ToolRequest, StartRequest, TurnRequest)):
        return
    allowed = allowance(budget, at)
    if allowed.is_blocked or budget.for_key.is_missing:
        gauge = Gauge("limit_shared_cost", "max_cost", "micros", 0)
        if budget.max_cost is None:
            gauge = Gauge("limit_shared_runs", "max_runs", "runs", 0)
        cause: Cause = "blocked" if allowed.is_blocked else "no_key"
        gauge = gauge._replace(requested=None, cause=cause, room_at=allowed.until)
    elif meter is not None and (empty := _asked_of_budget(state, request, at, budget)) is not None:
        gauge = _filled(empty, used(budget, meter, at))
        # Calls in flight may leave room at any moment, so then there is no time to name.
        if (gauge._replace(held=0) if state.started.rules >= 2 else gauge).fires:
            gauge = gauge._replace(room_at=_room_at(state, request, at, budget, meter))
    else:
        return
    span = span_of(budget, at)
    yield gauge._replace(
        scope=f"budget:{budget.name}",
        per=budget.per,
        window_ms=(span.ends - span.starts if span else longest_window(budget)) // MILLISECOND,
        calendar=calendar_of(budget),
        overridden=allowed.is_overridden,
    )


def _asked_of_budget(
    state: RunState, request: Request, at: datetime, budget: Budget
) -> Gauge | None:
    """What a request asks of a budget on which nothing is spent."""
    allowed = allowance(budget, at)
    if isinstance(request, StartRequest):
        return Gauge("limit_shared_runs", "max_runs", "runs", allowed.max_runs, requested=1)
    if isinstance(request, ModelRequest):
        limits = as_if_enforced(state.limits, budget)
        cause, projection = why_tokens_are_unknown(request, limits), project(request, limits)
        gauge = cost_gauge(request, cause, projection, allowed.max_cost, state.started.rules)
    elif isinstance(request, ToolRequest) and request.cost_micros:
        gauge = tool_cost_gauge(request, allowed.max_cost)
    else:
        return None
    return gauge._replace(reason="limit_shared_cost")


def _filled(empty: Gauge, reading: Reading) -> Gauge:
    if empty.unit == "runs":
        return empty._replace(settled=reading.runs)
    return empty._replace(settled=reading.settled_micros, held=reading.held_micros)


def _room_at(
    state: RunState, request: Request, at: datetime, budget: Budget, meter: Meter
) -> datetime | None:
    """When a request first fits from `at` on, if nothing more is spent. None is never."""
    allowed = allowance(budget, at)
    empty = _asked_of_budget(state, request, at, budget)
    if empty is None or empty.fires:
        room_at = None
    elif not _filled(empty, used(budget, meter, at)).fires:
        room_at = at
    elif (span := span_of(budget, at)) is not None:
        room_at = span.ends
    else:
        room_at = meter.room_at(longest_window(budget), lambda r: not _filled(empty, r).fires)
    if allowed.until is None or (room_at is not None and room_at < allowed.until):
        return room_at
    # The override ends first, so the budget's own limit decides.
    span = span_of(budget, at)
    if span is not None and allowed.until >= span.ends:  # by then the period is a new one
        usual = _asked_of_budget(state, request, allowed.until, budget)
        return None if usual is None or usual.fires else allowed.until
    return _room_at(state, request, allowed.until, budget, meter)
