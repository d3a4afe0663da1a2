"""Fit a wrap-up call into what was set aside for it, or say why there can be none."""

from bisect import bisect_right

from ledger.gate.draft import Draft
from projections.charges import output_cap, project
from projections.halts import describe
from projections.requests import ModelRequest
from projections.rules import decide
from projections.run_state import RunState
from projections.wrap_up import why_no_wrap_up, wrap_up_micros

_CAP_WHERE_NONE_IS_GIVEN = 4_096  # a cap above a model's own makes the request invalid
_LEAST_USEFUL_CAP = 16


class NoWrapUp(Exception):
    """Why the call was refused. The run's halt stands, so nothing is recorded."""


def fitted(state: RunState, request: ModelRequest) -> ModelRequest:
    """The request as a wrap-up, with its output cap lowered as far as the amount needs."""
    limits = state.limits

    def capped(cap: int) -> ModelRequest:
        return request.model_copy(update={"wrap_up": True, "imposed_cap": cap})

    highest = output_cap(request, limits) or _CAP_WHERE_NONE_IS_GIVEN
    fitting = bisect_right(
        range(1, highest + 1),
        wrap_up_micros(state),
        key=lambda cap: project(capped(cap), limits).cost_micros or 0,
    )
    return capped(max(fitting, min(highest, _LEAST_USEFUL_CAP)))


def check_wrap_up(draft: Draft, request: ModelRequest) -> None:
    if (why := why_no_wrap_up(draft.state)) is not None:
        raise NoWrapUp(why)
    draft.bind_again()
    if halt := decide(draft.state, request, draft.at, draft.shared_state(request)):
        raise NoWrapUp(describe(halt, request))
    draft.add_notices(request)
