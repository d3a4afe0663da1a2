"""The runs that have not ended, and what was spent in the last minute."""

from datetime import datetime, timedelta
from typing import TypedDict

from ledger.log.statements import read_time, sql_time
from ledger.log.store import Store
from ledger.queries.expired import has_expired
from ledger.queries.rows import halves, joined, ms_between, typed_row
from ledger.queries.selection import UNFINISHED, RunFilter


class _StoredRun(TypedDict):
    id: str
    name: str
    status: str
    route: str | None
    parent_id: str | None
    steps: int
    cost_micros: int | None
    reported_micros: int
    estimated_micros: int
    held_micros: int
    unpriced_calls: int
    last_event_at: datetime


class LastMinute(TypedDict):
    """What settled in the last 60 seconds."""

    last_minute_micros: int
    last_minute_unpriced_calls: int


class LiveRun(_StoredRun, LastMinute):
    idle_ms: int


class Live(LastMinute):
    at: datetime
    runs: list[LiveRun]


LIVE_COLUMNS = (*_StoredRun.__annotations__, "idle_ms", *LastMinute.__annotations__)
_NOTHING = LastMinute(last_minute_micros=0, last_minute_unpriced_calls=0)


def live_runs(store: Store, selection: RunFilter, now: datetime) -> Live:
    """List unfinished runs, the fastest spender first. The total also has those that just ended."""
    condition, values = selection.where(store)
    cutoff = sql_time(now - timedelta(minutes=1))
    of_runs = (
        "run_id IN (SELECT id FROM runs WHERE last_event_at > ? "
        f"AND status <> 'imported' AND {condition})"
    )
    sql = (
        f"SELECT run_id, COUNT(*) - COUNT(cost_micros), {halves('cost_micros')} FROM ("
        f"SELECT run_id, cost_micros FROM model_calls WHERE finished_at > ? AND {of_runs} "
        "UNION ALL SELECT run_id, cost_micros FROM tool_calls "
        f"WHERE basis IS NOT NULL AND charged_at > ? AND {of_runs}) AS settled GROUP BY 1"
    )
    recent = {
        run_id: typed_row(LastMinute, (*joined(sums), unpriced))
        for run_id, unpriced, *sums in store.select(sql, [cutoff, cutoff, *values] * 2)
    }
    columns = ", ".join(_StoredRun.__annotations__)
    # Most conversations are idle, and would bury the runs that are spending.
    is_busy = "(status <> 'idle' OR last_event_at > ? OR held_micros > 0)"
    sql = (
        f"SELECT {columns} FROM runs WHERE {UNFINISHED} AND {is_busy} AND {condition} "
        "ORDER BY id DESC"
    )
    runs: list[LiveRun] = []
    for row in store.select(sql, [cutoff, *values]):
        stored = typed_row(_StoredRun, row)
        stored["last_event_at"] = read_time(stored["last_event_at"])
        if stored["status"] == "waiting" and has_expired(store, stored["id"], now):
            stored["status"] = "expired"
        idle_ms = ms_between(stored["last_event_at"], now)
        runs.append({**stored, "idle_ms": idle_ms, **recent.get(stored["id"], _NOTHING)})
    runs.sort(key=lambda run: (-run["last_minute_micros"], run["status"] != "running"))
    minutes = recent.values()
    return {
        "at": now,
        "runs": runs,
        "last_minute_micros": sum(each["last_minute_micros"] for each in minutes),
        "last_minute_unpriced_calls": sum(each["last_minute_unpriced_calls"] for each in minutes),
    }
