"""What a run has used, and what its own limits leave, from the gauges that decide it."""

from datetime import datetime
from typing import NamedTuple

from projections.gauge import Gauge
from projections.requests import ModelRequest, StepRequest, ToolRequest
from projections.rules import gauges
from projections.run_state import RunState


class Amounts(NamedTuple):
    """One figure for each limit that a run uses up."""

    cost_micros: int | None
    tokens: int | None
    model_calls: int | None
    tool_calls: int | None
    steps: int | None
    active_ms: int | None
    elapsed_ms: int | None


_LIMITS = (
    *("max_cost", "max_total_tokens", "max_model_calls", "max_tool_calls"),
    *("max_steps", "max_active_time", "max_elapsed_time"),
)


def spent(state: RunState, at: datetime) -> Amounts:
    """With its sub-runs, and without calls in flight. A cost that is not known is None."""
    amounts = Amounts(*(gauge.settled for gauge in _own_gauges(state, at)))
    is_unknown = state.settled.unpriced_calls or state.descendants.settled.unpriced_calls
    return amounts._replace(cost_micros=None) if is_unknown else amounts


def remaining(state: RunState, at: datetime) -> Amounts:
    """What a new request could still have. None where there is no limit."""
    return Amounts(
        *(
            None if gauge.value is None else max(0, gauge.value - gauge.settled - gauge.held)
            for gauge in _own_gauges(state, at)
        )
    )


def _own_gauges(state: RunState, at: datetime) -> list[Gauge]:
    any_call = ModelRequest(model="", input_tokens=0, input_method="given")
    requests = StepRequest(), any_call, ToolRequest(names=())
    by_limit = {gauge.limit: gauge for request in requests for gauge in gauges(state, request, at)}
    return [by_limit[limit] for limit in _LIMITS]
