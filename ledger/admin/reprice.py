"""Give settled calls another price, by appending corrections.

The read models choose the calls, and every figure comes from the log. A correction is worked out
against the very version of the run that it is appended to, so repeating the command, or running
two at once, corrects nothing twice.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime
from functools import partial
from typing import NamedTuple, TypedDict

from ledger.admin.budgets import correct_openings
from ledger.admin.custody import Attribution, attribute
from ledger.context import LedgerContext
from ledger.errors import LedgerError
from ledger.gate.draft import Draft
from ledger.gate.writer import RunWriter
from ledger.log.batches import in_groups
from ledger.log.imported_rows import IMPORT_LOCK
from ledger.log.rebuild import derive_rows
from ledger.log.store import Store
from ledger.log.streams import read_events
from ledger.prices import own_rates
from ledger.queries.progress import Progress, no_progress
from ledger.queries.selection import PAID_TOOLS, RunFilter, for_each
from projections.chain import Head, encode
from projections.corrections import CorrectableCalls, Obstacle
from projections.events import CallRepriced
from projections.figures import total_if_known
from projections.model_names import is_same_model
from projections.money import Price, Rates
from projections.run_state import RunState
from projections.state import InconsistentLog
from projections.tool_charges import as_rates
from projections.values import label

# Every run that shares a budget waits while a batch is committed, so batches are small.
BATCH_CALLS = 25


class RepricedRun(TypedDict):
    id: str
    name: str
    calls: int
    unpriced_calls: int  # those of them that had no price
    was_micros: int | None
    cost_micros: int


class Repriced(TypedDict):
    preview: bool
    model: str
    price: Rates
    by: str
    note: str | None
    calls: int
    unpriced_calls: int
    was_micros: int | None
    cost_micros: int
    unchanged_calls: int
    left_alone: dict[Obstacle, int]
    other_models: list[str]  # which served the calls that were left for that cause
    runs: list[RepricedRun]
    failures: dict[str, str]  # the cause, by run


class _PriceChange(NamedTuple):
    model: str
    price: Rates
    who: Attribution
    at: datetime
    is_tool: bool


def reprice(
    context: LedgerContext,
    model: str,
    price: Price | int,
    selection: RunFilter,
    *,
    by: str,
    note: str | None,
    preview: bool,
    progress: Progress = no_progress,
) -> Repriced:
    """Correct the calls of `model`. The time filters select calls, and the others select runs.

    For a tool, `model` is "tool:NAME" and `price` is micro-dollars a call.
    """
    store, selection = context.store, selection._replace(model=(model,))
    is_tool = isinstance(price, int)
    calls = PAID_TOOLS if is_tool else "model_calls"
    rates = as_rates(price) if isinstance(price, int) else own_rates(price, 0, ["cache_write_1h"])
    run_ids = _runs_with_calls(store, calls, selection)
    who = attribute(store, run_ids, by, note)
    change = _PriceChange(label(model), rates, who, context.now(), is_tool)
    runs: list[RepricedRun] = []
    passed_over: Counter[Obstacle | None] = Counter()
    other_models: set[str] = set()

    def correct(run_id: str) -> None:
        run = _RunCorrector(context, run_id, change)
        due = []
        for number in _calls_of(store, calls, run_id, selection):
            if isinstance(found := run.consider(number), CallRepriced):
                due.append(found)
                continue
            passed_over[found] += 1
            if found == "other_model":
                other_models.update(filter(None, run.calls.models_of(number)[1:]))
        done = due if preview else []
        try:
            if due and not preview:
                for written in run.write([event.call for event in due]):
                    done += written
        finally:  # a failure does not take back the batches before it
            if done:
                runs.append(_describe(run_id, run.state, done))

    with progress(lambda: len(run_ids)) as advance:
        failures = for_each(run_ids, correct, advance).failures
    if not preview:
        correct_openings(context, who.by)
    return {
        "preview": preview,
        "model": change.model,
        "price": change.price,
        "by": who.by,
        "note": who.reason,
        "calls": sum(run["calls"] for run in runs),
        "unpriced_calls": sum(run["unpriced_calls"] for run in runs),
        "was_micros": total_if_known(run["was_micros"] for run in runs),
        "cost_micros": sum(run["cost_micros"] for run in runs),
        "unchanged_calls": passed_over[None],
        "left_alone": {cause: count for cause, count in passed_over.items() if cause},
        "other_models": sorted(other_models),
        "runs": runs,
        "failures": failures,
    }


class _RunCorrector:
    """Works out and writes the corrections of one run."""

    def __init__(self, context: LedgerContext, run_id: str, change: _PriceChange) -> None:
        self._store, self._run_id, self._change = context.store, run_id, change
        self._writer, self._head = RunWriter.load(context, run_id), Head()
        self.state = self._writer.state
        self.calls = CorrectableCalls(self.state.started.limits)
        self._read(self.state.version)

    def consider(self, number: int) -> CallRepriced | Obstacle | None:
        """A call's correction, or why it cannot have one. None if its cost is already right."""
        model, price, who, at, is_tool = self._change
        asked, served = (None, None) if is_tool else self.calls.models_of(number)
        is_substitute = served and served != model and not is_same_model(served, asked or "")
        # Rules 1 charged every call as asked, so there it shows nothing.
        if is_substitute and (
            self.state.started.rules < 2 or not self.calls.was_charged_as_asked(number)
        ):
            return "other_model"
        found = self.calls.repricing(number, model, price, is_tool=is_tool)
        if isinstance(found, str):
            return found
        if found.was_micros == found.cost_micros:
            return None
        return CallRepriced(
            at=at,
            call=number,
            tool=is_tool,
            model=model,
            price=price,
            by=who.by,
            actor=who.actor,
            note=who.reason,
            **found._asdict(),
        )

    def write(self, numbers: Sequence[int]) -> Iterator[list[CallRepriced]]:
        """Correct those of these calls that still need it. Yield each batch once it is stored."""
        if self.state.started.is_imported:
            yield self._store.transact([IMPORT_LOCK], partial(self._append_to_import, numbers))
            return
        for batch in in_groups(numbers, BATCH_CALLS):
            yield self._writer.commit(partial(self._draft, batch))

    def _draft(self, numbers: Sequence[int], draft: Draft) -> list[CallRepriced]:
        self._read(draft.head.version)
        due = self._due(numbers)
        for event in due:
            draft.add(event)
        return due

    def _append_to_import(self, numbers: Sequence[int]) -> list[CallRepriced]:
        self._read(None)
        head, due = self._head, self._due(numbers)
        for event in due:
            self._store.append([record := encode(self._run_id, head, event)], [])
            head = record.head
        try:
            self._store.execute(derive_rows(self._store, self._run_id))
        except InconsistentLog as error:
            raise LedgerError(f"{error}; see: haltledger audit {self._run_id}") from None
        return due

    def _due(self, numbers: Sequence[int]) -> list[CallRepriced]:
        return [found for found in map(self.consider, numbers) if isinstance(found, CallRepriced)]

    def _read(self, up_to: int | None) -> None:
        if up_to == self._head.version:
            return
        for record, event in read_events(self._store, self._run_id, self._head):
            self.calls.take(record.version, event)
            self._head = record.head
            if record.version == up_to:
                return


def _runs_with_calls(store: Store, calls: str, selection: RunFilter) -> list[str]:
    of_calls, call_values = selection.where_calls()
    of_runs, run_values = selection.of_runs.where(store)
    sql = (
        f"SELECT id FROM runs WHERE {of_runs} "
        f"AND id IN (SELECT run_id FROM {calls} WHERE {of_calls}) ORDER BY id"
    )
    return [run_id for (run_id,) in store.select(sql, [*run_values, *call_values])]


def _calls_of(store: Store, calls: str, run_id: str, selection: RunFilter) -> list[int]:
    condition, values = selection.where_calls()
    sql = f"SELECT call FROM {calls} WHERE run_id = ? AND {condition} ORDER BY call"
    return [number for (number,) in store.select(sql, [run_id, *values])]


def _describe(run_id: str, state: RunState, events: Sequence[CallRepriced]) -> RepricedRun:
    return {
        "id": run_id,
        "name": state.started.name,
        "calls": len(events),
        "unpriced_calls": sum(event.was_micros is None for event in events),
        "was_micros": total_if_known(event.was_micros for event in events),
        "cost_micros": sum(event.cost_micros for event in events),
    }
