"""One run as the report's sections meet it: audited, with its calls and its custody."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from typing import Literal, NamedTuple, TypedDict

from ledger.log.past_streams import PastStreams
from ledger.log.store import Store
from ledger.queries.expired import current_status
from ledger.queries.run.calls import ModelCallFigures, model_calls
from ledger.queries.run.history import read_history
from projections import events as ev
from projections.audit.findings import RunAudit
from projections.calls import Entry, ToolCall, pair_calls
from projections.chain import Record, decode
from projections.custody import Custody
from projections.figures import RunFigures, run_figures
from projections.imported import ImportedFigures, ImportedRun
from projections.limits import Limits
from projections.run_state import RunState
from projections.shared.audit import UnreadableStream

# The audit's state has the rest, and decoding is the larger part of the work.
_NEEDED_TYPES = ("model.", "call.", "approval.", "import.", ev.RunAmended.type, ev.RunReopened.type)


Bound = Literal["own", "ancestor", "budget"]  # whose limit bound a run


class RunReference(TypedDict):
    run_id: str
    name: str


class AuditedRun(NamedTuple):
    id: str
    state: RunState
    status: str
    entries: list[Entry]  # at least its model calls, approvals and imported steps
    calls: list[ModelCallFigures]
    paid_tools: list[ToolCall]
    imported: ImportedRun | None
    figures: RunFigures | ImportedFigures
    started_at: datetime | None  # by its source, for an imported run
    cost_limit: Bound | None
    time_limit: Bound | None
    is_halt: bool
    is_confirmed: bool
    custody: Custody

    @property
    def named(self) -> RunReference:
        return {"run_id": self.id, "name": self.state.started.name}

    @property
    def reason(self) -> str | None:
        if self.imported is not None:
            return self.imported.ending.stop_reason if self.imported.ending else None
        finished = self.state.finished
        return self.state.stop_reason or (finished.reason if finished else None)


def audited_run(
    store: Store,
    streams: PastStreams,
    audit: RunAudit,
    records: Sequence[Record],
    custody: Custody,
    *,
    is_halt: bool,
) -> AuditedRun | None:
    """Gather what the sections need. None for a run whose first event is gone or unreadable."""
    if (state := audit.state) is None:
        return None
    if audit.findings:
        history = read_history(store, audit.run_id)  # which leaves out what cannot be folded
        state, entries = history.state, history.entries
    else:
        pays = any(r.type.startswith("tool.") and b'_micros"' in r.data for r in records)
        types = (*_NEEDED_TYPES, "tool.") if pays else _NEEDED_TYPES
        needed = ((r.version, decode(r)) for r in records if r.type.startswith(types))
        entries = [Entry(version, event) for version, event in needed if ev.is_run_event(event)]
    started = state.started
    imported = None
    figures: RunFigures | ImportedFigures = run_figures(state)
    started_at: datetime | None = started.at
    if started.source is not None:
        imported = ImportedRun.of(event for _, event in entries)
        totals = imported.totals(started.source)
        figures, started_at = totals.figures, totals.started_at
    return AuditedRun(
        audit.run_id,
        state,
        current_status(store, audit.run_id, state),
        entries,
        model_calls(entries, started.limits),
        [tool for tool in pair_calls(entries).tools.values() if tool.bill],
        imported,
        figures,
        started_at,
        *_bounds(state, streams),
        is_halt,
        not audit.findings,
        custody,
    )


def _bounds(state: RunState, streams: PastStreams) -> tuple[Bound | None, Bound | None]:
    started = state.started
    nearest_first: list[tuple[Bound, Limits]] = [("own", state.limits)]
    for ancestor in started.ancestors:
        with suppress(UnreadableStream):  # the audit reports it
            nearest_first.append(("ancestor", streams.run(ancestor, 1).limits))
    # A limit that is only observed bounds nothing.
    nearest_first = [(whose, limits) for whose, limits in nearest_first if limits.enforce]
    costs = [whose for whose, limits in nearest_first if limits.max_cost]
    if any(budget.max_cost and budget.enforce for budget in started.budgets.values()):
        costs.append("budget")
    times = (whose for whose, its in nearest_first if its.max_active_time or its.max_elapsed_time)
    return next(iter(costs), None), next(times, None)
