"""Erasures, holds, reviews, amendments and so on, each under the date on which it was done."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Literal, TypedDict

from ledger.queries.run.amendments import AmendmentRow, amendment_row
from ledger.report.audited_run import AuditedRun, RunReference
from ledger.report.capped_list import CappedList, Listing
from ledger.report.window import Window
from projections import custody
from projections import events as ev
from projections.actor import Actor
from projections.chain import Record, UnreadableEvent, decode
from projections.state import InconsistentLog


class RunAct(RunReference):
    at: datetime
    by: str | None
    actor: Actor | None
    reason: str | None  # None too where it is content, as a review's note is


class HoldAct(RunAct):
    act: Literal["held", "released"]
    matter: str


class AmendmentAct(RunReference, AmendmentRow):
    """An amendment or a reopening."""


class ErasuresSection(Listing[RunAct]):
    held_runs: int  # at the end of the window


class ActsSections(TypedDict):
    erasures: ErasuresSection
    note_erasures: Listing[RunAct]
    holds: Listing[HoldAct]
    reviews: Listing[RunAct]
    cancellations: Listing[RunAct]
    recoveries: Listing[RunAct]
    amendments: Listing[AmendmentAct]


class Acts:
    def __init__(self, window: Window, most_rows: int | None) -> None:
        self._window, self._held_runs = window, 0
        self._holds = CappedList[HoldAct](most_rows)
        self._amendments = CappedList[AmendmentAct](most_rows)
        kinds = custody.Erased, custody.NotesErased, custody.Reviewed, custody.Recovered
        self._lists = {
            kind.type: CappedList[RunAct](most_rows) for kind in (*kinds, ev.RunFinished)
        }

    def add(self, run: AuditedRun, custody_records: Sequence[Record]) -> None:
        finished = run.state.finished
        if finished and finished.reason == "operator_cancelled" and self._window.holds(finished.at):
            self._lists[finished.type].add(_row(run.named, finished, None), finished.at)
        for amended in run.state.amendments:
            if self._window.holds(at := amended.event.at):
                self._amendments.add({**run.named, **amendment_row(amended)}, at)
        self.add_custody(run.named, custody_records)

    def add_custody(self, run: RunReference, custody_records: Sequence[Record]) -> None:
        is_held = False
        for before, event, after in _changes(custody_records):
            if self._window.ends_after(event.at):
                is_held = bool(after.holds)
            if not self._window.holds(event.at):
                continue
            row = _row(run, event, getattr(event, "reason", None))
            if isinstance(event, custody.Held):
                self._holds.add({**row, "act": "held", "matter": event.name}, event.at)
            elif isinstance(event, custody.Released):
                (ended,) = (hold for hold in before.holds if hold not in after.holds)
                self._holds.add({**row, "act": "released", "matter": ended.name}, event.at)
            else:
                self._lists[event.type].add(row, event.at)
        self._held_runs += is_held

    @property
    def sections(self) -> ActsSections:
        lists = self._lists
        return {
            "erasures": {"held_runs": self._held_runs, **lists[custody.Erased.type].listing},
            "note_erasures": lists[custody.NotesErased.type].listing,
            "holds": self._holds.listing,
            "reviews": lists[custody.Reviewed.type].listing,
            "cancellations": lists[ev.RunFinished.type].listing,
            "recoveries": lists[custody.Recovered.type].listing,
            "amendments": self._amendments.listing,
        }


def may_have_acts(
    window: Window, records: Sequence[Record], custody_records: Sequence[Record]
) -> bool:
    """Whether a run that started outside the window is worth auditing for what people did in it."""
    is_held = False
    for _, event, after in _changes(custody_records):
        if window.holds(event.at):
            return True
        if window.ends_after(event.at):
            is_held = bool(after.holds)
    try:
        times = [decode(record).at for record in records if _may_be_act(record)]
    except UnreadableEvent:
        return True  # so that the audit reports it
    if is_held or not times:
        return is_held
    # A request that nobody answered stays open, and can expire at any later time.
    is_open = not any(record.type == ev.RunFinished.type for record in records)
    return window.overlaps(min(times), None if is_open else max(times))


def last_custody(records: Sequence[Record]) -> custody.Custody:
    """A run's custody after all of these events."""
    return [custody.Custody(), *(after for *_, after in _changes(records))][-1]


def _may_be_act(record: Record) -> bool:
    if record.type == ev.RunFinished.type:
        return b'"cancelled"' in record.data
    return str(record.type).startswith(
        ("approval.", ev.CallRepriced.type, ev.RunAmended.type, ev.RunReopened.type)
    )


def _changes(
    records: Sequence[Record],
) -> Iterator[tuple[custody.Custody, custody.CustodyEvent, custody.Custody]]:
    state = custody.Custody()
    for record in records:
        with suppress(UnreadableEvent, InconsistentLog):  # the audit reports these
            if isinstance(event := decode(record), custody.CustodyEvent):
                before, state = state, state.after(event)
                yield before, event, state


def _row(
    run: RunReference, event: custody.CustodyEvent | ev.RunFinished, reason: str | None
) -> RunAct:
    return {**run, "by": event.by, "at": event.at, "reason": reason, "actor": event.actor}
