"""An imported run's stream and its rows, a step at a time, so that memory stays flat."""

from collections.abc import Iterator
from datetime import datetime

from ledger.log.statements import RowChanges, sql_time
from ledger.log.store import Store
from ledger.log.streams import read_events
from projections import events as ev
from projections.imported import (
    ImportedTotals,
    first_and_last_time,
    outcome_of,
    repriced,
    steps_with,
)
from projections.state import InconsistentLog, apply, fold

# One import runs at a time, so that two of them cannot each count a reply that their runs share.
IMPORT_LOCK = "import:"


class StoredImport:
    """An imported run as it stood when this was made. Only corrections are held in memory."""

    def __init__(self, store: Store, run_id: str) -> None:
        self._store, self.run_id = store, run_id
        self._corrections: dict[int, list[ev.StepImported]] = {}
        self._prices: dict[int, ev.CallRepriced] = {}
        self.steps = 0
        self.ending: ev.EndImported | None = None
        entries = read_events(store, run_id)
        record, first = next(entries)
        state = fold([first])
        if state.started.source is None:
            raise InconsistentLog(f"run {run_id} was not imported")
        self.started, self.source, self.head = state.started, state.started.source, record.head
        for record, event in entries:
            apply(state, event)
            self.head = record.head
            if isinstance(event, ev.EndImported):
                self.ending = event
            elif isinstance(event, ev.CallRepriced):
                self._prices[event.call] = event
            elif isinstance(event, ev.StepImported):
                if event.step <= self.steps:
                    self._corrections.setdefault(event.step, []).append(event)
                self.steps = steps_with(self.steps, event)

    def versions(self) -> Iterator[list[ev.StepImported]]:
        """For each step, all that was recorded for it. The last one stands."""
        number = 1
        for _, event in read_events(self._store, self.run_id):
            if isinstance(event, ev.StepImported) and event.step == number <= self.steps:
                *earlier, last = [event, *self._corrections.get(number, [])]
                yield [*earlier, repriced(last, self._prices.get(number))]
                number += 1


def add_steps(run_rows: RowChanges, run: StoredImport) -> Iterator[RowChanges]:
    """Yield the rows of each step, and then complete the run's own row in `run_rows`."""
    totals = ImportedTotals.of(run.source)
    for *_, step in run.versions():
        yield _step_rows(run, step, totals.tool_calls)
        totals = totals.after(step)
    run_rows.update(
        "run_rows",
        {"id": run.run_id},
        status="imported",
        reason=run.ending and run.ending.stop_reason,
        source_id=run.source.id,
        events=run.head.version,
        last_event_at=totals.finished_at and sql_time(totals.finished_at),
        **_times(totals.started_at, totals.finished_at),
        **totals.figures,
    )


def _step_rows(run: StoredImport, step: ev.StepImported, earlier_tools: int) -> RowChanges:
    rows, run_id = RowChanges(), run.run_id
    rows.insert(
        "steps", {"run_id": run_id, "step": step.step}, **_times(*first_and_last_time(step))
    )
    is_reported = (step.input_tokens, step.output_tokens, step.cost_micros) != (None, None, None)
    rows.insert(
        "model_calls",
        {"run_id": run_id, "call": step.step},
        step=step.step,
        attempt=1,
        model=step.model,
        request_id=step.request_id,
        outcome="answered",
        basis="reported" if is_reported else None,
        input_tokens=step.input_tokens,
        cached_input_tokens=step.cached_input_tokens,
        cache_write_tokens=step.cache_write_tokens,
        output_tokens=step.output_tokens,
        cost_micros=step.cost_micros,
        **_times(step.started_at, step.finished_at),
    )
    for call, tool in enumerate(step.tools, start=earlier_tools + 1):
        rows.insert(
            "tool_calls",
            {"run_id": run_id, "call": call},
            step=step.step,
            name=tool.name,
            observed=True,
            outcome=outcome_of(tool, run.source),
            **_times(tool.started_at, tool.finished_at),
        )
    return rows


def _times(start: datetime | None, end: datetime | None) -> dict[str, object]:
    return {"started_at": start and sql_time(start), "finished_at": end and sql_time(end)}
