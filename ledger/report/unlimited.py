"""The runs that lacked a limit on cost or time, and those outside shared budgets."""

from datetime import datetime

from ledger.report.audited_run import AuditedRun, Bound, RunReference
from ledger.report.capped_list import CappedList, Listing


class UnlimitedRun(RunReference):
    started_at: datetime | None
    cost_limit: Bound | None
    time_limit: Bound | None
    cost_micros: int | None
    elapsed_ms: int | None


class OutsideRun(RunReference):
    started_at: datetime | None
    cost_micros: int | None


def outside_run(run: AuditedRun) -> OutsideRun:
    return {**run.named, "started_at": run.started_at, "cost_micros": run.figures["cost_micros"]}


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
