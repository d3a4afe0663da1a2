"""Advise in two passes over the log: measure each kind of work, then try its limits on it."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple, TypedDict

from ledger.log.store import Store
from ledger.queries.progress import Advance, Progress, no_progress
from ledger.queries.selection import RunFilter
from ledger.queries.whatif import RunReader, Tried, try_run
from projections import events as ev
from projections.advice import ProposedLimit, Targets, Workload, advise
from projections.limits import Limits
from projections.measures import measure
from projections.whatif.totals import WhatIfSummary, WhatIfTotals


class AdviceSummary(TypedDict):
    route: str
    runs: int
    why: str
    limits: dict[str, int | str]
    reasons: dict[str, str]  # for each limit, why it has that value
    left_out: dict[str, str]  # for each other limit, why it has none
    whatif: WhatIfSummary | None


class Advice(NamedTuple):
    name: str
    is_route: bool  # or else the name of runs that have none
    runs: int
    why: str
    proposals: list[ProposedLimit]
    trial: WhatIfTotals

    @property
    def limits(self) -> dict[str, int | str]:
        return {limit: value for limit, value, _ in self.proposals if value is not None}

    def summary(self) -> AdviceSummary:
        return {
            "route": self.name,
            "runs": self.runs,
            "why": self.why,
            "limits": self.limits,
            "reasons": {p.limit: p.reason for p in self.proposals if p.value is not None},
            "left_out": {p.limit: p.reason for p in self.proposals if p.value is None},
            "whatif": self.trial.summary() if self.proposals else None,
        }


class AdviceResult(TypedDict):
    routes: list[AdviceSummary]
    damaged: dict[str, str]  # the cause, by run


class LedgerAdvice(NamedTuple):
    routes: list[Advice]
    damaged: dict[str, str]

    def result(self) -> AdviceResult:
        return {"routes": [each.summary() for each in self.routes], "damaged": self.damaged}


def advise_limits(
    store: Store, selection: RunFilter, targets: Targets, progress: Progress = no_progress
) -> LedgerAdvice:
    """Propose limits for each route, the busiest first. A damaged run is passed over."""
    reader = RunReader(store, (), selection)

    def count_both_passes() -> int | None:
        runs = reader.count()
        return None if runs is None else 2 * runs

    with progress(count_both_passes) as advance:
        return LedgerAdvice(_advise_all(reader, targets, advance), reader.damaged)


def _advise_all(reader: RunReader, targets: Targets, advance: Advance) -> list[Advice]:
    workloads: defaultdict[str, Workload] = defaultdict(Workload)
    for _, (started, measures) in reader.each(lambda s, rest: (s, measure(s, rest)), advance):
        work = workloads[_kind(started)]
        work.is_route |= started.route is not None
        work.add(measures)
    advice = {
        name: Advice(name, work.is_route, work.runs, *advise(work, targets), WhatIfTotals())
        for name, work in workloads.items()
    }
    changes = {name: [Limits(**each.limits)] for name, each in advice.items() if each.proposals}

    def try_advice(started: ev.RunStarted, events: Iterator[ev.Event]) -> Tried:
        change = changes.get(_kind(started))
        return try_run(change, started, events) if change else Tried(started, [])

    for _, (started, results, _) in reader.each(try_advice, advance) if changes else ():
        for result in results:
            advice[_kind(started)].trial.add(result)
    return sorted(advice.values(), key=lambda each: (-each.runs, each.name))


def _kind(started: ev.RunStarted) -> str:
    return started.name if started.route is None else started.route
