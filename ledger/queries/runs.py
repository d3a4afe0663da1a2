"""List runs from their read model."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import TypedDict

from ledger.log.statements import read_time
from ledger.log.store import Store
from ledger.queries.expired import has_expired
from ledger.queries.rows import typed_row
from ledger.queries.selection import RunFilter
from projections.values import saturate


class RunRow(TypedDict):
    """A run as the view `runs` has it. None is unknown, or does not apply."""

    id: str
    name: str
    status: str
    reason: str | None
    started_at: datetime | None
    active_ms: int | None
    elapsed_ms: int | None
    steps: int
    model_calls: int
    tool_calls: int
    failed_tool_calls: int | None
    input_tokens: int | None
    cached_input_tokens: int | None
    output_tokens: int | None
    cost_micros: int | None
    reported_micros: int
    estimated_micros: int
    held_micros: int
    unpriced_calls: int
    source_id: str | None
    route: str | None
    parent_id: str | None


RUN_COLUMNS = tuple(RunRow.__annotations__)


def list_runs(store: Store, selection: RunFilter, limit: int | None = None) -> list[RunRow]:
    """List runs, newest first. Totals include holds and estimates; an unknown cost is None."""
    condition, values = selection.where(store)
    clauses = f"{condition} ORDER BY id DESC"
    if limit is not None:
        clauses += f" LIMIT {saturate(limit):d}"
    return _select(store, clauses, values)


def runs_by_id(store: Store, run_ids: Sequence[str]) -> list[RunRow]:
    """The rows of a few runs, in the order given."""
    return [row for run_id in run_ids for row in _select(store, "id = ?", [run_id])]


def _select(store: Store, clauses: str, values: Sequence[object]) -> list[RunRow]:
    sql = f"SELECT {', '.join(RUN_COLUMNS)} FROM runs WHERE {clauses}"
    runs = [typed_row(RunRow, row) for row in store.select(sql, values)]
    for run in runs:
        run["started_at"] = run["started_at"] and read_time(run["started_at"])
        if run["status"] == "waiting" and has_expired(store, run["id"], datetime.now(UTC)):
            run["status"] = "expired"
    return runs
