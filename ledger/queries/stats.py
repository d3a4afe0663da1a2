"""How the selected runs ended, what they used, and when they started."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from itertools import accumulate, chain, count
from typing import Literal, TypedDict

from ledger.log.statements import read_time
from ledger.log.store import Store
from ledger.queries.expired import status_sql
from ledger.queries.halts import CAUSED_REASONS, halt_causes, halted_turns, lifted_halts
from ledger.queries.observed_limits import ObservedLimit, observed_limits
from ledger.queries.rows import (
    SPEND_PARTS,
    Spend,
    halves,
    joined,
    known_micros,
    spend_of,
    total_spend,
)
from ledger.queries.selection import UNFINISHED, RunFilter
from ledger.queries.time_groups import Slice, in_zone, read_slice, slice_sql
from projections.durations import MILLISECOND

MEASURES = ("steps", "active_ms", "elapsed_ms", "cost_micros")
PERCENTILES: tuple[Literal["p50", "p90", "p99", "max"], ...] = ("p50", "p90", "p99", "max")
FIGURES = ("runs", "cost_micros", *SPEND_PARTS, "unpriced_runs")
_UNGUARDED = "no_guarded_call"  # such a run's calls were not seen, so its cost is unknown
_MOST_PERIODS = 12
_PERIOD_MINUTES = (1, 5, 15, 30, 60, 180, 360, 720, 1_440, 2_880)
_HOUR = timedelta(hours=1)
_MONDAY = datetime(1, 1, 1, tzinfo=UTC)  # periods count from here, so weeks begin on Mondays


class RunTotals(Spend):
    runs: int
    unpriced_runs: int


class Outcome(RunTotals):
    """The runs that ended in one way."""

    status: str
    reason: str | None
    share_of_runs: float
    share_of_spend: float | None
    causes: dict[str, int]  # how many of them were refused for a missing cap or price


class Period(RunTotals):
    """The runs that started in one period."""

    start: datetime
    halted: int


class Spread(TypedDict):
    """Percentiles of one measure, among the runs where it is known."""

    runs: int
    unknown_runs: int
    p50: int | None
    p90: int | None
    p99: int | None
    max: int | None


class Stats(TypedDict):
    total: RunTotals
    outcomes: list[Outcome]
    halted_turns: dict[str, int]  # by reason
    lifted_halts: dict[str, int]  # by reason
    percentiles: dict[str, Spread]  # by measure
    period_ms: int
    periods: list[Period]
    observed: list[ObservedLimit]


def run_stats(
    store: Store, selection: RunFilter, measures: Sequence[str] = MEASURES, zone: tzinfo = UTC
) -> Stats:
    """Count and cost the selected runs, by how they ended and by when they started."""
    condition, values = selection.where(store)
    length, zone = _period_length(store, condition, values, zone)
    sql = (
        f"SELECT {status_sql(store)}, reason, "
        f"{slice_sql('started_at', _slice(length, zone))}, COUNT(*), "
        f"COUNT(cost_micros), {halves(*SPEND_PARTS)} FROM runs WHERE {condition} GROUP BY 1, 2, 3"
    )
    by_outcome: dict[tuple[str, str | None], list[RunTotals]] = defaultdict(list)
    by_period: dict[int, list[RunTotals]] = defaultdict(list)
    halted = Counter[int]()
    for status, reason, time, runs, priced, *sums in store.select(sql, values):
        priced = 0 if reason == _UNGUARDED else priced
        spend = spend_of(*joined(sums), is_priced=priced == runs)
        row: RunTotals = {"runs": runs, **spend, "unpriced_runs": runs - priced}
        by_outcome[status, reason].append(row)
        if time:
            period = _period_number(read_slice(time), length, zone)
            by_period[period].append(row)
            if status == "halted":
                halted[period] += runs
    total = _total([row for rows in by_outcome.values() for row in rows])
    outcomes = [_outcome(*ending, _total(rows), total) for ending, rows in by_outcome.items()]
    for row_of_outcome in outcomes:
        if row_of_outcome["status"] == "halted" and row_of_outcome["reason"] in CAUSED_REASONS:
            runs_sql = f"SELECT id FROM runs WHERE {condition} AND status = 'halted' AND reason = ?"
            causes = halt_causes(store, runs_sql, [*values, row_of_outcome["reason"]])
            row_of_outcome["causes"] = dict(Counter(sorted(causes.values())))
    outcomes.sort(key=lambda row: (-row["runs"], row["status"], row["reason"] or ""))
    periods: list[Period] = [
        {
            "start": _period_start(number, length, zone),
            **_total(by_period[number]),
            "halted": halted[number],
        }
        for number in range(min(by_period, default=0), max(by_period, default=-1) + 1)
    ]
    return {
        "total": total,
        "outcomes": outcomes,
        "halted_turns": halted_turns(store, condition, values),
        "lifted_halts": lifted_halts(store, condition, values),
        "percentiles": {name: _spread(store, name, condition, values) for name in measures},
        "period_ms": length // MILLISECOND,
        "periods": periods,
        "observed": observed_limits(store, condition, values),
    }


def _total(rows: Sequence[RunTotals]) -> RunTotals:
    return {
        "runs": sum(row["runs"] for row in rows),
        **total_spend(rows),
        "unpriced_runs": sum(row["unpriced_runs"] for row in rows),
    }


def _outcome(status: str, reason: str | None, own: RunTotals, total: RunTotals) -> Outcome:
    own_micros, total_micros = known_micros(own), known_micros(total)
    is_known = total_micros and (own_micros or not own["unpriced_runs"])
    return {
        "status": status,
        "reason": reason,
        **own,
        "share_of_runs": own["runs"] / total["runs"],
        "share_of_spend": own_micros / total_micros if is_known else None,
        "causes": {},
    }


def _spread(store: Store, column: str, condition: str, values: Sequence[object]) -> Spread:
    """Percentiles by nearest rank. Only ended runs count, as the others are still growing."""
    if column == "cost_micros":
        column = f"CASE WHEN reason = '{_UNGUARDED}' THEN NULL ELSE {column} END"
    sql = f"SELECT {column}, COUNT(*) FROM runs WHERE {condition} AND NOT ({UNFINISHED}) GROUP BY 1"
    counts = dict(store.select(sql, values))
    unknown = counts.pop(None, 0)
    ordered = sorted(counts)
    ranks = list(accumulate(counts[value] for value in ordered))
    runs = ranks[-1] if ranks else 0

    def percentile(percent: int) -> int | None:
        rank = -(-runs * percent // 100)  # rounded up
        return ordered[bisect_left(ranks, rank)] if runs else None

    return {
        "runs": runs,
        "unknown_runs": unknown,
        "p50": percentile(50),
        "p90": percentile(90),
        "p99": percentile(99),
        "max": percentile(100),
    }


def _period_length(
    store: Store, condition: str, values: Sequence[object], zone: tzinfo
) -> tuple[timedelta, tzinfo]:
    """The shortest period that the chart has room for, and the zone whose clocks count it."""
    sql = f"SELECT MIN(started_at), MAX(started_at) FROM runs WHERE {condition}"
    first, last = (read_time(at or _MONDAY) for at in store.select(sql, values)[0])
    # Short periods ignore a change of the clocks, so that a repeated hour has its own rows.
    fixed = timezone(in_zone(first, zone).utcoffset() or timedelta())
    lengths = chain(
        (timedelta(minutes=minutes) for minutes in _PERIOD_MINUTES),
        (timedelta(weeks=2**doublings) for doublings in count()),
    )
    return next(
        (length, clocks)
        for length in lengths
        for clocks in [fixed if length <= _HOUR else zone]
        if _period_number(last, length, clocks) - _period_number(first, length, clocks)
        < _MOST_PERIODS
    )


def _slice(length: timedelta, zone: tzinfo) -> Slice:
    """The longest slice that a period is a multiple of."""
    if length < _HOUR:
        return "minute"
    return "quarter_hour" if zone != UTC else "day" if length.days else "hour"


def _period_number(at: datetime, length: timedelta, zone: tzinfo) -> int:
    return (in_zone(at, zone).replace(tzinfo=UTC) - _MONDAY) // length


def _period_start(number: int, length: timedelta, zone: tzinfo) -> datetime:
    start = _MONDAY + number * length
    return start.replace(tzinfo=zone).astimezone(UTC) if number else start
