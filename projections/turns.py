"""The turns of a keyed run: which halts end only one, and which can come next."""

from datetime import timedelta
from typing import NamedTuple

from projections import events as ev
from projections.halts import Halt

_END_ONLY_A_TURN = frozenset(
    {
        "limit_steps",
        "repeated_tool_failures",
        "loop_detected",
        "limit_active_time",
        "limit_shared_cost",
        "limit_shared_runs",
        "breaker_open",
        "model_unavailable",
    }
)


class Turn(NamedTuple):
    """A run's latest turn. A run with no key has only one."""

    number: int = 1
    started: ev.TurnStarted | None = None  # `run.started` begins the first
    steps_before: int = 0
    active_before: timedelta = timedelta()
    ended: ev.TurnEnded | None = None  # or the refusal of an entry since
    halt: ev.HaltEvent | None = None  # behind `ended`


def ends_only_the_turn(started: ev.RunStarted, halt: Halt | None) -> bool:
    if started.key is None or halt is None:
        return False
    return halt.reason in _END_ONLY_A_TURN or halt.scope.startswith("budget:")
