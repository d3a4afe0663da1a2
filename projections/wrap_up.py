"""Whether a halted run may make one last model call, and what that call may cost."""

from projections.limits import Limits, allowed_micros
from projections.requests import (
    ModelRequest,
    Request,
)
from projections.run_state import RunState
from projections.zero import NOTHING


def is_wrap_up(request: Request) -> bool:
    return isinstance(request, ModelRequest) and request.wrap_up


def set_aside_micros(limits: Limits) -> int:
    """What is kept for a wrap-up. That is all of a `max_cost` which is less than `wrap_up_cost`."""
    amount, most = allowed_micros(limits.wrap_up_cost) or 0, allowed_micros(limits.max_cost)
    return amount if most is None else min(amount, most)


def wrap_up_micros(state: RunState) -> int:
    """What a wrap-up may cost. After another, or an amendment, only what `max_cost` leaves."""
    limits = state.limits
    amount = set_aside_micros(limits)
    may_be_spent = state.wrap_ups or state.amendments
    if may_be_spent and (most := allowed_micros(limits.max_cost)) is not None:
        return max(0, min(amount, most - state.known_family_micros))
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
