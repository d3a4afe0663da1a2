"""Decide whether a run's request is admitted or halts it, for the gate, the audit and what-if.

Each rule is a gauge: what a limit has seen so far, what the request would add, and the limit's
value. `gauges` yields them in the order of the limits table, and the first that fires is the halt.
`why` shows the same gauges for a run that did not halt.
"""

from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from decimal import Decimal
from typing import NamedTuple

from projections.batches import Line
from projections.charges import Charge, output_cap, project
from projections.durations import MILLISECOND
from projections.halts import Cause, Halt, Unit
from projections.limits import Limits, allowed_count, allowed_micros
from projections.requests import (
    ApprovalCheck,
    ExitRequest,
    ModelRequest,
    ProceedRequest,
    Request,
    RetryRequest,
    StartRequest,
    StepRequest,
    ToolRequest,
    TurnRequest,
)
from projections.shared.allowance import allowance, used
from projections.shared.breaker import refusal as breaker_refusal
from projections.shared.budget_periods import calendar_of, longest_window, span_of
from projections.shared.meter import Meter, Reading
from projections.shared.settings import Budget
from projections.shared.state import NO_SHARED_STATE, SharedState
from projections.state import RunState
from projections.streaks import LONGEST_PERIOD
from projections.values import saturate
from projections.zero import NOTHING, Nothing

# `run.started` records this. To change a rule, raise it, and keep the old behaviour for runs that
# recorded a lower one.
RULES_VERSION = 2


class Gauge(NamedTuple):
    """One limit at one moment. Most fields are those of the `Halt` that it would become."""

    reason: str
    limit: str
    unit: Unit
    value: int | None  # None is off
    settled: int = 0
    held: int = 0
    requested: int | None = 0
    scope: str = "run"
    cause: Cause | None = None
    period: int | None = None
    events: tuple[int, ...] = ()
    per: str | None = None
    window_ms: int | None = None
    room_at: datetime | None = None
    calendar: str | None = None
    overridden: bool = False
    # The rest is no part of a halt.
    enforced: bool = True
    warn_at: Decimal | None = None
    stream: str | None = None  # of a budget or an ancestor that warns

    @property
    def halt(self) -> Halt:
        totals = self._replace(
            settled=saturate(self.settled),
            held=saturate(self.held),
            requested=self.requested and saturate(self.requested),
        )
        return Halt(**{k: v for k, v in totals._asdict().items() if k in Halt.model_fields})

    @property
    def fires(self) -> bool:
        """Whether this limit refuses the request, or would if it were enforced."""
        if self.value is None:
            return False
        if self.requested is None:
            return True
        if self.unit in ("failures", "repeats", "ms"):
            return self.settled + self.requested >= self.value
        # Landing exactly on the limit is allowed.
        return self.settled + self.held + self.requested > self.value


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
    for gauge in gauges(state, request, at, shared_state):
        if gauge.enforced and gauge.fires:
            return gauge.halt
    return None


def impossible_usage_halt(state: RunState) -> Halt | None:
    if state.impossible_usage_version is None:
        return None
    events = (state.impossible_usage_version,)
    return Halt.without_numbers("model_unavailable", "run", cause="impossible_usage", events=events)


def is_wrap_up(request: Request) -> bool:
    return isinstance(request, ModelRequest) and request.wrap_up


def _set_aside_micros(limits: Limits) -> int:
    """What is kept for a wrap-up. That is all of a `max_cost` which is less than `wrap_up_cost`."""
    amount, most = allowed_micros(limits.wrap_up_cost) or 0, allowed_micros(limits.max_cost)
    return amount if most is None else min(amount, most)


def wrap_up_micros(state: RunState) -> int:
    """What a wrap-up may cost. After another, or an amendment, only what `max_cost` leaves."""
    limits, below = state.limits, state.descendants
    amount = _set_aside_micros(limits)
    may_be_spent = state.wrap_ups or state.amendments
    if may_be_spent and (most := allowed_micros(limits.max_cost)) is not None:
        used = (state.settled, state.held, below.settled, below.held)
        return max(0, min(amount, most - sum(u.cost_micros for u in used)))
    return amount


def why_no_wrap_up(state: RunState) -> str | None:
    """What stands in the way of a wrap-up call, whatever it costs."""
    halt = state.standing_halt
    if state.limits.wrap_up_cost is None:
        return 'nothing was set aside for one; give Limits(wrap_up_cost="0.02")'
    if state.limits.max_cost == NOTHING:
        return "max_cost allows nothing, so nothing was set aside for one"
    is_own = halt is not None and halt.scope.partition(":")[0] in ("run", "tool")
    if halt is None or not is_own or halt.limit not in (*Limits.model_fields, "max_calls"):
        return "one can follow only a halt by a limit of the run's own"
    return "its one call has been made" if state.is_wrapped_up else None


def gauges(
    state: RunState, request: Request, at: datetime, shared_state: SharedState = NO_SHARED_STATE
) -> Iterator[Gauge]:
    """The limits that `request` is checked against, in their order of precedence."""
    if isinstance(request, ModelRequest) and request.wrap_up:
        limits = state.limits
        cause, projection = _why_tokens_are_unknown(request, limits), project(request, limits)
        gauge = _cost_gauge(request, cause, projection, limits.wrap_up_cost, state.started.rules)
        value = None if gauge.value is None else wrap_up_micros(state)
        yield gauge._replace(limit="wrap_up_cost", value=value)
    else:
        yield from _set_by(state.limits, None, _own_gauges(state, request, at), request)
    for run_id, ancestor in shared_state.ancestors.items():
        for gauge in _set_by(
            ancestor.limits, run_id, _ancestor_gauges(state, ancestor, request, at), request
        ):
            yield gauge._replace(scope=f"ancestor:{run_id}")
    for stream, budget in state.started.budgets.items():
        readings = _budget_gauges(state, request, at, budget, shared_state.meters.get(stream))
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


def _as_if_enforced(own: Limits, setting: Limits | Budget) -> Limits:
    """The limits that set a call's cap, for a gauge of `setting`.

    One that only observes asks what would have happened, so it sees the cap that was left out.
    """
    if setting.enforce:
        return own
    above = setting.max_output_tokens_per_call if isinstance(setting, Limits) else None
    cap = min(filter(None, (own.max_output_tokens_per_call, above)), default=None)
    return own.model_copy(update={"enforce": True, "max_output_tokens_per_call": cap})


def _own_gauges(state: RunState, request: Request, at: datetime) -> Iterator[Gauge]:
    match request:
        case StepRequest():
            value = state.limits.max_steps
            yield Gauge(
                "limit_steps", "max_steps", "steps", value, settled=state.turn_steps, requested=1
            )
            yield from _streak_gauges(state, request)
            yield from _time_gauges(state, at)
        case ModelRequest():
            yield from _time_gauges(state, at)
            yield from _model_gauges(state, request, _as_if_enforced(state.limits, state.limits))
        case ToolRequest():
            yield from _time_gauges(state, at)
            yield from _tool_gauges(state, request)
        case RetryRequest():
            yield from _time_gauges(state, at)
            yield from _retry_gauges(state, request, at)
        case ApprovalCheck() | TurnRequest():
            yield from _approval_gauges(state, at)
        case ProceedRequest() | ExitRequest(failed=True):
            # An exception after a time limit is, most often, the timeout that we handed out.
            yield from _time_gauges(state, at)


def time_left(
    state: RunState, at: datetime, shared_state: SharedState = NO_SHARED_STATE
) -> timedelta | None:
    """How long work that starts at `at` may take, or None without a time limit."""
    limits = state.limits
    if limits.max_active_time is limits.max_elapsed_time is None and not shared_state.ancestors:
        return None
    times = gauges(state, ProceedRequest(), at, shared_state)
    left_ms = [
        gauge.value - gauge.settled for gauge in times if gauge.value is not None and gauge.enforced
    ]
    return max(0, min(left_ms)) * MILLISECOND if left_ms else None


def _streak_gauges(state: RunState, request: StepRequest) -> Iterator[Gauge]:
    """Each of the three limits, on the line that is nearest to it."""
    lines = list(state.streaks.met_by(request.place))
    if len(lines) == 1:
        yield from _line_gauges(lines[0], state.limits)
        return
    for alike in zip(*(_line_gauges(line, state.limits) for line in lines), strict=True):
        yield max(alike, key=lambda gauge: (gauge.fires, gauge.settled))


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


def _model_gauges(state: RunState, request: ModelRequest, sent_under: Limits) -> Iterator[Gauge]:
    """The limits of `state` on one more model call, with what its sub-runs have used.

    `sent_under` are the limits of the run that makes the call, which set its cap.
    """
    limits, descendants = state.limits, state.descendants
    calls = state.model_calls + descendants.model_calls
    yield Gauge(
        "limit_model_calls",
        "max_model_calls",
        "calls",
        allowed_count(limits.max_model_calls),
        settled=calls,
        requested=1,
    )

    cause, projection = _why_tokens_are_unknown(request, sent_under), project(request, sent_under)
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
    yield _cost_gauge(request, cause, projection, limits.max_cost, state.started.rules)._replace(
        settled=state.settled.cost_micros + descendants.settled.cost_micros,
        held=_held_micros(state),
    )


def _held_micros(state: RunState) -> int:
    """What `max_cost` holds for calls in flight, and for a wrap-up."""
    set_aside = 0 if state.limits.max_cost is None else _set_aside_micros(state.limits)
    return state.held.cost_micros + state.descendants.held.cost_micros + set_aside


def _why_tokens_are_unknown(request: ModelRequest, limits: Limits) -> Cause | None:
    if request.opaque:
        return "opaque"
    return "uncapped" if output_cap(request, limits) is None else None


def _cost_gauge(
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


def _ancestor_gauges(
    state: RunState, ancestor: RunState, request: Request, at: datetime
) -> Iterator[Gauge]:
    """An ancestor's limits on a sub-run, which spends its time, calls, tokens and money."""
    times = list(_time_gauges(ancestor, at, for_descendant=True))
    if not (isinstance(request, ExitRequest) and not request.failed):
        yield from times
    if isinstance(request, ModelRequest):
        yield from _model_gauges(ancestor, request, _as_if_enforced(state.limits, ancestor.limits))
    elif isinstance(request, ToolRequest):
        yield from _tool_gauges(ancestor, request)
    elif isinstance(request, RetryRequest):
        yield from _wait_gauges(times, request)


def _budget_gauges(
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
        limits = _as_if_enforced(state.limits, budget)
        cause, projection = _why_tokens_are_unknown(request, limits), project(request, limits)
        gauge = _cost_gauge(request, cause, projection, allowed.max_cost, state.started.rules)
    elif isinstance(request, ToolRequest) and request.cost_micros:
        gauge = _tool_cost_gauge(request, allowed.max_cost)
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


def _tool_gauges(state: RunState, request: ToolRequest) -> Iterator[Gauge]:
    def calls(
        limit: str, value: int | Nothing | None, started: int, wanted: int, scope: str
    ) -> Gauge:
        return Gauge(
            "limit_tool_calls",
            limit,
            "calls",
            allowed_count(value),
            settled=started,
            requested=wanted,
            scope=scope,
        )

    limits, names, descendants = state.limits, request.names, state.descendants
    started = state.tool_calls - state.held_back_calls + descendants.tool_calls
    yield calls("max_tool_calls", limits.max_tool_calls, started, len(names), "run")
    for name in dict.fromkeys(names):
        if (value := limits.for_tool(name).max_calls) is not None:
            started = state.calls_by_tool.get(name, 0) + descendants.calls_by_tool.get(name, 0)
            yield calls("max_calls", value, started, names.count(name), f"tool:{name}")
    if request.cost_micros:  # a free tool may run even after an overrun
        yield _tool_cost_gauge(request, limits.max_cost)._replace(
            settled=state.settled.cost_micros + descendants.settled.cost_micros,
            held=_held_micros(state),
        )


def _tool_cost_gauge(request: ToolRequest, max_cost: Decimal | Nothing | None) -> Gauge:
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


def _imposed_halt(
    state: RunState, request: Request, at: datetime, shared_state: SharedState
) -> Halt | None:
    """The halt that something outside the run imposes, before any limit is measured.

    An open breaker refuses a new run, and a stopped ancestor stops its descendants. A run that
    lets a sub-run's halt end it is halted too, if the limit was one that binds it.
    """
    if isinstance(request, ExitRequest) and request.halted_run in state.descendants.refusals:
        return state.descendants.refusals[request.halted_run or ""]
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
