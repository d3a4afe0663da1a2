"""How the selected runs ended, what they used, and when they started."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from itertools import accumulate, chain, count
from typing import Any

from ledger.log.statements import read_time
from ledger.log.store import Store
from ledger.queries.rows import SPEND_PARTS, JsonRow, added, halves, joined, known_micros
from ledger.queries.selection import UNFINISHED, RunFilter
from projections.durations import MILLISECOND

MEASURES = ("steps", "active_ms", "elapsed_ms", "cost_micros")
PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "max": 100}
FIGURES = ("runs", "cost_micros", *SPEND_PARTS, "unpriced_runs")
_MOST_PERIODS = 12
_PERIOD_MINUTES = (1, 5, 15, 30, 60, 180, 360, 720, 1_440, 2_880)
_MONDAY = datetime(1, 1, 1, tzinfo=UTC)  # periods count from here, so weeks begin on Mondays


def run_stats(store: Store, selection: RunFilter, measures: Sequence[str] = MEASURES) -> JsonRow:
    condition, values = selection.where(store)
    length = _period_length(store, condition, values)
    # SQL cuts a time's text down to its day, hour or minute, which a period is a multiple of.
    chars = 10 if length.days else 13 if length >= timedelta(hours=1) else 16
    sql = (
        f"SELECT status, reason, substr(CAST(started_at AS TEXT), 1, {chars}), COUNT(*), "
        f"COUNT(cost_micros), {halves(*SPEND_PARTS)} FROM runs WHERE {condition} GROUP BY 1, 2, 3"
    )
    by_outcome, by_period = defaultdict(list), defaultdict(list)
    for status, reason, time, runs, priced, *sums in store.select(sql, values):
        row: JsonRow = dict(zip(SPEND_PARTS, joined(sums), strict=True))
        row["cost_micros"] = known_micros(row) if priced == runs else None
        row |= {"runs": runs, "unpriced_runs": runs - priced, "halted": runs * (status == "halted")}
        by_outcome[status, reason].append(row)
        if time:
            start = datetime.fromisoformat(time).replace(tzinfo=UTC)
            by_period[(start - _MONDAY) // length].append(row)
    outcomes = [
        {"status": status, "reason": reason} | added(rows, FIGURES)
        for (status, reason), rows in by_outcome.items()
    ]
    outcomes.sort(key=lambda row: (-row["runs"], row["status"], row["reason"] or ""))
    total = added(outcomes, FIGURES)
    spend = known_micros(total)
    for row in outcomes:
        is_known = spend and (known_micros(row) or not row["unpriced_runs"])
        row["share_of_runs"] = row["runs"] / total["runs"]
        row["share_of_spend"] = known_micros(row) / spend if is_known else None
    periods = [
        {"start": _MONDAY + number * length} | added(by_period[number], (*FIGURES, "halted"))
        for number in range(min(by_period, default=0), max(by_period, default=-1) + 1)
    ]
    return {
        "total": total,
        "outcomes": outcomes,
        "percentiles": {name: _spread(store, name, condition, values) for name in measures},
        "period_ms": length // MILLISECOND,
        "periods": periods,
    }


def _spread(store: Store, column: str, condition: str, values: Sequence[Any]) -> JsonRow:
    """By nearest rank, over the runs that have ended: the others have not reached their figure."""
    sql = f"SELECT {column}, COUNT(*) FROM runs WHERE {condition} AND NOT ({UNFINISHED}) GROUP BY 1"
    counts = dict(store.select(sql, values))
    unknown = counts.pop(None, 0)
    ordered = sorted(counts)
    ranks = list(accumulate(counts[value] for value in ordered))
    runs = ranks[-1] if ranks else 0
    return {"runs": runs, "unknown_runs": unknown} | {
        name: ordered[bisect_left(ranks, -(-runs * percent // 100))] if runs else None
        for name, percent in PERCENTILES.items()
    }


def _period_length(store: Store, condition: str, values: Sequence[Any]) -> timedelta:
    sql = f"SELECT MIN(started_at), MAX(started_at) FROM runs WHERE {condition}"
    first, last = (read_time(at or _MONDAY) - _MONDAY for at in store.select(sql, values)[0])
    lengths = chain(
        (timedelta(minutes=minutes) for minutes in _PERIOD_MINUTES),
        (timedelta(weeks=2**doublings) for doublings in count()),
    )
    return next(one for one in lengths if last // one - first // one < _MOST_PERIODS)
