"""Compare the read models with the rows that the log gives, either way."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from ledger.log import read_models
from ledger.log.derived_rows import add_start, derive_changes, run_column, stream_versions
from ledger.log.schema import READ_MODELS, SCHEMA, column_names
from ledger.log.schema_parts import Column, Table
from ledger.log.statements import RowChanges
from ledger.log.store import Store
from ledger.log.streams import read_events
from ledger.queries.logged_runs import LoggedRun
from ledger.queries.rows_beside import RowsBeside, as_written
from projections.audit.findings import Finding
from projections.events import Event
from projections.run_state import RunState

# A run that writes during each of this many comparisons is left for the next audit.
_TRIES = 5
_Rows = dict[tuple[Any, ...], dict[str, Any]]


class Replay:
    """Follows the audit of a run, so that its events are decoded and folded only once."""

    def __init__(self, run: LoggedRun, beside: RowsBeside) -> None:
        self._run, self._beside, self._rows = run, beside, RowChanges()
        self.events: list[Event] = []

    def take(self, before: RunState, event: Event) -> None:
        if self.events:
            read_models.add_event(self._rows, self._run.id, before, event)
        else:
            run, stored = self._run, self._beside.content
            add_start(self._rows, run.store, run.id, before.started, stored)
        self.events.append(event)

    def gives_the_stored_rows(self, last: RunState) -> bool:
        """False is not yet a finding: the run may be live, and an import has rows of its own."""
        read_models.update_run(self._rows, self._run.id, last)
        return not last.started.is_imported and self._beside.read_models == {
            (table, tuple((_empty_row(table) | row).values()))
            for table, row in self._rows.inserted()
        }


def audit_rows(run: LoggedRun) -> list[Finding] | None:
    """A finding for each table that disagrees, or None if the run never stood still.

    A run's rows are committed with its events, so they are compared while it has no new one.
    """
    store = run.store
    if not any(_disagreements(store, run.id, run.events)):
        return []
    for _ in range(_TRIES):
        before = stream_versions(store, [run.id])
        events = [event for _, event in read_events(store, run.id)]
        findings = list(_disagreements(store, run.id, events))
        if stream_versions(store, [run.id]) == before:
            return findings
    return None


def rows_of_no_run(store: Store) -> Iterator[Finding]:
    """A finding for each run that a read model has, and the log does not."""
    for table in READ_MODELS:
        owner = f"{table}.{run_column(table)}"
        sql = (
            f"SELECT DISTINCT {owner} FROM {table} WHERE {owner} LIKE ? "
            f"OR NOT EXISTS (SELECT 1 FROM events WHERE originator_id = {owner}) ORDER BY 1"
        )
        for (run_id,) in store.select(sql, ("%:%",)):
            yield Finding(str(run_id), 1, "wrong_read_model", f"rows in {table}", "no such run")


def runs_ahead_of_the_log(store: Store) -> Iterator[Finding]:
    """The runs that may have lost their last events, and with them what a filter asks for."""
    last = "SELECT MAX(originator_version) FROM events WHERE originator_id = run_rows.id"
    sql = f"SELECT id, events, ({last}) FROM run_rows WHERE events > ({last}) ORDER BY id"
    for run_id, events, version in store.select(sql):
        recorded = f"run_rows ({run_id}): events={events}"
        yield Finding(run_id, 1, "wrong_read_model", recorded, f"events={version}")


def view_findings(store: Store) -> Iterator[Finding]:
    """A finding if the view `runs` shows anything but `run_rows`."""
    status = "CASE WHEN status = 'interrupted' THEN 'running' ELSE status END"
    columns = ", ".join(status if name == "status" else name for name in column_names("run_rows"))
    for one, other in ("runs", "run_rows"), ("run_rows", "runs"):
        sql = f"SELECT {columns} FROM {one} EXCEPT SELECT {columns} FROM {other} LIMIT 1"
        for run_id, *_ in store.select(sql):
            yield Finding(str(run_id), 1, "wrong_view", f"a row in {one}", f"not so in {other}")
            return


def _disagreements(store: Store, run_id: str, events: list[Event]) -> Iterator[Finding]:
    derived: dict[str, _Rows] = {table: {} for table in READ_MODELS}
    for changes in derive_changes(store, run_id, iter(events)):
        for table, row in changes.inserted():
            derived[table].setdefault(_key(table, row), _empty_row(table) | row)
    for table, due in derived.items():
        stored = _stored_rows(store, table, run_id)
        if stored != due:
            key = next(key for key in (*due, *stored) if due.get(key) != stored.get(key))
            place = f"{table} ({', '.join(map(str, key))})"
            ours, theirs = stored.get(key), due.get(key)
            recorded, replayed = _described(ours, theirs), _described(theirs, ours)
            yield Finding(run_id, 1, "wrong_read_model", f"{place}: {recorded}", replayed)


def _described(row: Mapping[str, Any] | None, other: Mapping[str, Any] | None) -> str:
    if row is None or other is None:
        return "no row" if row is None else "a row"
    # A finding is passed around, and no erasure would reach a user's id in it.
    return ", ".join(
        f"{name}={'(withheld)' if name == 'user_id' and value else value}"
        for name, value in row.items()
        if value != other[name]
    )


def _stored_rows(store: Store, table: str, run_id: str) -> _Rows:
    names = _empty_row(table)
    sql = f"SELECT {', '.join(names)} FROM {table} WHERE {run_column(table)} = ?"
    rows = (
        dict(zip(names, map(as_written, cells), strict=True))
        for cells in store.select(sql, (run_id,))
    )
    return {_key(table, row): row for row in rows}


def _key(table: str, row: Mapping[str, Any]) -> tuple[Any, ...]:
    return tuple(row[name] for name in _KEYS[table])


_KEYS = {part.name: (part.key or "").split(", ") for part in SCHEMA if isinstance(part, Table)}


@cache
def _empty_row(table: str) -> dict[str, Any]:
    """Each column with what it holds until something is written to it."""
    return dict.fromkeys(column_names(table)) | {
        part.name: int(part.default)
        for part in SCHEMA
        if isinstance(part, Column) and part.table == table and part.default != "NULL"
    }
