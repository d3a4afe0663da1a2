"""Count what a period already holds, for a budget that is set in the middle of it."""

from collections import Counter

from ledger.context import LedgerContext
from ledger.log.run_state import damage_explained
from ledger.log.statements import sql_time
from projections.events import HaltEvent, RunStarted
from projections.requests import StartRequest
from projections.shared.definitions import keys_of, lineage
from projections.shared.settings import Budget, Opening

# A call in flight is left out: it reaches the budget with its outcome.
_SPENT = (
    "SELECT run_id, SUM(cost_micros) FROM {} WHERE basis <> 'held' AND cost_micros > 0 "
    "AND COALESCE(finished_at, started_at) >= ? GROUP BY run_id"
)
_STARTED = "SELECT id, reason FROM run_rows WHERE started_at >= ? AND parent_id IS NULL"


def used_in_period(context: LedgerContext, budget: Budget) -> dict[str, Opening]:
    """The money and the runs that `budget` would have counted so far in this period, by key."""
    now, store, event = context.now(), context.store, context.streams.event
    if (span := budget.span_at(now)) is None:
        return {}
    since = (sql_time(span.starts),)

    def keys(run_id: str) -> list[str]:
        started = event(run_id, 1)
        if not isinstance(started, RunStarted) or started.is_imported:
            return []
        return keys_of(budget, lineage(started, event))

    def was_refused(run_id: str) -> bool:
        second = event(run_id, 2)
        return isinstance(second, HaltEvent) and isinstance(second.request, StartRequest)

    micros, runs = Counter[str](), Counter[str]()
    with damage_explained():
        for table in ("model_calls", "tool_calls") if budget.max_cost else ():
            for run_id, spent in store.select(_SPENT.format(table), since):
                micros.update(dict.fromkeys(keys(run_id), int(spent)))
        for run_id, reason in store.select(_STARTED, since) if budget.max_runs else ():
            if reason is None or not was_refused(run_id):
                runs.update(keys(run_id))
    return {key: Opening(at=now, micros=micros[key], runs=runs[key]) for key in micros | runs}
