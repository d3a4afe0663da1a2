"""The state of a whole ledger in a few figures, from the queries of the commands."""

from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime, timedelta, tzinfo
from itertools import pairwise
from typing import Literal, NamedTuple

from ledger.context import LedgerContext
from ledger.errors import LedgerError
from ledger.log.run_state import read_state
from ledger.log.store import Store
from ledger.queries.budgets import BreakerStatus, BudgetStatus, breaker_status, list_budgets
from ledger.queries.cost import Cost, CostFigures, cost_by
from ledger.queries.live import Live, live_runs
from ledger.queries.rows import Spend, total_spend
from ledger.queries.selection import RunFilter
from ledger.queries.stats import Stats, run_stats
from ledger.queries.time_groups import period_name
from ledger.queries.unreviewed import UnreviewedPage, unreviewed_halts

Unit = Literal["hour", "day"]
_MOST_UNREVIEWED = 50


class Undecided(NamedTuple):
    """A tool call that waits for a person. It has no content."""

    run_id: str
    name: str
    tool: str
    requested_at: datetime


class CurrentFigures(NamedTuple):
    live: Live
    statuses: Counter[str]  # of the live runs
    undecided: list[Undecided]  # the oldest first
    unreviewed: UnreviewedPage
    budgets: list[BudgetStatus]
    breaker: BreakerStatus | None


class SpendInterval(Spend):
    """An hour or a day, in the reader's zone."""

    start: datetime
    end: datetime


class RecentFigures(NamedTuple):
    since: datetime
    intervals: list[SpendInterval]
    total: CostFigures
    by_name: Cost
    stats: Stats


def current_figures(context: LedgerContext) -> CurrentFigures:
    """What is live, what waits for a person, and how the shared limits stand."""
    live = live_runs(context.store, RunFilter(), context.now())
    undecided = []
    for run in live["runs"]:
        if run["status"] == "waiting":
            with suppress(LedgerError):  # the audit reports a damaged run
                approval = read_state(context.store, run["id"]).approval_state.approval
                if approval and not approval.decided:
                    asked = approval.requested
                    undecided.append(Undecided(run["id"], run["name"], asked.name, asked.at))
    undecided.sort(key=lambda each: each.requested_at)
    statuses = Counter(run["status"] for run in live["runs"])
    unreviewed = unreviewed_halts(context.store, RunFilter(), _MOST_UNREVIEWED)
    budgets, breaker = list_budgets(context), breaker_status(context)
    return CurrentFigures(live, statuses, undecided, unreviewed, budgets, breaker)


def recent_figures(
    store: Store, now: datetime, zone: tzinfo, count: int, unit: Unit
) -> RecentFigures:
    """The last `count` hours or days, of which the current one is the last."""
    edges = _edges(now.astimezone(zone), count, unit)
    selection = RunFilter(since=edges[0].astimezone(UTC))
    cost = cost_by(store, selection, [unit], zone)
    figures = {group.keys[unit]: [group.figures] for group in cost["groups"]}
    intervals: list[SpendInterval] = [
        {"start": start, "end": end, **total_spend(figures.get(period_name(start, unit), []))}
        for start, end in pairwise(edges)
    ]
    by_name, stats = cost_by(store, selection, ["name"]), run_stats(store, selection, (), zone)
    return RecentFigures(edges[0], intervals, cost["total"], by_name, stats)


def _edges(now: datetime, count: int, unit: Unit) -> list[datetime]:
    hour, steps = now.replace(minute=0, second=0, microsecond=0), range(1 - count, 2)
    if unit == "day":
        return [hour.replace(hour=0, fold=0) + timedelta(days=step) for step in steps]
    # Counted in UTC, since an hour is repeated or skipped when the clocks change.
    return [(hour.astimezone(UTC) + timedelta(hours=step)).astimezone(now.tzinfo) for step in steps]
