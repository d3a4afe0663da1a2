"""Count what a period already holds, for a budget that is set in the middle of it."""

from collections import Counter
from functools import partial

from ledger.context import LedgerContext
from ledger.log.run_state import damage_explained
from ledger.log.statements import sql_time
from projections.events import CallRepriced, RunStarted
from projections.recorded_requests import refuses_the_start
from projections.shared.budget_periods import span_of
from projections.shared.definitions import DefinedBudget, keys_of, lineage
from projections.shared.periods import Span
from projections.shared.settings import Budget, Opening

# Calls since a time, dated as a meter does: by their outcome, or until there is one by their start.
_MODEL_CALLS = "model_calls WHERE COALESCE(finished_at, started_at) >= ?"
_TOOL_CALLS = (
    "tool_calls WHERE CASE WHEN late_outcome IS NOT NULL THEN charged_at "
    "WHEN overdue THEN started_at ELSE COALESCE(finished_at, started_at) END >= ?"
)
# A call in flight is left out: it reaches the budget with its outcome.
_SPENT = "SELECT run_id, SUM(cost_micros) FROM {} AND basis <> 'held' GROUP BY run_id"
_REPRICED = "SELECT originator_id, originator_version FROM events WHERE topic = ?"
_IS_IN_PERIOD = "SELECT 1 FROM {} AND run_id = ? AND call = ?"
_STARTED = "SELECT id, reason FROM run_rows WHERE started_at >= ? AND parent_id IS NULL"


def used_in_period(context: LedgerContext, budget: Budget) -> dict[str, Opening]:
    """The money and the runs that `budget` would have counted so far in this period, by key."""
    now, store, event = context.now(), context.store, context.streams.event
    if (span := span_of(budget, now)) is None:
        return {}
    since, keys = (sql_time(span.starts),), partial(_keys, context, budget)

    micros, runs = Counter[str](), Counter[str]()
    with damage_explained():
        for calls in (_MODEL_CALLS, _TOOL_CALLS) if budget.max_cost else ():
            for run_id, spent in store.select(_SPENT.format(calls), since):
                micros.update(dict.fromkeys(keys(run_id), int(spent or 0)))
        for run_id, reason in store.select(_STARTED, since) if budget.max_runs else ():
            if reason is None or not refuses_the_start(event(run_id, 2)):
                runs.update(keys(run_id))
        changes = _corrections(context, budget, span, None)
    return {
        key: Opening(at=now, micros=micros[key], runs=runs[key], corrected_micros=changes[key])
        for key in (*micros, *runs)
    }


def corrected_openings(context: LedgerContext, defined: DefinedBudget) -> dict[str, Opening]:
    """The openings of this period that corrections have changed, as they should now be."""
    span = span_of(defined.budget, context.now())
    current = {key: each for key, each in defined.openings.items() if span and span.holds(each.at)}
    if span is None or not current:
        return {}
    with damage_explained():
        changes = _corrections(context, defined.budget, span, defined.prefix)
    return {
        key: each.model_copy(
            update={"micros": max(0, each.micros + more), "corrected_micros": changes[key]}
        )
        for key, each in current.items()
        if (more := changes[key] - each.corrected_micros)
    }


def _corrections(
    context: LedgerContext, budget: Budget, span: Span, prefix: str | None
) -> Counter[str]:
    """By key, the corrections of a period's calls, but for those that the budget's meters have."""
    changes = Counter[str]()
    for run_id, version in context.store.select(_REPRICED, (CallRepriced.type,)):
        event = context.streams.event(run_id, version)
        if not isinstance(event, CallRepriced):
            continue
        is_metered = prefix and any(stream.startswith(prefix) for stream in event.outcome_saw)
        sql = _IS_IN_PERIOD.format(_TOOL_CALLS if event.tool else _MODEL_CALLS)
        if not is_metered and context.store.select(
            sql, (sql_time(span.starts), run_id, event.call)
        ):
            changes.update(dict.fromkeys(_keys(context, budget, run_id), event.change_micros))
    return changes


def _keys(context: LedgerContext, budget: Budget, run_id: str) -> list[str]:
    started = context.streams.event(run_id, 1)
    if not isinstance(started, RunStarted) or started.is_imported or started.outside_budgets:
        return []
    return keys_of(budget, lineage(started, context.streams.event))
