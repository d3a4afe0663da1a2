"""Derive the read models again from the log.

Rows are derived without a lock, and replaced under the locks of their own runs only.
"""

import time
from collections.abc import Callable, Iterator, Sequence

from ledger.errors import LedgerError, StoreUnavailable
from ledger.log import imported_rows, read_models
from ledger.log.content import ContentReader
from ledger.log.schema import READ_MODELS
from ledger.log.statements import RowChanges, Statement, placeholders
from ledger.log.store import Store
from ledger.log.streams import is_run, read_events
from projections.custody import custody_stream
from projections.state import InconsistentLog, apply, fold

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
            f"(SELECT 1 FROM events WHERE originator_id = {table}.{_run_column(table)})"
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
        now = _versions(store, list(derived))
        changed = [run_id for run_id in derived if now[run_id] != versions[run_id]]
        store.execute(row for run_id in derived if run_id not in changed for row in derived[run_id])
        return changed

    def replace_afresh(run_id: str) -> None:
        store.transact([run_id], lambda: store.execute(derive(run_id)))

    versions, derived = _versions(store, run_ids), dict[str, list[Statement]]()
    for run_id in run_ids:
        derived[run_id] = derive(run_id)
        if run_id == run_ids[-1] or sum(map(len, derived.values())) >= BATCH_STATEMENTS:
            locked_at = time.monotonic()
            for changed_id in store.transact(list(derived), replace_unchanged):
                replace_afresh(changed_id)
            derived.clear()
            # SQLite's writers poll for the lock, and would seldom find it free without this pause.
            time.sleep((time.monotonic() - locked_at) / 4)


def _versions(store: Store, run_ids: Sequence[str]) -> dict[str, tuple[int, int]]:
    """The last version of each run's stream and of its custody, which an erasure changes."""
    streams = [*run_ids, *map(custody_stream, run_ids)]
    sql = (
        "SELECT originator_id, MAX(originator_version) FROM events "
        f"WHERE originator_id IN ({placeholders(len(streams))}) GROUP BY 1"
    )
    found = dict[str, int](store.select(sql, streams))
    return {run: (found.get(run, 0), found.get(custody_stream(run), 0)) for run in run_ids}


def derive_rows(store: Store, run_id: str) -> Iterator[Statement]:
    """The statements that replace a run's rows with what its events say."""
    for table in READ_MODELS:
        yield Statement(f"DELETE FROM {table} WHERE {_run_column(table)} = ?", (run_id,))
    events = (event for _, event in read_events(store, run_id))
    state, rows = fold([next(events)]), RowChanges()
    user_id = ContentReader(store, run_id).read(state.started.user).value
    read_models.add_run(rows, run_id, state.started, user_id)
    if state.started.source is not None:
        yield from imported_rows.add_steps(rows, imported_rows.StoredImport(store, run_id))
    else:
        for event in events:
            read_models.add_event(rows, run_id, state, event)
            apply(state, event)
        read_models.update_run(rows, run_id, state)
    yield from rows.statements()


def _run_column(table: str) -> str:
    return "id" if table == "run_rows" else "run_id"
