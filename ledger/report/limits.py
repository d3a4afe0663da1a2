"""The limits that runs had, and the runs that lacked one on cost or time."""

from datetime import datetime
from typing import TypedDict

from ledger.report.audited_run import AuditedRun, Bound, RunReference
from ledger.report.capped_list import CappedList, Listing
from projections.limits import Limits

# An application may work out a new limit for every run.
MOST_SETS = 5_000
MOST_NAMES = 5


class LimitSet(TypedDict):
    route: str | None
    why: str | None
    limits: Limits
    names: list[str]
    has_more_names: bool
    runs: int
    first_at: datetime
    first_run_id: str
    first_owner: str
    last_at: datetime


class LimitSetsSection(Listing[LimitSet]):
    uncounted_runs: int


class LimitSets:
    """Collect each distinct set of run limits, with its route and why.

    Code sets them, so no event says who changed one: its first run and that run's process are all
    that the log knows.
    """

    def __init__(self, most_rows: int | None) -> None:
        self._most_rows = most_rows
        self._most_sets = most_rows and max(most_rows, MOST_SETS)
        self._sets: dict[tuple[str | None, ...], LimitSet] = {}
        self._uncounted_runs = 0

    def add(self, run: AuditedRun) -> None:
        started = run.state.started
        key = started.route, started.route_why, started.limits.model_dump_json()
        if key not in self._sets:
            if len(self._sets) == self._most_sets:
                self._uncounted_runs += 1
                return
            self._sets[key] = {
                "route": started.route,
                "why": started.route_why,
                "limits": started.limits,
                "names": [],
                "has_more_names": False,
                "runs": 0,
                "first_at": started.at,
                "first_run_id": run.id,
                "first_owner": started.owner,
                "last_at": started.at,
            }
        found = self._sets[key]
        found["runs"] += 1
        if started.name not in found["names"]:
            if len(found["names"]) < MOST_NAMES:
                found["names"].append(started.name)
            else:
                found["has_more_names"] = True
        found["last_at"] = max(found["last_at"], started.at)
        if started.at < found["first_at"]:
            found["first_at"], found["first_run_id"] = started.at, run.id
            found["first_owner"] = started.owner

    @property
    def section(self) -> LimitSetsSection:
        sets = CappedList[LimitSet](self._most_rows)
        for found in self._sets.values():
            sets.add(found, found["last_at"])
        return {**sets.listing, "uncounted_runs": self._uncounted_runs}


class UnlimitedRun(RunReference):
    started_at: datetime | None
    cost_limit: Bound | None
    time_limit: Bound | None
    cost_micros: int | None
    elapsed_ms: int | None


class UnlimitedSection(Listing[UnlimitedRun]):
    no_cost_limit: int
    no_time_limit: int
    neither: int


class Unlimited:
    """Collect the runs that had no limit on cost, or none on time."""

    def __init__(self, most_rows: int | None) -> None:
        self._runs = CappedList[UnlimitedRun](most_rows)
        self._no_cost = self._no_time = self._neither = 0

    def add(self, run: AuditedRun) -> None:
        no_cost, no_time = run.cost_limit is None, run.time_limit is None
        if not (no_cost or no_time):
            return
        self._no_cost += no_cost
        self._no_time += no_time
        self._neither += no_cost and no_time
        row: UnlimitedRun = {
            **run.named,
            "started_at": run.started_at,
            "cost_limit": run.cost_limit,
            "time_limit": run.time_limit,
            "cost_micros": run.figures["cost_micros"],
            "elapsed_ms": run.figures["elapsed_ms"],
        }
        self._runs.add(row, (no_cost, no_time, run.state.settled.cost_micros))

    @property
    def section(self) -> UnlimitedSection:
        return {
            "no_cost_limit": self._no_cost,
            "no_time_limit": self._no_time,
            "neither": self._neither,
            **self._runs.listing,
        }
