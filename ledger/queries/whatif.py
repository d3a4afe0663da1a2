"""Try other limits on recorded runs. The log is read once, one run at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from functools import partial
from typing import NamedTuple, TypedDict, TypeVar

from ledger.config import Layer, merged
from ledger.log.store import Store
from ledger.log.streams import is_run
from ledger.queries.progress import Advance, Progress, no_progress
from ledger.queries.run_ids import resolve_runs
from ledger.queries.selection import RunFilter, read_chosen
from projections import events as ev
from projections.chain import Head, Record, UnreadableEvent, decode
from projections.limits import Limits
from projections.rules import RULES_VERSION
from projections.state import InconsistentLog
from projections.whatif.prices import at_corrected_prices
from projections.whatif.totals import WhatIfSummary, WhatIfTotals
from projections.whatif.trial import Trial, WhatIf

T = TypeVar("T")


class Tried(NamedTuple):
    started: ev.RunStarted
    results: list[WhatIf]  # one for each set of changes
    tools: Set[str] = frozenset()  # the names of those that it called


class RunReader:
    """The named runs that pass the filters. With no filter, no read model is touched."""

    def __init__(self, store: Store, names: Sequence[str], selection: RunFilter) -> None:
        self._store, self._selection = store, selection
        self._named = resolve_runs(store, names)
        self.damaged: dict[str, str] = {}  # the cause, by run

    def count(self) -> int | None:
        """How many runs there are, for a progress bar. None where counting would be slow."""
        if not self._selection.is_everything:
            return None
        sql = "SELECT COUNT(*) FROM events WHERE originator_version = 1 AND topic = ?"
        return len(self._named) or int(self._store.select(sql, (ev.RunStarted.type,))[0][0])

    def each(
        self,
        read: Callable[[ev.RunStarted, Iterator[ev.Event]], T],
        advance: Advance,
    ) -> Iterator[tuple[str, T]]:
        """What `read` makes of each run. A damaged one is noted, and passed over."""
        for stream, records in read_chosen(self._store, self._named, self._selection):
            if not is_run(run_id := str(stream)):
                continue
            events = _verified(records)
            try:
                started = next(events, None)
                if not isinstance(started, ev.RunStarted):
                    raise InconsistentLog("it does not begin with run.started")
                if not 1 <= started.rules <= RULES_VERSION:
                    raise UnreadableEvent(f"it was decided by version {started.rules} of the rules")
                result = read(started, events)
            except (InconsistentLog, UnreadableEvent) as error:
                self.damaged[run_id] = f"{error}; see: haltledger audit"
            else:
                yield run_id, result
            advance(1)


class WhatIfRow(TypedDict):
    """A run, and the fields of its `WhatIf`."""

    id: str
    name: str
    source_id: str | None
    verdict: str
    reason: str | None
    steps_run: int
    steps_saved: int | None
    tokens_saved: int | None
    cost_saved_micros: int | None
    succeeded: bool | None
    detail: str | None
    notes: list[str]


class WhatIfResult(TypedDict):
    """All of the answer to one set of changes but its runs."""

    totals: WhatIfSummary
    damaged: dict[str, str]


class SweptValue(TypedDict):
    value: str  # as it was typed


class SweepRow(SweptValue, WhatIfSummary):
    """The totals under one value of the field that is compared."""


class SweepResult(TypedDict):
    field: str
    sweep: list[SweepRow]
    damaged: dict[str, str]


class WhatIfAnswer(NamedTuple):
    """The runs are tried as `runs` is read. The rest is complete once that has run out."""

    runs: Iterator[WhatIfRow]  # under the first set of changes
    totals: list[WhatIfTotals]  # one for each set of changes
    tools_called: set[str]
    damaged: dict[str, str]  # the cause, by run

    def result(self) -> WhatIfResult:
        return {"totals": self.totals[0].summary(), "damaged": self.damaged}

    def sweep(self, field: str, values: Sequence[str]) -> SweepResult:
        """The answer where each set of changes gives `field` one of `values`."""
        pairs = zip(values, self.totals, strict=True)
        rows: list[SweepRow] = [{"value": value, **totals.summary()} for value, totals in pairs]
        return {"field": field, "sweep": rows, "damaged": self.damaged}


def what_if(
    store: Store,
    names: Sequence[str],
    selection: RunFilter,
    changes: Sequence[Limits],
    progress: Progress = no_progress,
    rules: int | None = None,
) -> WhatIfAnswer:
    """Try each set of changes on the chosen runs, with streaks counted by `rules` if given."""
    reader = RunReader(store, names, selection)
    all_totals, tools_called = [WhatIfTotals() for _ in changes], set[str]()

    def rows() -> Iterator[WhatIfRow]:
        with progress(reader.count) as advance:
            for run_id, tried in reader.each(partial(try_run, changes, rules=rules), advance):
                tools_called.update(tried.tools)
                for totals, result in zip(all_totals, tried.results, strict=True):
                    totals.add(result)
                yield _row(run_id, tried.started, tried.results[0])

    return WhatIfAnswer(rows(), all_totals, tools_called, reader.damaged)


def _row(run_id: str, started: ev.RunStarted, result: WhatIf) -> WhatIfRow:
    return {
        "id": run_id,
        "name": started.name,
        "source_id": started.source.id if started.source else None,
        "verdict": result.verdict,
        "reason": result.reason,
        "steps_run": result.steps_run,
        "steps_saved": result.steps_saved,
        "tokens_saved": result.tokens_saved,
        "cost_saved_micros": result.cost_saved_micros,
        "succeeded": result.succeeded,
        "detail": result.detail,
        "notes": list(result.notes),
    }


def try_run(
    changes: Sequence[Limits],
    started: ev.RunStarted,
    events: Iterable[ev.Event],
    rules: int | None = None,
) -> Tried:
    """Try one run. Each of `changes` overrides only those of its own limits that it sets."""
    own = Layer("run", started.limits)
    trials = [
        Trial(
            started,
            merged([own, Layer("change", change)])[0],
            change.model_fields_set,
            rules,
            change=change,
        )
        for change in changes
    ]
    tools = set()
    if not started.is_imported and any("max_cost" in change.model_fields_set for change in changes):
        events = at_corrected_prices(list(events))
    for event in events:
        if isinstance(event, ev.ToolStarted | ev.ChildToolStarted):
            tools.add(event.name)
        elif isinstance(event, ev.StepImported):
            tools.update(tool.name for tool in event.tools)
        for trial in trials:
            trial.take(event)
    return Tried(started, [trial.finish() for trial in trials], tools)


def _verified(records: Iterable[Record]) -> Iterator[ev.Event]:
    head = Head()
    for record in records:
        if not record.follows(head):
            raise InconsistentLog(f"its hash chain breaks at event {record.version}")
        head = record.head
        yield decode(record)
