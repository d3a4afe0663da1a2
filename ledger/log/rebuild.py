"""Derive the read models again from the log.

Rows are derived without a lock, and replaced under the locks of their own runs only.
"""

from collections.abc import Callable, Iterator

from ledger.errors import LedgerError, StoreUnavailable
from ledger.log.batches import pause_afterwards
from ledger.log.derived_rows import derive_changes, run_column, stream_versions
from ledger.log.schema import READ_MODELS
from ledger.log.statements import Statement
from ledger.log.store import Store
from ledger.log.streams import is_run, read_events
from projections.state import InconsistentLog

# These runs' writers wait while their rows are replaced, so batches are small.
BATCH_RUNS, BATCH_STATEMENTS = 20, 2_000


def rebuild(
    store: Store, advance: Callable[[int], object] = lambda streams_done: None
) -> tuple[int, dict[str, str]]:
    """Rebuild all runs. Return how many were, and why each of the others was left as it was."""
    seen, damaged, after = 0, dict[str, str](), ""
    sql = "SELECT DISTINCT originator_id FROM events WHERE originator_id > ? ORDER BY 1 LIMIT ?"
    while streams := [stream for (stream,) in store.select(sql, (after, BATCH_RUNS))]:
        if run_ids := list(filter(is_run, streams)):
            _rebuild_batch(store, run_ids, damaged)
        seen += len(run_ids)
        advance(len(streams))
        after = streams[-1]
    store.execute(
        Statement(
            f"DELETE FROM {table} WHERE NOT EXISTS "
            f"(SELECT 1 FROM events WHERE originator_id = {table}.{run_column(table)})"
        )
        for table in READ_MODELS
    )
    return seen - len(damaged), damaged


def _rebuild_batch(store: Store, run_ids: list[str], damaged: dict[str, str]) -> None:
    def derive(run_id: str) -> list[Statement]:
        try:
            return list(derive_rows(store, run_id))
        except StoreUnavailable:
            raise
        except (LedgerError, InconsistentLog) as error:
            damaged[run_id] = str(error)
            return []

    def replace_unchanged() -> list[str]:
        now = stream_versions(store, list(derived))
        changed = [run_id for run_id in derived if now[run_id] != versions[run_id]]
        store.execute(row for run_id in derived if run_id not in changed for row in derived[run_id])
        return changed

    def replace_afresh(run_id: str) -> None:
        store.transact([run_id], lambda: store.execute(derive(run_id)))

    versions, derived = stream_versions(store, run_ids), dict[str, list[Statement]]()
    for run_id in run_ids:
        derived[run_id] = derive(run_id)
        if run_id == run_ids[-1] or sum(map(len, derived.values())) >= BATCH_STATEMENTS:
            with pause_afterwards():
                for changed_id in store.transact(list(derived), replace_unchanged):
                    replace_afresh(changed_id)
            derived.clear()


def derive_rows(store: Store, run_id: str) -> Iterator[Statement]:
    """The statements that replace a run's rows with what its events say."""
    for table in READ_MODELS:
        yield Statement(f"DELETE FROM {table} WHERE {run_column(table)} = ?", (run_id,))
    events = (event for _, event in read_events(store, run_id))
    for rows in derive_changes(store, run_id, events):
        yield from rows.statements()
