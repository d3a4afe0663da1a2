"""Advise in two passes over the log: measure each kind of work, then try its limits on it."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ledger.queries.whatif import RunReader, Tried, try_run
from projections import events as ev
from projections.advice import ProposedLimit, Targets, Workload, advise
from projections.limits import Limits
from projections.measures import measure
from projections.whatif_totals import WhatIfTotals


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


def advise_all(reader: RunReader, targets: Targets, advance: Callable[[int], None]) -> list[Advice]:
    """The busiest first."""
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
