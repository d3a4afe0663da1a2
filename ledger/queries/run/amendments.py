"""Who amended or reopened a run, and why."""

from datetime import datetime
from typing import Any, Literal, TypedDict

from projections import events as ev
from projections.actor import Actor
from projections.amendments import Amended, changed_limits
from projections.halts import Halt, describe
from projections.limits import Limits


class LimitChange(TypedDict):
    field: str
    was: Any  # None is off
    value: Any


class LiftedHalt(TypedDict):
    reason: str | None
    at: datetime
    detail: str | None
    halt: Halt | None  # a policy's abort has no numbers


class AmendmentRow(TypedDict):
    act: Literal["amended", "reopened"]
    version: int
    at: datetime
    by: str
    actor: Actor | None
    note: str | None
    changes: list[LimitChange]
    lifted: LiftedHalt | None


def limit_changes(before: Limits, changes: Limits | None) -> list[LimitChange]:
    return [
        {"field": field, "was": was, "value": value}
        for field, was, value in changed_limits(before, changes)
    ]


def amendment_row(amended: Amended) -> AmendmentRow:
    version, event, before, halt, ending = amended
    lifted: LiftedHalt | None = None
    if ending is not None:
        lifted = {
            "reason": ending.reason,
            "at": ending.at,
            "detail": describe(halt.halt, halt.request) if halt else None,
            "halt": halt.halt if halt else None,
        }
    return {
        "act": "amended" if isinstance(event, ev.RunAmended) else "reopened",
        "version": version,
        "at": event.at,
        "by": event.by,
        "actor": event.actor,
        "note": event.note,
        "changes": limit_changes(before, event.changes),
        "lifted": lifted,
    }
