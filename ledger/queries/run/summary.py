"""What `show` and `why` say of every run: what it used, and how it began and ended."""

from datetime import datetime
from typing import TypedDict

from ledger.queries.audit import FindingRow, finding_row
from ledger.queries.rows import ShownContent
from ledger.queries.run.amendments import AmendmentRow, amendment_row
from ledger.queries.run.corrections import CorrectionRow, corrections
from ledger.queries.run.history import History
from ledger.queries.run.turns import TurnEnding, stopped_turns
from projections.actor import Actor
from projections.figures import RunFigures, SpendFigures, run_figures, spend_figures
from projections.limits import Limits


class DescendantFigures(SpendFigures):
    model_calls: int


class RunDetails(TypedDict):
    """The part that a live run and an imported one have in common."""

    id: str
    name: str
    status: str
    reason: str | None
    descendants: DescendantFigures
    parent_id: str | None
    route: str | None
    route_why: str | None
    outside_budgets: bool
    owner: str | None
    goal: ShownContent | None
    result: ShownContent | None
    abandoned: bool
    recovered_at: datetime | None
    user: ShownContent | None
    tags: dict[str, str]
    error: ShownContent | None
    error_type: str | None
    turns: int | None  # only of a keyed run
    halted_turns: int | None
    stopped_turns: list[TurnEnding]
    finished_by: str | None
    cancelled_by: str | None
    cancelled_actor: Actor | None
    note: ShownContent | None
    amendments: list[AmendmentRow]
    reopenings: int
    corrections: list[CorrectionRow]
    findings: list[FindingRow]


class RunSummary(RunDetails, RunFigures):
    started_at: datetime
    last_event_at: datetime
    limits: Limits  # as amended


def summarise(history: History) -> RunSummary:
    state, started, finished = history.state, history.state.started, history.state.finished
    below = state.descendants
    return {
        "id": history.run_id,
        "name": started.name,
        "status": history.status,
        "reason": finished.reason if finished else None,
        "started_at": started.at,
        "last_event_at": state.now,
        "recovered_at": finished.at if finished and finished.abandoned else None,
        **run_figures(state),
        "descendants": {
            "model_calls": below.model_calls,
            **spend_figures(below.settled, below.held),
        },
        "parent_id": next(iter(started.ancestors), None),
        "route": started.route,
        "route_why": started.route_why,
        "outside_budgets": started.outside_budgets,
        "owner": state.owner,
        "goal": history.content(started.goal),
        "result": history.content(finished.result if finished else None),
        "abandoned": finished is not None and finished.abandoned,
        "user": history.user_id,
        "tags": dict(started.tags),
        "limits": state.limits,
        "reopenings": len(state.lifted_halts),
        "amendments": [amendment_row(each) for each in state.amendments],
        "error": history.content(finished.error if finished else None),
        "error_type": finished.error_type if finished else None,
        "cancelled_by": finished.by if finished and finished.reason else None,
        "cancelled_actor": finished.actor if finished and finished.reason else None,
        "finished_by": finished.by if finished and not finished.reason else None,
        "turns": None if started.key is None else state.turn.number,
        "halted_turns": None if started.key is None else sum(state.halted_turns.values()),
        "stopped_turns": stopped_turns(history),
        "note": history.content(finished.note if finished else None),
        "corrections": corrections(history.entries),
        "findings": [finding_row(finding) for finding in history.all_findings],
    }
