"""The runs that have not ended, and what was spent in the last minute."""

from datetime import datetime, timedelta

from ledger.log.statements import read_time, sql_time
from ledger.log.store import Store
from ledger.queries.rows import SPEND_PARTS, JsonRow, added, halves, joined, ms_between
from ledger.queries.selection import UNFINISHED, RunFilter

_STORED = (
    *("id", "name", "status", "route", "parent_id", "steps", "cost_micros", *SPEND_PARTS),
    *("unpriced_calls", "last_event_at"),
)
_RECENT = ("last_minute_micros", "last_minute_unpriced_calls")
LIVE_COLUMNS = (*_STORED, "idle_ms", *_RECENT)


def live_runs(store: Store, selection: RunFilter, now: datetime) -> JsonRow:
    """The fastest spender first. The minute's total also has the runs that ended within it."""
    condition, values = selection.where(store)
    cutoff = sql_time(now - timedelta(minutes=1))
    sql = (
        f"SELECT run_id, COUNT(*) - COUNT(cost_micros), {halves('cost_micros')} FROM model_calls "
        "WHERE finished_at > ? AND run_id IN (SELECT id FROM runs WHERE last_event_at > ? "
        f"AND status <> 'imported' AND {condition}) GROUP BY 1"
    )
    recent = {
        run_id: dict(zip(_RECENT, (*joined(sums), unpriced), strict=True))
        for run_id, unpriced, *sums in store.select(sql, [cutoff, cutoff, *values])
    }
    sql = (
        f"SELECT {', '.join(_STORED)} FROM runs WHERE {UNFINISHED} AND {condition} ORDER BY id DESC"
    )
    runs = [dict(zip(_STORED, row, strict=True)) for row in store.select(sql, values)]
    for run in runs:
        run["last_event_at"] = read_time(run["last_event_at"])
        run["idle_ms"] = ms_between(run["last_event_at"], now)
        run |= recent.get(run["id"], dict.fromkeys(_RECENT, 0))
    runs.sort(key=lambda run: (-run["last_minute_micros"], run["status"] != "running"))
    return {"at": now, "runs": runs} | added(recent.values(), _RECENT)
