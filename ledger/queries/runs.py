"""List runs from their read model."""

from collections.abc import Sequence
from datetime import datetime
from typing import TypedDict

from ledger.log.batches import in_groups
from ledger.log.statements import placeholders, read_time
from ledger.log.store import Store
from ledger.queries.expired import has_expired
from ledger.queries.halts import CAUSED_REASONS, halt_causes
from ledger.queries.rows import SPEND_PARTS, typed_row
from ledger.queries.selection import PAGE_RUNS, RunFilter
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
    user_id: str | None
    user_key: str | None
    turns: int | None  # only of a keyed run
    halted_turns: int | None
    tags: dict[str, str]
    cause: str | None  # of a halt whose call had no cap or no price
    reopenings: int  # how many halts of it were lifted
    outside_budgets: bool


RUN_COLUMNS = tuple(RunRow.__annotations__)
_SELECTED = ", ".join("NULL" if name in ("tags", "cause") else name for name in RUN_COLUMNS)


def _sum(*columns: str) -> str:
    return " + ".join(f"CAST({column} AS NUMERIC)" for column in columns)  # which cannot overflow


SORT_KEYS = {
    "cost": _sum(*SPEND_PARTS),  # what is known of it, so an unpriced call hides no dear run
    "tokens": _sum("input_tokens", "output_tokens"),
    "steps": "steps",
    "duration": "elapsed_ms",
    "start": "started_at",
}


def list_runs(
    store: Store, selection: RunFilter, limit: int | None = None, sort: str | None = None
) -> list[RunRow]:
    """List runs, newest first, or with the greatest of one of `SORT_KEYS` first.

    Totals include holds and estimates; an unknown cost is None.
    """
    condition, values = selection.where(store)
    order = f"{SORT_KEYS[sort]} DESC NULLS LAST, " if sort else ""
    clauses = f"{condition} ORDER BY {order}id DESC"
    if limit is not None:
        clauses += f" LIMIT {saturate(limit):d}"
    return _select(store, clauses, values)


def runs_by_id(store: Store, run_ids: Sequence[str]) -> list[RunRow]:
    """The rows of a few runs, in the order given."""
    rows: dict[str, RunRow] = {}
    for some in in_groups(run_ids, PAGE_RUNS):
        rows |= {
            row["id"]: row for row in _select(store, f"id IN ({placeholders(len(some))})", some)
        }
    return [rows[run_id] for run_id in run_ids if run_id in rows]


def _select(store: Store, clauses: str, values: Sequence[object]) -> list[RunRow]:
    sql = f"SELECT {_SELECTED} FROM runs WHERE {clauses}"
    runs = [typed_row(RunRow, row) for row in store.select(sql, values)]
    for run in runs:
        run["started_at"] = run["started_at"] and read_time(run["started_at"])
        if run["status"] == "waiting" and has_expired(store, run["id"], store.clock()):
            run["status"] = "expired"
        run["tags"], run["outside_budgets"] = {}, bool(run["outside_budgets"])
    for some in in_groups(runs, PAGE_RUNS):
        _add_tags_and_causes(store, {run["id"]: run for run in some})
    return runs


def _add_tags_and_causes(store: Store, runs: dict[str, RunRow]) -> None:
    sql = f"SELECT run_id, key, value FROM run_tags WHERE run_id IN ({placeholders(len(runs))})"
    for run_id, key, value in sorted(store.select(sql, list(runs))):
        runs[run_id]["tags"][key] = value
    if halted := [run_id for run_id, run in runs.items() if run["reason"] in CAUSED_REASONS]:
        for run_id, cause in halt_causes(store, placeholders(len(halted)), halted).items():
            runs[run_id]["cause"] = cause
