"""List runs from their read model."""

from typing import Any

from ledger.log.statements import read_time
from ledger.log.store import Store
from ledger.queries.selection import RunFilter
from projections.values import saturate

RUN_COLUMNS = (
    "id",
    "name",
    "status",
    "reason",
    "started_at",
    "active_ms",
    "elapsed_ms",
    "steps",
    "model_calls",
    "tool_calls",
    "failed_tool_calls",
    "input_tokens",
    "cached_input_tokens",
    "output_tokens",
    "cost_micros",
    "reported_micros",
    "estimated_micros",
    "held_micros",
    "unpriced_calls",
    "source_id",
    "route",
    "parent_id",
)


def list_runs(store: Store, selection: RunFilter, limit: int | None = None) -> list[dict[str, Any]]:
    """The newest runs first. Totals include holds and estimates; an unknown cost is None."""
    condition, values = selection.where(store)
    sql = f"SELECT {', '.join(RUN_COLUMNS)} FROM runs WHERE {condition} ORDER BY id DESC"
    if limit is not None:
        sql += f" LIMIT {saturate(limit):d}"
    runs = [dict(zip(RUN_COLUMNS, row, strict=True)) for row in store.select(sql, values)]
    for run in runs:
        run["started_at"] = run["started_at"] and read_time(run["started_at"])
    return runs
