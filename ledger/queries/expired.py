"""The waiting runs whose approval has expired. No event says so until somebody touches them."""

from datetime import datetime

from ledger.errors import LedgerError
from ledger.log.leases import find_lapse
from ledger.log.run_state import read_state
from ledger.log.store import Store
from projections.approval_expiry import expired_at
from projections.events import Lapse
from projections.run_state import RunState

WAITING = "finished_at IS NULL AND status = 'waiting'"  # a condition on `run_rows`


def has_expired(store: Store, run_id: str, now: datetime) -> bool:
    try:
        return expired_at(read_state(store, run_id), now) is not None
    except LedgerError:
        return False  # the audit reports a damaged run


def shown_status(state: RunState, lapse: Lapse | None, now: datetime) -> str:
    """A run's status, with the two that no event tells: "expired" and "interrupted"."""
    if expired_at(state, now):
        return "expired"
    return "interrupted" if state.status == "running" and lapse else state.status


def current_status(store: Store, run_id: str, state: RunState) -> str:
    """`shown_status`, for a caller that has not read the run's lease."""
    lapse = find_lapse(store, run_id) if state.status == "running" else None
    return shown_status(state, lapse, store.clock())


def expired_runs(store: Store) -> list[str]:
    now = store.clock()
    waiting = store.select(f"SELECT id FROM run_rows WHERE {WAITING}")
    return [run for (run,) in waiting if has_expired(store, run, now)]


def status_sql(store: Store) -> str:
    """SQL for the `status` of a row of `runs`, where "expired" is told from "waiting"."""
    # Written out, as there may be more than a statement takes parameters. So only plain ids.
    ids = [f"'{run}'" for run in expired_runs(store) if str(run).isalnum()]
    return f"CASE WHEN id IN ({', '.join(ids)}) THEN 'expired' ELSE status END" if ids else "status"
