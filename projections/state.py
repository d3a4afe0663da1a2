"""Derive a run's state from its events.

A model call holds its projection from `model.dispatched` until its outcome, so after any prefix of
the log each call is counted once: as held or as settled. A call with no outcome stays held, because
the provider may have billed it.

The fold works out holds and charges from the facts (sizes, usage, rates). The figures that events
carry are claims, which the audit compares with these.

Time is the latest `at` so far. A clock that steps back therefore stands still until it has caught
up, and no duration is negative.
"""

from collections.abc import Iterable
from datetime import timedelta
from typing import assert_never

from projections import events as ev
from projections.amendments import Amended, amended
from projections.charges import Charge, charge_failure, is_possible, project
from projections.excess import REMEMBERED_EXCESSES, excess_of
from projections.limits import Limits
from projections.reply_charge import charge_reply, needs_rules_2, substitute_of
from projections.requests import StartRequest
from projections.run_state import OpenCall, OpenTool, RunState
from projections.run_streaks import RunStreaks
from projections.streaks import StreakEntry
from projections.tool_charges import charge_tool, hold_tool, without_tokens
from projections.turns import Turn, ends_only_the_turn


class InconsistentLog(ValueError):
    """An event that cannot follow the ones before it. The state is left as it was."""


_ONLY_IMPORTED = ev.types_of(ev.StepImported, ev.EndImported)
_ALWAYS_THE_RUNS_OWN = ev.types_of(
    ev.StepStarted, ev.StepFinished, ev.ModelDispatched, ev.ModelCompleted, ev.ToolStarted
)


def fold(events: Iterable[ev.Event], limits: Limits | None = None) -> RunState:
    """Fold a run from its first event, under its own limits unless others are given."""
    rest = iter(events)
    started = next(rest, None)
    if not isinstance(started, ev.RunStarted):
        raise InconsistentLog("a run must begin with run.started")
    state = RunState(
        started, limits or started.limits, started.at, started.owner, RunStreaks.of(started)
    )
    for event in rest:
        apply(state, event)
    return state


def apply(state: RunState, event: ev.Event) -> None:
    """Fold one more event into `state`."""
    at = event.at
    times = state.times_at(at)
    is_outlived = state.finished is not None and state.descendants.running
    is_of_an_import = event.type in _ONLY_IMPORTED
    if is_of_an_import == (state.started.source is None) and not isinstance(event, ev.CallRepriced):
        raise InconsistentLog(f"{event.type} has no place in this run")
    version, now = state.version + 1, at if at > state.now else state.now
    if (objection := state.approval_state.objection(event)) is not None:
        raise InconsistentLog(objection)
    if not ev.is_run_event(event):
        raise _out_of_place(event)
    match event:  # the commonest come first
        case ev.StepStarted():
            _expect_next("step", event.step, state.steps)
            state.steps += 1
            state.open_steps[event.step] = state.last_step = event
        case ev.StepFinished():
            if state.open_steps.pop(event.step, None) is None:
                raise InconsistentLog(f"step {event.step} is not open")
        case ev.ModelDispatched():
            _expect_next("model call", event.call, state.model_calls)
            hold = project(event.request, state.limits)
            state.model_calls += 1
            state.open_calls[event.call] = OpenCall(event, hold, hold)
            state.held = state.held.plus(hold)
            if event.request.wrap_up:
                state.is_wrapped_up, state.wrap_ups = True, state.wrap_ups + 1
        case ev.ModelCompleted() | ev.ModelFailed():
            _settle(state, event, version)
        case ev.ToolStarted():
            _expect_next("tool call", event.call, state.tool_calls)
            state.tool_calls += 1
            state.open_tools[event.call] = OpenTool(event, version)
            if event.price_micros:
                state.tool_bills[event.call] = bill = hold_tool(event.price_micros)
                state.held = state.held.plus(without_tokens(bill.charge))
            state.calls_by_tool[event.name] = state.calls_by_tool.get(event.name, 0) + 1
        case ev.ToolFinished():
            started, order, *_ = _open_tool(state, event.call)
            del state.open_tools[event.call]
            failed = event.outcome != "tool_result"
            state.failed_tool_calls += failed and not event.not_run
            if event.not_run in ("approval", "turn_ended"):
                state.held_back_calls += 1
                if state.calls_by_tool.get(started.name):
                    state.calls_by_tool[started.name] -= 1
            seen = StreakEntry(order, version, failed, started.name, event.fingerprint)
            state.streaks = state.streaks.after_tool(started, seen)
            if event.overdue:
                state.overdue_tools |= {event.call}
            if state.started.rules >= 2:
                state.timed_out = state.timed_out.after_finish(started, event)
            _settle_tool(state, event)
        case ev.RunFinished() if state.finished is None:
            state.finished = event
            if state.started.is_driven and not state.is_idle:
                state.cut_steps = tuple(state.open_steps.values())
            state.open_steps = {}
        case ev.ToolEntered():
            tool = _open_tool(state, event.call)
            state.open_tools[event.call] = tool._replace(was_entered=True, paused=None)
        case ev.ToolPaused():
            state.open_tools[event.call] = _open_tool(state, event.call)._replace(paused=event)
        case ev.CallRepriced(tool=True):
            _correct_tool(state, event)
        case ev.CallRepriced():
            if not state.started.is_imported:  # imported.py folds those
                _correct(state, event)
        case ev.RetryScheduled():
            if not 0 < event.request.call <= state.model_calls:
                raise InconsistentLog(f"there is no model call {event.request.call} to retry")
        case ev.ToolReturned() if event.call in state.overdue_tools:
            state.overdue_tools -= {event.call}
            state.timed_out = state.timed_out.after_return(event)
            _settle_tool(state, event)
        case ev.ToolSettled() if event.call in state.tool_bills and event.call in state.open_tools:
            _settle_tool(state, event)
        case ev.LimitNotice():
            state.noticed |= {event.key}
        case ev.ChildWarned():
            state.noticed |= {ev.warning_key(event.limit, event.value)}
        case ev.ChildEvent() if descendants := state.descendants.after(event):
            state.descendants = descendants
        case ev.Amendment():
            _amend(state, event, version)
        case ev.StepImported() | ev.EndImported():
            pass  # nothing was enforced on it; imported.py folds these
        case ev.DecisionMade() | ev.ApprovalDecided() if not state.ended:
            pass
        case ev.PolicyDecided() if not state.ended:
            pass
        case ev.ApprovalRequested() if not state.ended:
            state.owner = None
        case ev.RunResumed() if not state.ended:
            state.timed_out = state.timed_out.after_resume(
                state.approval_state, state.overdue_tools
            )
            if state.is_reopened:
                state.is_idle = False
                if state.started.is_driven:
                    state.open_steps = {step.step: step for step in state.cut_steps}
            state.owner = event.owner
        case ev.BudgetsBound() if (state.halt or not state.ended) and state.started.rules >= 2:
            bound: dict[str, object] = {"definitions": event.definitions, "budgets": event.budgets}
            bound |= {"breaker": event.breaker, "breaker_stream": event.breaker_stream}
            state.started = state.started.model_copy(update=bound)
        case ev.DecisionInvalid() if not state.ended:
            pass
        case ev.HaltEvent() if not state.ended:
            state.halt, state.is_wrapped_up = event, False
            state.was_admitted &= not isinstance(event.request, StartRequest)
        case ev.TurnEvent():
            _apply_to_turn(state, event, times[0])
        case (
            ev.RunStarted()
            | ev.RunResumed()
            | ev.RunFinished()
            | ev.DecisionMade()
            | ev.BudgetsBound()
            | ev.DecisionInvalid()
            | ev.PolicyDecided()
            | ev.ApprovalRequested()
            | ev.ApprovalDecided()
            | ev.ToolReturned()
            | ev.ToolSettled()
            | ev.ChildEvent()
            | ev.HaltEvent()
        ):
            raise _out_of_place(event)
        case _:
            assert_never(event)
    if state.is_idle:
        state.impossible_usage_version = None  # it can halt only the turn that met it
    state.streaks = state.streaks.after(event, version)
    if state.streaks.waiting and not state.open_tools:
        state.streaks = state.streaks.with_no_tool_open()
    state.approval_state, state.version = state.approval_state.after(event, now), version
    if moves_the_clock(event):
        state.active, state.elapsed = times
        if is_outlived:
            state.outlived += now - state.now
        state.now = now


def objection_to_amending(state: RunState) -> str | None:
    """Why the run's limits cannot change. Those of an ended run can still bind its sub-runs."""
    if state.started.is_imported:
        return "it was imported, so no limit binds it"
    if state.started.rules < 2:
        return "an earlier release began it, under version 1 of the rules"
    if state.ended and state.status != "halted" and not state.descendants.running:
        return f"it has ended as {state.status}"
    return None


def objection_to_reopening(state: RunState) -> str | None:
    """Why the run's own events do not let its halt be lifted."""
    if state.status != "halted" or state.finished is None:
        return f"it is {state.status}, not halted"
    if not state.was_admitted and state.started.key is None:
        return "it was refused at its start, so no budget has counted it"
    if state.key_released is not None:
        return "it was finished, and its key now starts another run"
    return objection_to_amending(state)


def _reopen(state: RunState) -> None:
    state.halt = state.finished = state.impossible_usage_version = state.owner = None
    state.approval_state, state.is_idle = state.approval_state._replace(stop_reason=None), True
    state.streaks = RunStreaks.of(state.started, 2 if state.streaks.counts_batches else 1)
    # Its clocks stood still at the halt, while late outcomes and sub-runs went on.
    state.active, state.outlived = state.active + state.outlived, timedelta()
    state.elapsed = state.now - state.started.at


def _amend(state: RunState, event: ev.Amendment, version: int) -> None:
    reopens = isinstance(event, ev.RunReopened)
    if objection := (objection_to_reopening if reopens else objection_to_amending)(state):
        raise InconsistentLog(f"{event.type} has no place in this run: {objection}")
    try:
        limits = amended(state.limits, event.changes)
    except ValueError:
        raise InconsistentLog(f"{event.type} gives limits that no run can have") from None
    lifted = (state.halt, state.finished) if reopens else (None, None)
    state.amendments += (Amended(version, event, state.limits, *lifted),)
    state.limits = limits
    if reopens:
        _reopen(state)


def _apply_to_turn(state: RunState, event: ev.TurnEvent, active: timedelta) -> None:
    if state.started.key is None or state.is_key_free:
        raise _out_of_place(event)
    ends_turn = ends_only_the_turn(state.started, state.halt) or not state.is_stopped
    match event:
        case ev.TurnStarted() if state.is_idle and not state.ended:
            _expect_next("turn", event.turn, state.turn.number)
            if event.is_first == state.was_admitted:
                raise InconsistentLog(f"turn {event.turn} is wrong about being the first admitted")
            state.turn = Turn(event.turn, event, state.steps, active)
            state.owner, state.is_idle, state.was_admitted = event.owner, False, True
        case ev.TurnEnded() if ends_turn and state.finished is None:
            if (halt := state.halt) is not None:
                state.halted_turns[halt.reason] = state.halted_turns.get(halt.reason, 0) + 1
            state.turn = state.turn._replace(ended=event, halt=state.halt)
            state.owner, state.is_idle, state.halt, state.open_steps = None, True, None, {}
        case ev.KeyReleased() if state.finished is not None:
            state.key_released = event
        case _:
            raise _out_of_place(event)
    state.last_step = None
    state.streaks = RunStreaks.of(state.started, 2 if state.streaks.counts_batches else 1)


def _out_of_place(event: ev.Event) -> InconsistentLog:
    return InconsistentLog(f"{event.type} cannot come at this point of a run")


def moves_the_clock(event: ev.Event) -> bool:
    """Whether the event's time advances the run's, which an operator's does not.

    An operator's clock may run ahead of the agent's, which must not then stand still.
    """
    if event.type in _ALWAYS_THE_RUNS_OWN:
        return True
    match event:
        case ev.ToolFinished():
            return event.outcome != "interrupted"
        case ev.RunFinished():
            return not (event.abandoned or (event.status == "completed" and event.by is not None))
        case (
            ev.ApprovalDecided()
            | ev.Correction()
            | ev.Amendment()
            | ev.RunResumed(recovery=True)
            | ev.TurnEnded(abandoned=True)
            | ev.KeyReleased()
            | ev.ModelFailed(provisional=True)
            | ev.ChildSettled(provisional=True)
            | ev.ToolSettled()
        ):
            return False
    return True


def open_call(state: RunState, call: int) -> OpenCall:
    if call not in state.open_calls:
        raise InconsistentLog(f"model call {call} is not open")
    return state.open_calls[call]


def charge_of(call: OpenCall, outcome: ev.ModelCompleted | ev.ModelFailed) -> Charge:
    """What the facts in an outcome cost, whatever charge it claims."""
    if isinstance(outcome, ev.ModelFailed):
        return charge_failure(call.hold, outcome.outcome)
    return charge_reply(call.dispatched.request, call.hold, outcome)


def _settle(state: RunState, event: ev.ModelCompleted | ev.ModelFailed, version: int) -> None:
    call = open_call(state, event.call)
    if state.started.rules < 2 and isinstance(event, ev.ModelCompleted) and needs_rules_2(event):
        raise InconsistentLog(f"model call {event.call} has facts that its rules do not know")
    if call.counted.basis == "held":
        state.held = state.held.plus(call.counted, -1)
    else:
        _add_settled(state, call.counted, -1)
    charge = charge_of(call, event)
    _add_settled(state, charge, 1)
    if call.dispatched.request.wrap_up and charge.basis == "refused":
        # The provider did no work, so it may be tried again.
        state.is_wrapped_up, state.wrap_ups = False, state.wrap_ups - 1
    if isinstance(event, ev.ModelCompleted) and (new := excess_of(call.dispatched, event, charge)):
        state.excesses = (*state.excesses, new)[-REMEMBERED_EXCESSES:]

    if substitute := substitute_of(call.dispatched.request, event, charge):
        state.substitutes |= {substitute}
    if event.provisional:
        state.open_calls[event.call] = call._replace(counted=charge, request_id=event.request_id)
    else:
        del state.open_calls[event.call]
    if isinstance(event, ev.ModelCompleted) and event.usage and not is_possible(event.usage):
        state.impossible_usage_version = state.impossible_usage_version or version


def _correct(state: RunState, event: ev.CallRepriced) -> None:
    """Take a correction's figures on trust: the state keeps no settled call, but the audit does."""
    call, was_micros = state.open_calls.get(event.call), event.was_micros
    if not 0 < event.call <= state.model_calls or (call and call.counted.basis == "held"):
        raise InconsistentLog(f"model call {event.call} has no charge to correct")
    if call is not None:
        was_micros = call.counted.cost_micros
        counted = call.counted.model_copy(update={"cost_micros": event.cost_micros})
        state.open_calls[event.call] = call._replace(counted=counted)
    _add_correction(state, was_micros, event)


def _correct_tool(state: RunState, event: ev.CallRepriced) -> None:
    bill, was_micros = state.tool_bills.get(event.call), event.was_micros
    if not 0 < event.call <= state.tool_calls or (bill and bill.charge.basis == "held"):
        raise InconsistentLog(f"tool call {event.call} has no charge to correct")
    if bill is not None:
        was_micros = bill.charge.cost_micros
        state.tool_bills[event.call] = bill.corrected(event.cost_micros)
    _add_correction(state, was_micros, event)


def _add_correction(state: RunState, was_micros: int | None, event: ev.CallRepriced) -> None:
    state.settled = state.settled.corrected(was_micros, event.cost_micros)
    if event.estimated:
        state.estimated_micros += event.cost_micros - (was_micros or 0)


def _settle_tool(state: RunState, event: ev.ToolSettlement) -> None:
    bill = state.tool_bills.pop(event.call, None)
    charge = charge_tool(bill, event)
    if charge is not None:
        if bill is not None and bill.charge.basis == "held":
            state.held = state.held.plus(without_tokens(bill.charge), -1)
        elif bill is not None:
            _add_settled(state, without_tokens(bill.charge), -1)
        _add_settled(state, without_tokens(charge), 1)
    if bill is not None and (event.call in state.open_tools or event.call in state.overdue_tools):
        state.tool_bills[event.call] = bill._replace(charge=charge or bill.charge)


def _add_settled(state: RunState, charge: Charge, times: int) -> None:
    state.settled = state.settled.plus(charge, times)
    if charge.basis == "estimated":
        state.estimated_micros += times * (charge.cost_micros or 0)


def _open_tool(state: RunState, call: int) -> OpenTool:
    if call not in state.open_tools:
        raise InconsistentLog(f"tool call {call} is not open")
    return state.open_tools[call]


def _expect_next(what: str, number: int, count: int) -> None:
    if number != count + 1:
        raise InconsistentLog(f"{what} {number} cannot follow {what} {count}")
