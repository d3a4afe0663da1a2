"""Which events somebody should hear of, and the type of alert that each one is."""

from typing import Literal, get_args

from projections import events as ev
from projections.shared.events import BreakerOpened

AlertType = Literal[
    "run.halted",
    "turn.halted",
    "limit.approached",
    "limit.observed",
    "breaker.opened",
    "approval.requested",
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
    found = _BY_EVENT_TYPE.get(event.type)
    if found and isinstance(event, ev.RunFinished | ev.TurnEnded) and event.status != "halted":
        return None
    return found
