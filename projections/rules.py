"""Decide whether a run's request is admitted or halts it, for the gate, the audit and what-if.

Each rule is a gauge: what a limit has seen so far, what the request would add, and the limit's
value. `gauges` yields them in the order of the limits table, and the first that fires is the halt.
`why` shows the same gauges for a run that did not halt. They are made in run_gauges.py and
shared/budget_gauges.py.
"""

from collections.abc import Iterator
from datetime import datetime, timedelta

from projections.charges import project
from projections.durations import MILLISECOND
from projections.gauge import Gauge
from projections.halts import Halt
from projections.limits import Limits
from projections.requests import (
    ApprovalCheck,
    ExitRequest,
    ModelRequest,
    ProceedRequest,
    Request,
    RetryRequest,
    StartRequest,
    TurnRequest,
)
from projections.run_gauges import (
    ancestor_gauges,
    cost_gauge,
    limits_time,
    own_gauges,
    why_tokens_are_unknown,
)
from projections.run_state import RunState
from projections.shared.breaker import refusal as breaker_refusal
from projections.shared.budget_gauges import budget_gauges
from projections.shared.settings import Budget
from projections.shared.state import NO_SHARED_STATE, SharedState
from projections.wrap_up import is_wrap_up, why_no_wrap_up, wrap_up_micros

# `run.started` records this. To change a rule, raise it, and keep the old behaviour for runs that
# recorded a lower one.
RULES_VERSION = 2


def decide(
    state: RunState, request: Request, at: datetime, shared_state: SharedState = NO_SHARED_STATE
) -> Halt | None:
    """Return the halt that refuses `request`, or None to admit it. A halt holds."""
    if is_wrap_up(request):
        if why_no_wrap_up(state) is not None:
            return state.halt.halt if state.halt else Halt.without_numbers("limit_cost", "run")
    elif state.halt is not None:
        return state.halt.halt
    elif state.limits.enforce and (halt := impossible_usage_halt(state)) is not None:
        return halt
    if (halt := _imposed_halt(state, request, at, shared_state)) is not None:
        return halt
    for gauge in gauges(state, request, at, shared_state, every=False):
        if gauge.enforced and gauge.fires:
            return gauge.halt
    return None


def impossible_usage_halt(state: RunState) -> Halt | None:
    if state.impossible_usage_version is None:
        return None
    events = (state.impossible_usage_version,)
    return Halt.without_numbers("model_unavailable", "run", cause="impossible_usage", events=events)


def gauges(
    state: RunState,
    request: Request,
    at: datetime,
    shared_state: SharedState = NO_SHARED_STATE,
    *,
    every: bool = True,
) -> Iterator[Gauge]:
    """The limits that `request` is checked against, in their order of precedence.

    Without `every` it may leave out those that can neither fire nor warn, which most often is most.
    """
    if isinstance(request, ModelRequest) and request.wrap_up:
        limits = state.limits
        cause, projection = why_tokens_are_unknown(request, limits), project(request, limits)
        gauge = cost_gauge(request, cause, projection, limits.wrap_up_cost, state.started.rules)
        value = None if gauge.value is None else wrap_up_micros(state)
        yield gauge._replace(limit="wrap_up_cost", value=value)
    else:
        yield from _set_by(state.limits, None, own_gauges(state, request, at, every), request)
    for run_id, ancestor in shared_state.ancestors.items():
        for gauge in _set_by(
            ancestor.limits, run_id, ancestor_gauges(state, ancestor, request, at, every), request
        ):
            yield gauge._replace(scope=f"ancestor:{run_id}")
    for stream, budget in state.started.budgets.items():
        readings = budget_gauges(state, request, at, budget, shared_state.meters.get(stream))
        yield from _set_by(budget, stream, readings, request)


def observes_or_warns(state: RunState, shared_state: SharedState) -> bool:
    """Whether any setting that binds the run does more than refuse."""
    if not (shared_state.ancestors or state.started.budgets):
        return not _only_refuses(state.limits)
    above = [ancestor.limits for ancestor in shared_state.ancestors.values()]
    settings: list[Limits | Budget] = [state.limits, *above, *state.started.budgets.values()]
    return not all(map(_only_refuses, settings))


def _only_refuses(setting: Limits | Budget) -> bool:
    return setting.enforce and setting.warn_at is None


def _set_by(
    setting: Limits | Budget, stream: str | None, readings: Iterator[Gauge], request: Request
) -> Iterator[Gauge]:
    """Mark gauges with whether their setting enforces them, and when it warns."""
    if _only_refuses(setting):
        return readings
    # An approval is a permission, and a driver's retries must end somewhere.
    if isinstance(request, ApprovalCheck):
        return readings
    is_drivers = isinstance(request, RetryRequest) and request.max_retries is not None
    always = ("max_retries", "max_retry_after", "deadline") if is_drivers else ()
    return (
        gauge._replace(
            enforced=setting.enforce or gauge.limit in always,
            warn_at=setting.warn_at,
            stream=stream,
        )
        for gauge in readings
    )


def time_left(
    state: RunState, at: datetime, shared_state: SharedState = NO_SHARED_STATE
) -> timedelta | None:
    """How long work that starts at `at` may take, or None without a time limit."""
    if not (limits_time(state.limits) or shared_state.ancestors):
        return None
    times = gauges(state, ProceedRequest(), at, shared_state)
    left_ms = [
        gauge.value - gauge.settled for gauge in times if gauge.value is not None and gauge.enforced
    ]
    return max(0, min(left_ms)) * MILLISECOND if left_ms else None


def _imposed_halt(
    state: RunState, request: Request, at: datetime, shared_state: SharedState
) -> Halt | None:
    """The halt that something outside the run imposes, before any limit is measured.

    An open breaker refuses a new run, and a stopped ancestor stops its descendants. A run that
    lets a sub-run's halt end it is halted too, if the limit was one that binds it.
    """
    refusals = state.descendants.refusals
    if not (refusals or shared_state.meters or shared_state.ancestors):
        return None
    if isinstance(request, ExitRequest) and request.halted_run in refusals:
        return refusals[request.halted_run or ""]
    breaker, stream = state.started.breaker, state.started.breaker_stream or ""
    is_entry = isinstance(request, (StartRequest, TurnRequest))
    if is_entry and breaker is not None and stream in shared_state.meters:
        return breaker_refusal(breaker, shared_state.meters[stream], at)
    for run_id, ancestor in shared_state.ancestors.items():
        ending = ancestor.finished or ancestor.turn.ended
        is_stopped = ending is not None and ending.status in ("halted", "cancelled")
        if ending and ending.reason and is_stopped and not isinstance(request, ExitRequest):
            return Halt.without_numbers(ending.reason, f"ancestor:{run_id}", cause="ancestor_ended")
    return None
