"""What a person can do to a run as it stands. The acts ask again once they hold its lock."""

from collections.abc import Iterable, Iterator
from typing import TypedDict

from ledger.queries.custody import RunCustody
from ledger.queries.run.history import History
from projections.custody import is_reviewed
from projections.run_state import RunState
from projections.state import InconsistentLog, objection_to_amending, objection_to_reopening


class PossibleActs(TypedDict):
    cancel: bool
    amend: bool
    reopen: bool
    review: bool
    is_reviewed: bool
    obstacle: str | None  # to reopening a halted run


def possible_acts(history: History, custody: RunCustody) -> PossibleActs:
    state = history.state
    can_write = not state.started.is_imported and (not history.findings or _folds(history))
    obstacle = obstacle_to_reopening(state, custody, _ancestor_statuses(history))
    return {
        "cancel": can_write and not state.ended,
        "amend": can_write and not objection_to_amending(state) and not custody.state.erasure,
        "reopen": can_write and obstacle is None,
        "review": can_write
        and bool(state.finished and state.finished.reason)
        and not custody.is_damaged,
        "is_reviewed": is_reviewed(state, custody.state),
        "obstacle": obstacle if state.status == "halted" else None,
    }


def obstacle_to_reopening(
    state: RunState, custody: RunCustody, ancestor_statuses: Iterable[tuple[str, str]]
) -> str | None:
    if objection := objection_to_reopening(state):
        is_live = not state.ended
        return f"{objection}; {'use amend to change its limits' if is_live else 'start a new run'}"
    if custody.is_damaged:
        return "the record of its holds and erasure is damaged; see: haltledger audit"
    if custody.state.erasure is not None:
        return "it was erased; start a new run"
    for run_id, status in ancestor_statuses:
        if status == "halted":
            return f"its ancestor {run_id} is halted; reopen that first"
        if status == "cancelled":
            return f"its ancestor {run_id} was cancelled; start a new run"
        if status == "unreadable":
            return f"its ancestor {run_id} is damaged; see: haltledger audit"
    return None


def _ancestor_statuses(history: History) -> Iterator[tuple[str, str]]:
    return ((run_id, _status(history, run_id)) for run_id in history.state.started.ancestors)


def _folds(history: History) -> bool:
    return _status(history, history.run_id) != "unreadable"


def _status(history: History, run_id: str) -> str:
    try:
        return history.streams.latest_run(run_id).status
    except InconsistentLog:
        return "unreadable"
