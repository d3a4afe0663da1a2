"""The request behind each event that records a decision."""

from typing import assert_never

from projections import events as ev
from projections.requests import (
    ApprovalCheck,
    ExitRequest,
    ProceedRequest,
    Request,
    StartRequest,
    StepRequest,
    TurnRequest,
)
from projections.tool_charges import request_of

_PLAIN_STEP, _PROCEED = StepRequest(), ProceedRequest()
_EXITS = {"completed": ExitRequest(failed=False), "failed": ExitRequest(failed=True)}
_COMMON_OUTCOMES = ev.types_of(ev.StepFinished, ev.ModelCompleted, ev.ToolFinished)


def request_behind(event: ev.Event) -> Request | None:
    """The request that an event admitted or refused, if it records a decision."""
    if event.type in _COMMON_OUTCOMES or not ev.is_run_event(event):
        return None
    match event:  # the commonest come first
        case ev.StepStarted():
            return _PLAIN_STEP if event.place is None else StepRequest(place=event.place)
        case ev.ModelDispatched():
            return event.request
        case ev.ToolStarted():
            return None if event.taken_for_answer else request_of(event)
        case ev.RunFinished() | ev.TurnEnded():
            return None if event.abandoned else _EXITS.get(event.status)
        case ev.ToolEntered():
            return _PROCEED
        case ev.RetryScheduled() | ev.HaltEvent():
            return event.request
        case (
            ev.RunResumed()
            | ev.ApprovalDecided(decision="approved" | "skipped")
            | ev.ApprovalDecided(goes_on=True)
        ):
            return ApprovalCheck()
        case ev.TurnStarted():
            return StartRequest() if event.is_first else TurnRequest()
        case (
            ev.RunStarted()
            | ev.TurnEvent()
            | ev.DecisionMade()
            | ev.BudgetsBound()
            | ev.DecisionInvalid()
            | ev.PolicyDecided()
            | ev.ApprovalRequested()
            | ev.ApprovalDecided()
            | ev.StepFinished()
            | ev.ModelOutcome()
            | ev.ToolFinished()
            | ev.CallRepriced()
            | ev.ToolPaused()
            | ev.ToolReturned()
            | ev.ToolSettled()
            | ev.ChildEvent()
            | ev.StepImported()
            | ev.Amendment()
            | ev.EndImported()
            | ev.LimitNotice()
        ):
            return None
        case _:
            assert_never(event)


def refuses_the_start(event: ev.Event) -> bool:
    """For a run's second event: whether the run was never admitted, so that no budget counts it."""
    return isinstance(event, ev.HaltEvent) and isinstance(event.request, StartRequest)
