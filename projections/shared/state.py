"""The other streams that a run's requests and events involve."""

from collections.abc import Mapping
from typing import NamedTuple

from projections import events as ev
from projections import requests as rq
from projections.run_state import RunState
from projections.shared.meter import Meter


class SharedState(NamedTuple):
    """Other streams as they stood, by their ids."""

    meters: Mapping[str, Meter] = {}
    ancestors: Mapping[str, RunState] = {}

    def only(self, streams: list[str]) -> "SharedState":
        return SharedState(
            {stream: self.meters[stream] for stream in streams if stream in self.meters},
            {stream: self.ancestors[stream] for stream in streams if stream in self.ancestors},
        )


NO_SHARED_STATE = SharedState()

_STARTS = (rq.StartRequest, ev.RunStarted)
_SPENDS = (rq.ModelRequest, ev.ModelDispatched, ev.ModelOutcome, ev.CallRepriced)
# An ancestor's time can refuse any work, and it counts while a descendant runs.
_FOR_ANCESTORS = (
    *_STARTS,
    *_SPENDS,
    *(rq.StepRequest, rq.ToolRequest, rq.RetryRequest, rq.ProceedRequest, rq.ExitRequest),
    *(ev.StepStarted, ev.ToolStarted, ev.ToolEntered, ev.RetryScheduled),
    *(ev.RunResumed, ev.ApprovalRequested, ev.RunFinished),
)
# To the breaker each turn is a run, or a long conversation would look like a runaway.
_FOR_THE_BREAKER = (
    *(rq.TurnRequest, ev.TurnStarted, ev.StepStarted),
    *(ev.ModelDispatched, ev.ModelOutcome, ev.CallRepriced),
)


def linked_streams(started: ev.RunStarted) -> list[str]:
    return [*started.ancestors, *started.budgets, *filter(None, [started.breaker_stream])]


def is_paid_tool(subject: object) -> bool:
    """Whether a request or an event is about a tool's money. A free tool's involve no meter."""
    match subject:
        case rq.ToolRequest():
            return subject.cost_micros > 0
        case ev.ToolStarted():
            return subject.price_micros > 0
        case ev.ToolFinished() | ev.ToolReturned() | ev.ToolSettled():
            return subject.charge is not None
    return False


def involved(started: ev.RunStarted, subject: object) -> list[str]:
    """The streams that a request is judged by, or that an event is judged by or echoes into."""
    if not (started.ancestors or started.budgets or started.breaker_stream):
        return []
    if isinstance(subject, (ev.HaltEvent, ev.LimitNotice)):
        subject = subject.request
    # A sub-run is part of a task that was already admitted, so it is no new run to a meter.
    is_new_run = isinstance(subject, _STARTS) and not started.ancestors
    is_new_run |= isinstance(subject, ev.TurnStarted) and subject.is_first
    is_paid = is_paid_tool(subject)
    is_for_ancestors = started.ancestors and (is_paid or isinstance(subject, _FOR_ANCESTORS))
    streams = list(started.ancestors) if is_for_ancestors else []
    spends = is_paid or isinstance(subject, _SPENDS)
    for stream, budget in started.budgets.items():
        if (is_new_run and budget.max_runs) or (spends and budget.max_cost):
            streams.append(stream)
    if started.breaker_stream is not None and (
        is_new_run
        or isinstance(subject, _FOR_THE_BREAKER)
        or (is_paid and isinstance(subject, ev.Event))
    ):
        streams.append(started.breaker_stream)
    return streams
