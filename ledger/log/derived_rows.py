"""The rows that a run's events give, for `rebuild` to write and `audit` to compare with."""

from collections.abc import Iterator, Sequence

from ledger.log import imported_rows, read_models
from ledger.log.content import ContentReader, StoredContent
from ledger.log.content_log import ContentLog
from ledger.log.statements import RowChanges, placeholders
from ledger.log.store import Store
from projections.custody import custody_stream
from projections.events import Event, RunStarted
from projections.state import apply, fold


def derive_changes(store: Store, run_id: str, events: Iterator[Event]) -> Iterator[RowChanges]:
    """All of a run's rows, as its events give them."""
    state, rows = fold([next(events)]), RowChanges()
    add_start(rows, store, run_id, state.started)
    if state.started.source is not None:
        yield from imported_rows.add_steps(rows, imported_rows.StoredImport(store, run_id))
    else:
        for event in events:
            read_models.add_event(rows, run_id, state, event)
            apply(state, event)
        read_models.update_run(rows, run_id, state)
    yield rows


def add_start(
    rows: RowChanges,
    store: Store,
    run_id: str,
    started: RunStarted,
    stored: StoredContent | None = None,
) -> None:
    user_id = None
    if started.user is not None:
        reader = ContentReader(store, run_id, ContentLog.of([(1, started)]), stored)
        user_id = reader.read_user_id(started.user).value
    read_models.add_run(rows, run_id, started, user_id)


def run_column(table: str) -> str:
    return "id" if table == "run_rows" else "run_id"


def stream_versions(store: Store, run_ids: Sequence[str]) -> dict[str, tuple[int, int]]:
    """The last version of each run's stream and of its custody, which an erasure changes."""
    streams = [*run_ids, *map(custody_stream, run_ids)]
    sql = (
        "SELECT originator_id, MAX(originator_version) FROM events "
        f"WHERE originator_id IN ({placeholders(len(streams))}) GROUP BY 1"
    )
    found = dict[str, int](store.select(sql, streams))
    return {run: (found.get(run, 0), found.get(custody_stream(run), 0)) for run in run_ids}
