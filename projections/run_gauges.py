"""The gauges of a run's own limits and of its ancestors', in their order of precedence.

Without `every`, a function may leave out gauges that can neither fire nor warn.
tests/projections/test_shortcuts.py checks that it leaves out no other.
"""

from collections.abc import Iterable, Iterator
from datetime import datetime
from decimal import Decimal

from projections.batches import Line
from projections.charges import Charge, output_cap, project
from projections.durations import MILLISECOND
from projections.gauge import Gauge
from projections.halts import Cause
from projections.limits import Limits, allowed_count, allowed_micros
from projections.requests import (
    ApprovalCheck,
    ExitRequest,
    ModelRequest,
    ProceedRequest,
    Request,
    RetryRequest,
    StepRequest,
    ToolRequest,
    TurnRequest,
)
from projections.run_state import RunState
from projections.shared.settings import Budget
from projections.streaks import LONGEST_PERIOD
from projections.wrap_up import set_aside_micros
from projections.zero import Nothing


def own_gauges(state: RunState, request: Request, at: datetime, every: bool) -> Iterator[Gauge]:
    limits = state.limits
    times = _time_gauges(state, at) if every or limits_time(limits) else ()
    match request:
        case StepRequest():
            value = limits.max_steps
            yield Gauge(
                "limit_steps", "max_steps", "steps", value, settled=state.turn_steps, requested=1
            )
            yield from _streak_gauges(state, request, every)
            yield from times
        case ModelRequest():
            yield from times
            yield from _model_gauges(state, request, as_if_enforced(limits, limits), every)
        case ToolRequest():
            yield from times
            yield from _tool_gauges(state, request, every)
        case RetryRequest():
            yield from times
            yield from _retry_gauges(state, request, at)
        case ProceedRequest() | ExitRequest(failed=True):
            # An exception after a time limit is, most often, the timeout that we handed out.
            yield from times
        case ApprovalCheck() | TurnRequest():
            yield from _approval_gauges(state, at)


def limits_time(limits: Limits) -> bool:
    return limits.max_active_time is not None or limits.max_elapsed_time is not None


def ancestor_gauges(
    state: RunState, ancestor: RunState, request: Request, at: datetime, every: bool
) -> Iterator[Gauge]:
    """An ancestor's limits on a sub-run, which spends its time, calls, tokens and money."""
    is_timed = every or limits_time(ancestor.limits)
    times = list(_time_gauges(ancestor, at, for_descendant=True)) if is_timed else []
    if not (isinstance(request, ExitRequest) and not request.failed):
        yield from times
    if isinstance(request, ModelRequest):
        sent_under = as_if_enforced(state.limits, ancestor.limits)
        yield from _model_gauges(ancestor, request, sent_under, every)
    elif isinstance(request, ToolRequest):
        yield from _tool_gauges(ancestor, request, every)
    elif isinstance(request, RetryRequest):
        yield from _wait_gauges(times, request)


def as_if_enforced(own: Limits, setting: Limits | Budget) -> Limits:
    """The limits that set a call's cap, for a gauge of `setting`.

    One that only observes asks what would have happened, so it sees the cap that was left out.
    """
    if setting.enforce:
        return own
    above = setting.max_output_tokens_per_call if isinstance(setting, Limits) else None
    cap = min(filter(None, (own.max_output_tokens_per_call, above)), default=None)
    return own.model_copy(update={"enforce": True, "max_output_tokens_per_call": cap})


def _streak_gauges(state: RunState, request: StepRequest, every: bool) -> Iterator[Gauge]:
    """Each of the three limits, on the line that is nearest to it."""
    lines = list(state.streaks.met_by(request.place))
    limits = state.limits
    if not every and not any(_may_fire(line, limits) for line in lines):
        return
    for alike in zip(*(_line_gauges(line, limits) for line in lines), strict=True):
        yield max(alike, key=lambda gauge: (gauge.fires, gauge.settled))


def _may_fire(line: Line, limits: Limits) -> bool:
    """Where nothing has failed, come twice or been empty, only a threshold of 1 is reached."""
    if line.streaks.failures or line.empty_count or any(line.streaks.matches):
        return True
    of_tools = [tool.loop_threshold for tool in limits.tools.values()]
    return 1 in (limits.loop_threshold, limits.cycle_threshold, *of_tools)


def _line_gauges(line: Line, limits: Limits) -> Iterator[Gauge]:
    streaks = line.streaks
    yield Gauge(
        "repeated_tool_failures",
        "max_consecutive_tool_failures",
        "failures",
        limits.max_consecutive_tool_failures,
        settled=streaks.failures,
        events=streaks.versions(streaks.failures, only_failed=True),
    )

    def repetition(limit: str, value: int | None, period: int, scope: str = "run") -> Gauge:
        repeats = streaks.repeats(period)
        events = streaks.versions(repeats * period)
        return Gauge(
            "loop_detected",
            limit,
            "repeats",
            value,
            settled=repeats,
            scope=scope,
            period=period,
            events=events,
        )

    # A batch may repeat as often as the most patient of its tools allows.
    thresholds = [
        (own, f"tool:{tool}")
        if (own := limits.for_tool(tool).loop_threshold) is not None
        else (limits.loop_threshold, "run")
        for tool in streaks.latest_tools
    ]
    value, scope = max(thresholds, default=(limits.loop_threshold, "run"))
    loop = repetition("loop_threshold", value, 1, scope)
    if line.empty_count >= limits.loop_threshold and not loop.fires:
        loop = repetition("loop_threshold", limits.loop_threshold, 1)._replace(
            settled=line.empty_count, events=line.empty_replies, cause="empty_replies"
        )
    yield loop
    periods = range(2, min(max(streaks.unbroken, 2), LONGEST_PERIOD) + 1)
    longest = max(periods, key=streaks.repeats)
    yield repetition("cycle_threshold", limits.cycle_threshold, longest)


def _time_gauges(state: RunState, at: datetime, *, for_descendant: bool = False) -> Iterator[Gauge]:
    active, elapsed = state.family_times_at(at) if for_descendant else state.times_at(at)
    active -= state.turn.active_before
    for reason, limit, value, passed in (
        ("limit_active_time", "max_active_time", state.limits.max_active_time, active),
        ("limit_elapsed_time", "max_elapsed_time", state.limits.max_elapsed_time, elapsed),
    ):
        value_ms = None if value is None else value // MILLISECOND
        yield Gauge(reason, limit, "ms", value_ms, settled=passed // MILLISECOND)


def _model_gauges(
    state: RunState, request: ModelRequest, sent_under: Limits, every: bool
) -> Iterator[Gauge]:
    """The limits of `state` on one more model call, with what its sub-runs have used.

    `sent_under` are the limits of the run that makes the call, which set its cap.
    """
    limits, descendants = state.limits, state.descendants
    if every or limits.max_model_calls is not None:
        yield Gauge(
            "limit_model_calls",
            "max_model_calls",
            "calls",
            allowed_count(limits.max_model_calls),
            settled=state.model_calls + descendants.model_calls,
            requested=1,
        )
    if not every and limits.max_total_tokens is None and limits.max_cost is None:
        return
    cause, projection = why_tokens_are_unknown(request, sent_under), project(request, sent_under)
    if every or limits.max_total_tokens is not None:
        yield Gauge(
            "limit_tokens",
            "max_total_tokens",
            "tokens",
            allowed_count(limits.max_total_tokens),
            settled=state.settled.tokens + descendants.settled.tokens,
            held=state.held.tokens + descendants.held.tokens,
            requested=None if cause else projection.tokens,
            cause=cause,
        )
    if every or limits.max_cost is not None:
        yield cost_gauge(request, cause, projection, limits.max_cost, state.started.rules)._replace(
            settled=state.settled.cost_micros + descendants.settled.cost_micros,
            held=_held_micros(state),
        )


def _held_micros(state: RunState) -> int:
    """What `max_cost` holds for calls in flight, and for a wrap-up."""
    set_aside = 0 if state.limits.max_cost is None else set_aside_micros(state.limits)
    return state.held.cost_micros + state.descendants.held.cost_micros + set_aside


def why_tokens_are_unknown(request: ModelRequest, limits: Limits) -> Cause | None:
    if request.opaque:
        return "opaque"
    return "uncapped" if output_cap(request, limits) is None else None


def cost_gauge(
    request: ModelRequest,
    cause: Cause | None,
    projection: Charge,
    max_cost: Decimal | Nothing | None,
    rules: int,
) -> Gauge:
    """What a call asks of a cost limit on which nothing is spent."""
    if (request.rates is None and not request.opaque) or request.unpriced_substitute is not None:
        cause = "unpriced"
    elif request.rates is not None and request.rates.is_free:
        cause = None
        if rules >= 2 and not request.was_substituted and not projection.cost_micros:
            max_cost = None  # a free call fits even where an overrun has passed the limit
    value = allowed_micros(max_cost)
    requested = None if cause else projection.cost_micros
    return Gauge("limit_cost", "max_cost", "micros", value, requested=requested, cause=cause)


def _retry_gauges(state: RunState, request: RetryRequest, at: datetime) -> Iterator[Gauge]:
    reason, wait_ms = "model_unavailable", request.wait_ms
    yield Gauge(
        reason, "max_retries", "retries", request.max_retries, settled=request.retries, requested=1
    )
    asked_ms = request.retry_after_ms or 0
    yield Gauge(
        reason, "max_retry_after", "wait_ms", request.max_retry_after_ms, requested=asked_ms
    )
    yield Gauge(reason, "deadline", "ms", request.deadline_ms, requested=wait_ms)
    yield from _wait_gauges(_time_gauges(state, at), request)


def _wait_gauges(times: Iterable[Gauge], request: RetryRequest) -> Iterator[Gauge]:
    for gauge in times:
        yield gauge._replace(reason="model_unavailable", requested=request.wait_ms)


def _tool_gauges(state: RunState, request: ToolRequest, every: bool) -> Iterator[Gauge]:
    limits, names, descendants = state.limits, request.names, state.descendants
    if every or limits.max_tool_calls is not None:
        started = state.tool_calls - state.held_back_calls + descendants.tool_calls
        yield _calls_gauge("max_tool_calls", limits.max_tool_calls, started, len(names), "run")
    for name in dict.fromkeys(names) if limits.tools else ():
        if (value := limits.for_tool(name).max_calls) is not None:
            started = state.calls_by_tool.get(name, 0) + descendants.calls_by_tool.get(name, 0)
            yield _calls_gauge("max_calls", value, started, names.count(name), f"tool:{name}")
    if request.cost_micros:  # a free tool may run even after an overrun
        yield tool_cost_gauge(request, limits.max_cost)._replace(
            settled=state.settled.cost_micros + descendants.settled.cost_micros,
            held=_held_micros(state),
        )


def _calls_gauge(
    limit: str, value: int | Nothing | None, started: int, wanted: int, scope: str
) -> Gauge:
    allowed = allowed_count(value)
    return Gauge(
        "limit_tool_calls", limit, "calls", allowed, settled=started, requested=wanted, scope=scope
    )


def tool_cost_gauge(request: ToolRequest, max_cost: Decimal | Nothing | None) -> Gauge:
    """What paid tools ask of a cost limit on which nothing is spent."""
    value = allowed_micros(max_cost)
    return Gauge("limit_cost", "max_cost", "micros", value, requested=request.cost_micros)


def _approval_gauges(state: RunState, at: datetime) -> Iterator[Gauge]:
    approval, limits = state.approval_state.approval, state.limits
    if approval is None or (approval.decided is not None and not approval.is_granted):
        return
    limit, ttl = ("approval_ttl", limits.approval_ttl)
    if approval.is_granted:
        limit, ttl = ("grant_ttl", limits.grant_ttl)
    waited_ms = max(0, (at - approval.since) // MILLISECOND)
    yield Gauge(
        "approval_expired", limit, "wait_ms", ttl // MILLISECOND if ttl else None, settled=waited_ms
    )
