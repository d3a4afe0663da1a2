"""Try a budget on recorded runs. They share it, so all of the chosen ones are held in memory."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime
from functools import cache, partial
from typing import TypedDict

from ledger.context import LedgerContext
from ledger.queries.budgets import user_id_of
from ledger.queries.progress import Progress, no_progress
from ledger.queries.rows import sum_if_known
from ledger.queries.selection import RunFilter
from ledger.queries.whatif import RunReader
from projections import events as ev
from projections.shared.definitions import lineage
from projections.shared.settings import Budget
from projections.state import fold
from projections.whatif.budget import BudgetTrial, History, TriedRun
from projections.whatif.prices import at_corrected_prices


class RefusedRun(TypedDict):
    """A run that the budget would have stopped, with its first refusal."""

    id: str
    name: str
    key: str | None
    value: str | None  # the user, route or tag value
    refused_at: datetime
    reason: str
    cause: str | None
    via: str | None  # the related run that was refused
    refusals: int  # a keyed run can have one in each turn
    cost_saved_micros: int | None
    succeeded: bool
    detail: str


class Savings(TypedDict):
    refused: int
    refused_succeeded: int
    cost_saved_micros: int | None
    known_cost_saved_micros: int


class RefusedKey(Savings):
    key: str | None
    value: str | None
    first_refused_at: datetime


class BudgetTotals(Savings):
    runs: int
    notes: dict[str, int]


class BudgetWhatIf(TypedDict):
    runs: list[RefusedRun]
    keys: list[RefusedKey]
    totals: BudgetTotals
    damaged: dict[str, str]


def what_if_budget(
    context: LedgerContext,
    names: Sequence[str],
    selection: RunFilter,
    budget: Budget,
    output_cap: int | None = None,
    progress: Progress = no_progress,
) -> BudgetWhatIf:
    """Who would have been refused, and when, had the chosen runs shared `budget`."""

    def read(started: ev.RunStarted, rest: Iterator[ev.Event]) -> History | None:
        if started.is_imported:
            return None
        events = list(at_corrected_prices(list(rest)))
        fold([started, *events])  # so that a damaged run is passed over before it spends
        return History(lineage(started, context.streams.event), events)

    reader = RunReader(context.store, names, selection)
    with progress(reader.count) as advance:
        chosen = dict(reader.each(read, advance))
    trial = BudgetTrial(budget, {run: past for run, past in chosen.items() if past}, output_cap)
    trial.play()

    value_of = cache(partial(user_id_of, context.store)) if budget.per == "user" else str
    rows = [_row(run_id, run) for run_id, run in trial.runs.items() if run.refusals]
    by_key: dict[str | None, list[RefusedRun]] = {}
    rows.sort(key=lambda row: row["refused_at"])
    for row in rows:
        row["value"] = row["key"] and value_of(row["key"])
        by_key.setdefault(row["key"], []).append(row)
    notes = Counter(row["cause"] for row in rows if row["cause"])
    notes["imported"] = len(chosen) - len(trial.runs)
    notes["cut_reply"] = sum(run.has_cut_reply for run in trial.runs.values())
    notes["already_refused"] = sum(map(_was_refused_by_a_budget, trial.runs.values()))
    return {
        "runs": rows,
        "keys": [
            {
                "key": key,
                "value": own[0]["value"],
                "first_refused_at": own[0]["refused_at"],
                **_savings(own),
            }
            for key, own in by_key.items()
        ],
        "totals": {"runs": len(trial.runs), **_savings(rows), "notes": dict(+notes)},
        "damaged": reader.damaged,
    }


def _row(run_id: str, run: TriedRun) -> RefusedRun:
    first, saved = run.refusals[0], run.saved_micros.values()
    return {
        "id": run_id,
        "name": run.state.started.name,
        "key": first.key or None,
        "value": None,
        "refused_at": first.at,
        "reason": first.halt.reason,
        "cause": first.halt.cause,
        "via": None if first.run_id == run_id else first.run_id,
        "refusals": len(run.refusals),
        "cost_saved_micros": sum_if_known(saved),
        "succeeded": run.lost_good_work,
        "detail": first.detail,
    }


def _savings(rows: Sequence[RefusedRun]) -> Savings:
    saved = [row["cost_saved_micros"] for row in rows]
    return {
        "refused": len(rows),
        "refused_succeeded": sum(row["succeeded"] for row in rows),
        "cost_saved_micros": sum_if_known(saved),
        "known_cost_saved_micros": sum(filter(None, saved)),
    }


def _was_refused_by_a_budget(run: TriedRun) -> bool:
    halts = (event for event in run.history.events if isinstance(event, ev.HaltEvent))
    return any(halt.scope.startswith("budget:") for halt in halts)
