"""What limits that are only observed would have stopped."""

from collections.abc import Sequence
from typing import TypedDict

from ledger.log.store import Store
from ledger.queries.rows import halves, joined

# An ancestor's id would give each parent a row of its own.
_SCOPE = "CASE WHEN substr(o.scope, 1, 9) = 'ancestor:' THEN 'ancestor' ELSE o.scope END"


class ObservedLimit(TypedDict):
    """The selected runs that one limit would have stopped. A run counts under each such limit."""

    limit: str | None
    scope: str
    reason: str
    cause: str | None
    runs: int
    completed_runs: int
    later_calls: int  # the model calls that those runs began afterwards
    later_cost_micros: int | None  # None if any has no price


def observed_limits(store: Store, condition: str, values: Sequence[object]) -> list[ObservedLimit]:
    """`condition` selects from the view `runs`."""
    firsts = (
        f"SELECT o.run_id, o.limit_name, {_SCOPE} AS scope, o.reason, o.cause, "
        "MIN(o.calls_before) AS calls_before FROM observed_limits o "
        f"WHERE o.run_id IN (SELECT id FROM runs WHERE {condition}) GROUP BY 1, 2, 3, 4, 5"
    )
    sql = (
        "SELECT f.limit_name, f.scope, f.reason, f.cause, COUNT(DISTINCT f.run_id), "
        "COUNT(DISTINCT CASE WHEN r.status = 'completed' THEN f.run_id END), "
        f"COUNT(c.call), COUNT(c.cost_micros), {halves('c.cost_micros')} FROM ({firsts}) f "
        "JOIN run_rows r ON r.id = f.run_id "
        "LEFT JOIN model_calls c ON c.run_id = f.run_id AND c.call > f.calls_before "
        "GROUP BY 1, 2, 3, 4"
    )
    rows: list[ObservedLimit] = [
        {
            "limit": limit,
            "scope": scope,
            "reason": reason,
            "cause": cause,
            "runs": runs,
            "completed_runs": completed,
            "later_calls": calls,
            "later_cost_micros": sum(joined(sums)) if priced == calls else None,
        }
        for limit, scope, reason, cause, runs, completed, calls, priced, *sums in store.select(
            sql, values
        )
    ]
    return sorted(rows, key=lambda row: (-row["runs"], row["limit"] or "", row["scope"]))
