"""Where other limits take a run off its record, though none of its own requests is refused."""

from datetime import datetime
from decimal import Decimal
from functools import reduce
from typing import NamedTuple, assert_never

from projections import events as ev
from projections.amendments import amended
from projections.charges import output_cap
from projections.halts import Halt
from projections.limits import Limits
from projections.money import Rates, Usage
from projections.requests import ModelRequest, Request
from projections.rules import decide
from projections.run_state import RunState
from projections.shared.state import SharedState
from projections.state import fold
from projections.tool_charges import request_of

# A unit that costs one micro-dollar, so that a request can project a cost that is already known.
_AT_COST = Rates.model_construct(input=Decimal(0), output=Decimal(0), extras={"micros": Decimal(1)})


class Divergence(NamedTuple):
    """Where the run leaves its record: at a halt, or at something that nobody can know."""

    detail: str
    halt: Halt | None = None


def other_difference(state: RunState, event: ev.Event) -> Divergence | None:
    """What else the limits change, after which the record is no guide."""
    if not ev.is_run_event(event):
        return None
    match event:
        case ev.ChildToolStarted():
            if _refuses_sub_run(state, request_of(event), event.at):
                return Divergence(f"its sub-run {event.run_id} would have been refused a tool")
        case ev.ChildDispatched():
            request = request_with_cost(event.hold.tokens, 0, event.hold.cost_micros)
            if _refuses_sub_run(state, request, event.at):
                return Divergence(
                    f"its sub-run {event.run_id} would have been refused a model call"
                )
        case ev.ChildSettled():
            cap, output = state.limits.max_output_tokens_per_call, event.charge.output_tokens
            own = reduce(amended, (a.event.changes for a in state.amendments), state.started.limits)
            is_new_cap = cap != own.max_output_tokens_per_call
            if event.charge.basis == "reported" and cap and is_new_cap and output > cap:
                reply = f"a reply to its sub-run {event.run_id}"
                return Divergence(f"{reply} would have been cut at {cap:,}")
        case ev.ModelCompleted():
            if event.usage and event.call in state.open_calls:
                return _different_cut(state, state.open_calls[event.call].dispatched, event.usage)
        case (
            ev.RunStarted()
            | ev.RunResumed()
            | ev.TurnEvent()
            | ev.RunFinished()
            | ev.StepStarted()
            | ev.StepFinished()
            | ev.DecisionMade()
            | ev.BudgetsBound()
            | ev.DecisionInvalid()
            | ev.PolicyDecided()
            | ev.ApprovalRequested()
            | ev.ApprovalDecided()
            | ev.ModelDispatched()
            | ev.ModelFailed()
            | ev.CallRepriced()
            | ev.RetryScheduled()
            | ev.ToolStarted()
            | ev.ToolEntered()
            | ev.ToolPaused()
            | ev.ToolFinished()
            | ev.ToolReturned()
            | ev.ToolSettled()
            | ev.ChildStarted()
            | ev.ChildStopped()
            | ev.ChildRepriced()
            | ev.StepImported()
            | ev.Amendment()
            | ev.EndImported()
            | ev.LimitNotice()
            | ev.ChildWarned()
            | ev.HaltEvent()
        ):
            pass
        case _:
            assert_never(event)
    return None


def _refuses_sub_run(state: RunState, request: Request, at: datetime) -> bool:
    if not state.ended:
        return decide(state, request, at) is not None
    # Its limits outlive it, and a sub-run meets them as an ancestor's.
    cap = state.limits.max_output_tokens_per_call
    sub_run = fold([state.started], Limits(max_output_tokens_per_call=cap))
    halt = decide(sub_run, request, at, SharedState(ancestors={"": state}))
    return halt is not None and halt.scope.startswith("ancestor:") and halt.limit is not None


def _different_cut(state: RunState, sent: ev.ModelDispatched, usage: Usage) -> Divergence | None:
    old, new = sent.max_output_tokens, output_cap(sent.request, state.limits)
    output, choices = usage.output, sent.request.choices or 1
    if new != old and new is not None and output > new * choices:
        return Divergence(f"a reply of {output:,} tokens would have been cut at {new:,}")
    if new != old and old is not None and output >= old * choices:
        return Divergence(f"a reply that was cut at {old:,} tokens would have gone on")
    return None


def request_with_cost(input_tokens: int, output_tokens: int, micros: int | None) -> ModelRequest:
    return ModelRequest(
        model="(its model)",
        input_tokens=input_tokens,
        input_method="actual",
        output_cap=output_tokens,
        rates=None if micros is None else _AT_COST,
        extras={"micros": micros or 0},
    )
