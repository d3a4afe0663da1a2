"""Which events somebody should hear of, and the type of alert that each one is."""

from typing import Literal, get_args

from projections import events as ev
from projections.halts import Halt
from projections.shared.events import BreakerOpened

AlertType = Literal[
    "run.halted",
    "turn.halted",
    "limit.approached",
    "limit.observed",
    "breaker.opened",
    "approval.requested",
    "approval.expired",
]
ALERT_TYPES: tuple[AlertType, ...] = get_args(AlertType)
_BY_EVENT_TYPE: dict[str, AlertType] = {
    ev.RunFinished.type: "run.halted",
    ev.TurnEnded.type: "turn.halted",
    ev.LimitApproached.type: "limit.approached",
    ev.LimitObserved.type: "limit.observed",
    BreakerOpened.type: "breaker.opened",
    ev.ApprovalRequested.type: "approval.requested",
}


def alert_type(event: ev.Event) -> AlertType | None:
    if isinstance(event, ev.ApprovalDecided) and event.decision == "expired":
        return "approval.expired"
    found = _BY_EVENT_TYPE.get(event.type)
    if found and isinstance(event, ev.RunFinished | ev.TurnEnded) and event.status != "halted":
        return None
    return found


def alert_group(kind: AlertType, event: ev.Event, before: ev.Event | None) -> str | None:
    """A budget or the breaker stops run after run. Alerts that repeat so have the same group."""
    halt = before if kind in ("run.halted", "turn.halted") else event
    if not isinstance(halt, Halt) or kind == "limit.approached":
        return None
    is_shared = halt.scope == "breaker" or halt.scope.startswith("budget:")
    return f"{kind} {halt.reason} {halt.scope}" if is_shared else None
