"""What a run's event writes in other streams. The gate appends these, and the audit checks them."""

from collections.abc import Iterator
from datetime import timedelta
from typing import Any, assert_never

from projections import events as ev
from projections.charges import project
from projections.reply_charge import substitute_of
from projections.requests import StartRequest, Substitute
from projections.rules import decide
from projections.run_state import RunState
from projections.shared import events as shared
from projections.shared.breaker import trip
from projections.shared.budget_periods import longest_window
from projections.shared.meter import Meter
from projections.shared.settings import Breaker
from projections.shared.state import SharedState
from projections.state import charge_of, open_call
from projections.tool_charges import charge_tool, without_tokens


def echoes(
    run_id: str, state: RunState, event: ev.Event, shared_state: SharedState
) -> Iterator[tuple[str, ev.Event]]:
    """Each stream that `event` writes to, with the event that it writes there.

    `state` is the run before `event`, or just after it for `run.started`.
    """
    if not ev.is_run_event(event):
        return
    started = state.started
    version = 1 if isinstance(event, ev.RunStarted) else state.version + 1
    source = {"at": event.at, "run_id": run_id, "run_version": version}
    if isinstance(event, ev.LimitApproached):
        shared_state = shared_state.only([event.stream or ""])
    if shared_state.ancestors and (told := _to_ancestors(state, event, source)) is not None:
        for ancestor in shared_state.ancestors:
            yield ancestor, _with_refusal(told, run_id, state, ancestor)
    if (
        not shared_state.meters
        or (counted := _to_meters(state, event, shared_state, source)) is None
    ):
        return
    for stream, meter in shared_state.meters.items():
        if isinstance(event, ev.CallRepriced) and event.call not in (
            state.tool_bills if event.tool else state.open_calls
        ):
            if stream not in event.outcome_saw and started.rules >= 2:
                continue  # the budget came after the call
            settled_version = event.outcome_saw.get(stream, 0) + 1
            counted = counted.model_copy(update={"settled_version": settled_version})
        if stream in started.budgets:
            yield stream, meter.stamped(counted, longest_window(started.budgets[stream]))
        elif started.breaker is not None:
            if isinstance(counted, shared.StepCounted) and _is_due_a_recount(state, event, meter):
                counted = counted.model_copy(update={"recounts": True})
            yield from ((stream, each) for each in _to_breaker(started.breaker, meter, counted))


def _is_due_a_recount(state: RunState, step: ev.Event, meter: Meter) -> bool:
    """Whether this step makes the breaker count its run again.

    A run counts once for each window of its life, and again after a closing. Otherwise the steps
    of old runs would be divided among the new ones alone.
    """
    started, began = state.started, state.turn.started or state.started
    before = state.last_step or began
    if started.ancestors or started.breaker is None:
        return False
    if started.breaker_stream not in {*began.saw, *before.saw}:
        return True  # the breaker came after the run began
    windows = [max(timedelta(), e.at - began.at) // started.breaker.window for e in (before, step)]
    # A start that closes the breaker is counted after that closing, which is its own first echo.
    counted_version = before.saw.get(started.breaker_stream or "", 0) + 1
    return windows[0] < windows[1] or (meter.closed or 0) > counted_version


def _with_refusal(told: ev.Event, run_id: str, state: RunState, ancestor: str) -> ev.Event:
    """Tell an ancestor of a halt by its own limit, or by one that binds it too."""
    if not isinstance(told, ev.ChildStopped) or state.halt is None:
        return told
    halt, line = state.halt.halt, state.started.ancestors
    above = [f"ancestor:{each}" for each in line[line.index(ancestor) :]]
    if halt.cause == "ancestor_ended" or not (
        halt.scope in above or halt.scope.startswith("budget:")
    ):
        return told
    scope = "run" if halt.scope == above[0] else halt.scope
    refusal = halt.model_copy(update={"scope": scope, "via": halt.via or run_id})
    return told.model_copy(update={"refusal": refusal})


def _to_ancestors(state: RunState, event: ev.RunEvent, source: dict[str, Any]) -> ev.Event | None:
    match event:
        case ev.RunStarted() | ev.RunResumed():
            return ev.ChildStarted(**source, parent=state.started.ancestors[0])
        case ev.RunFinished() | ev.ApprovalRequested():
            paused = (t.started.name for t in state.open_tools.values() if t.waits_for_a_person)
            has_ended = isinstance(event, ev.RunFinished)
            return ev.ChildStopped(**source, paused_tools=tuple(paused) if has_ended else ())
        case ev.ToolStarted():
            price, call = event.price_micros, event.call if event.price_micros else 0
            return ev.ChildToolStarted(**source, name=event.name, call=call, price_micros=price)
        case ev.ToolFinished() | ev.ToolReturned() | ev.ToolSettled():
            if (paid := charge_tool(state.tool_bills.get(event.call), event)) is None:
                return None
            return ev.ChildSettled(
                **source,
                call=event.call,
                tool=True,
                charge=without_tokens(paid),
                provisional=paid.provisional,
            )
        case ev.ModelDispatched():
            hold = project(event.request, state.limits)
            return ev.ChildDispatched(**source, call=event.call, hold=hold)
        case ev.ModelCompleted() | ev.ModelFailed():
            return ev.ChildSettled(
                **source,
                call=event.call,
                charge=charge_of(open_call(state, event.call), event),
                provisional=event.provisional,
                substitute=_substitute(state, event),
            )
        case ev.CallRepriced():
            facts = {name: getattr(event, name) for name in ev.Correction.model_fields}
            del facts["saw"]
            return ev.ChildRepriced(**facts | source)
        case ev.LimitApproached():
            return ev.ChildWarned(**source, limit=event.limit, value=event.value)
        case (
            ev.TurnEvent()
            | ev.StepStarted()
            | ev.StepFinished()
            | ev.DecisionMade()
            | ev.BudgetsBound()
            | ev.DecisionInvalid()
            | ev.PolicyDecided()
            | ev.ApprovalDecided()
            | ev.RetryScheduled()
            | ev.ToolEntered()
            | ev.ToolPaused()
            | ev.ChildEvent()
            | ev.StepImported()
            | ev.Amendment()
            | ev.EndImported()
            | ev.LimitObserved()
            | ev.HaltEvent()
        ):
            return None
        case _:
            assert_never(event)


def _to_meters(
    state: RunState, event: ev.RunEvent, shared_state: SharedState, source: dict[str, Any]
) -> shared.MeterEvent | None:
    match event:
        case ev.RunStarted() if decide(state, StartRequest(), event.at, shared_state) is None:
            return shared.RunCounted(**source)
        case ev.TurnStarted():
            return shared.RunCounted(**source)
        case ev.StepStarted():
            return shared.StepCounted(**source)
        case ev.ToolStarted() if event.price_micros:
            return shared.SpendHeld(**source, call=event.call, tool=True, micros=event.price_micros)
        case ev.ToolFinished() | ev.ToolReturned() | ev.ToolSettled():
            if (paid := charge_tool(state.tool_bills.get(event.call), event)) is None:
                return None
            return shared.SpendSettled(
                **source,
                call=event.call,
                tool=True,
                micros=paid.cost_micros,
                provisional=paid.provisional,
            )
        case ev.ModelDispatched():
            hold = project(event.request, state.limits)
            return shared.SpendHeld(**source, call=event.call, micros=hold.cost_micros or 0)
        case ev.ModelCompleted() | ev.ModelFailed():
            return shared.SpendSettled(
                **source,
                call=event.call,
                micros=charge_of(open_call(state, event.call), event).cost_micros or 0,
                provisional=event.provisional,
                substitute=_substitute(state, event),
            )
        case ev.CallRepriced():
            return shared.SpendCorrected(
                **source, call=event.call, tool=event.tool, change_micros=event.change_micros
            )
        case ev.LimitApproached():
            # `run.started` is counted before its notices are written, and a turn after them.
            counted = event.level if event.unit == "runs" and not state.is_idle else event.settled
            limit, value, warn_at = event.limit or "", event.value, event.warn_at
            return shared.MeterWarned(
                **source, limit=limit, value=value, warn_at=warn_at, counted=counted
            )
        case (
            ev.RunStarted()
            | ev.RunResumed()
            | ev.TurnEvent()
            | ev.RunFinished()
            | ev.StepFinished()
            | ev.DecisionMade()
            | ev.BudgetsBound()
            | ev.DecisionInvalid()
            | ev.PolicyDecided()
            | ev.ApprovalRequested()
            | ev.ApprovalDecided()
            | ev.RetryScheduled()
            | ev.ToolStarted()
            | ev.ToolEntered()
            | ev.ToolPaused()
            | ev.ChildEvent()
            | ev.StepImported()
            | ev.Amendment()
            | ev.EndImported()
            | ev.LimitObserved()
            | ev.HaltEvent()
        ):
            return None
        case _:
            assert_never(event)


def _to_breaker(
    breaker: Breaker, meter: Meter, counted: shared.MeterEvent
) -> Iterator[shared.MeterEvent]:
    source = counted.model_dump(include={"at", "run_id", "run_version"})
    # A run that an open breaker admitted has found its cool-down over.
    if isinstance(counted, shared.RunCounted) and meter.opened is not None:
        meter = _extended(meter, shared.BreakerClosed(**source, cause="cool_down"), breaker.window)
        yield meter.event(meter.version)
    meter = _extended(meter, counted, breaker.window)
    yield meter.event(meter.version)
    if isinstance(counted, shared.SpendCorrected):
        return  # only work trips the breaker
    if (why := trip(breaker, meter, counted.at)) is not None:
        yield meter.stamped(shared.BreakerOpened(**source, trip=why), breaker.window)


def _extended(meter: Meter, event: shared.MeterEvent, window: timedelta) -> Meter:
    return meter.drafting(meter.stamped(event, window))


def _substitute(state: RunState, outcome: ev.ModelCompleted | ev.ModelFailed) -> Substitute | None:
    if state.started.rules < 2:
        return None
    call = open_call(state, outcome.call)
    return substitute_of(call.dispatched.request, outcome, charge_of(call, outcome))
