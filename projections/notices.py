"""The notices that an admitted request is due: a limit is near, or would have refused it.

They are read from the gauges that decide the request, for the gate and the audit alike.
"""

from datetime import datetime

from projections import events as ev
from projections.gauge import Gauge
from projections.halts import Halt, describe, format_amount
from projections.requests import Request
from projections.rules import gauges, impossible_usage_halt, observes_or_warns
from projections.run_state import RunState
from projections.shared.events import MeterWarned
from projections.shared.meter import Meter
from projections.shared.state import SharedState
from projections.values import saturate
from projections.wrap_up import is_wrap_up

# How much of a budget must come free before passing its mark again is a new crossing.
_FREED_PERCENT = 10


def notices_due(
    state: RunState, request: Request, at: datetime, shared_state: SharedState
) -> list[ev.LimitNotice]:
    """What must be written, in this order, before `request` is admitted."""
    if state.started.rules < 2 or (state.ended and not is_wrap_up(request)):
        return []
    if not observes_or_warns(state, shared_state):
        return []
    due: dict[object, ev.LimitNotice] = {}

    def observe(halt: Halt) -> None:
        event = ev.LimitObserved(at=at, request=request, **vars(halt))
        if event.key not in state.noticed:
            due.setdefault(event.key, event)

    if not state.limits.enforce and (halt := impossible_usage_halt(state)) is not None:
        observe(halt)
    for gauge in gauges(state, request, at, shared_state, every=False):
        near = _warning(gauge, request, at)
        if near is not None and _is_first_warning(near, state, shared_state):
            due.setdefault((near.key, near.stream), near)
        if not gauge.enforced and gauge.fires:
            observe(gauge.halt)
    return list(due.values())


def describe_notice(notice: ev.LimitNotice) -> str:
    if isinstance(notice, ev.LimitObserved):
        return describe(notice.halt, notice.request)
    level, value = (format_amount(n or 0, notice.unit) for n in (notice.level, notice.value))
    owner = "" if notice.scope == "run" else f" for {notice.scope.replace(':', ' ', 1)}"
    return f"{level} is used or asked for, and {notice.limit} is {value}{owner}"


def _warning(gauge: Gauge, request: Request, at: datetime) -> ev.LimitApproached | None:
    """Only an amount that is used up can be near: not a streak, a retry or an approval."""
    if not (gauge.value and gauge.warn_at and gauge.reason.startswith("limit_")):
        return None
    if gauge.settled + gauge.held + (gauge.requested or 0) < gauge.warn_at * gauge.value:
        return None
    numbers = vars(gauge.halt.model_copy(update={"cause": None, "room_at": None}))
    return ev.LimitApproached(
        at=at, request=request, warn_at=gauge.warn_at, stream=gauge.stream, **numbers
    )


def _is_first_warning(near: ev.LimitApproached, state: RunState, shared_state: SharedState) -> bool:
    if near.stream is None:
        return near.key not in state.noticed
    if near.stream in shared_state.ancestors:
        return ev.warning_key(near.limit, near.value) not in (
            shared_state.ancestors[near.stream].noticed
        )
    return _is_new_crossing(near, shared_state.meters[near.stream])


def _is_new_crossing(near: ev.LimitApproached, meter: Meter) -> bool:
    """Whether a budget has changed, or come free enough, since it last warned any run."""
    if (version := meter.total.warned.get(near.limit or "")) is None:
        return True
    last = meter.event(version)
    if not isinstance(last, MeterWarned) or (last.value, last.warn_at) != (
        near.value,
        near.warn_at,
    ):
        return True
    is_runs = near.unit == "runs"
    added = (
        meter.total.runs - last.total.runs if is_runs else meter.total.micros - last.total.micros
    )
    freed, value = saturate(last.counted + added - near.settled), near.value or 0
    was_below = near.settled + near.held < near.warn_at * value
    return freed > 0 and (
        freed >= last.counted or (was_below and freed * 100 >= value * _FREED_PERCENT)
    )
