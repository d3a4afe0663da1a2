"""The limits that were in force at a past time, from the log alone."""

from datetime import datetime, timedelta
from typing import Literal, TypedDict

from ledger.log.store import Store
from ledger.log.streams import read_events
from ledger.queries.budgets import BudgetDefinition
from ledger.queries.logged_runs import logged_runs
from ledger.queries.selection import RunFilter
from ledger.report.budgets import BreakerInForce, SharedLimits
from ledger.report.limit_periods import MOST_SETS, LimitPeriod, LimitPeriods
from ledger.report.window import Window
from projections.shared.definitions import DEFINITIONS_STREAM
from projections.values import label


class BreakerThen(BreakerInForce):
    state: Literal["open", "closed"]


class LimitsAt(TypedDict):
    ledger: str
    at: datetime
    route: str | None
    run_limits: list[LimitPeriod]
    uncounted_runs: int
    damaged_runs: int
    budgets: list[BudgetDefinition]
    breaker: BreakerThen | None


def limits_at(store: Store, at: datetime, route: str | None = None) -> LimitsAt:
    """What runs had last recorded by `at`, and the budgets and the breaker as they then stood.

    `route` is a route, or the name of runs that had none.
    """
    until = at + timedelta.resolution
    periods, damaged_runs = LimitPeriods(MOST_SETS), 0
    for run in logged_runs(store, RunFilter(until=until)):
        if run.is_doubtful:
            damaged_runs += 1
        elif not (started := run.started).is_imported and (
            route is None or label(route) == (started.route or started.name)
        ):
            periods.add(run.id, started)

    shared = SharedLimits(Window(at, until), None, at)
    for record, _ in read_events(store, DEFINITIONS_STREAM):
        shared.note(record)
    if stream := shared.breaker_stream:
        for record, _ in read_events(store, stream):
            shared.note(record)
    is_open = any(not trip["closed"] or trip["closed"]["at"] > at for trip in shared.trips["rows"])
    breaker = shared.limits["breaker"]
    return {
        "ledger": store.location,
        "at": at,
        "route": route,
        "run_limits": sorted(periods.latest(), key=lambda row: row["route"] or row["names"][0]),
        "uncounted_runs": periods.uncounted_runs,
        "damaged_runs": damaged_runs,
        "budgets": shared.limits["budgets"],
        "breaker": {**breaker, "state": "open" if is_open else "closed"} if breaker else None,
    }
