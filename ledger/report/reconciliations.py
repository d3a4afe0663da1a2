"""The report's comparisons with providers' bills, and the days that none of them covers."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from datetime import date, datetime, tzinfo
from typing import Any, TypedDict

from ledger.queries.selection import RunFilter
from ledger.report.audited_run import AuditedRun
from ledger.report.capped_list import CappedList, Listing
from projections.calls import pair_calls
from projections.chain import Record, UnreadableEvent, decode
from projections.reconciliation.events import Reconciled


class UnreconciledDay(TypedDict):
    day: date
    calls: int
    models: list[str]


class ReconciliationsSection(TypedDict):
    checks: Listing[dict[str, Any]]  # each has the fields of its event
    unreconciled_days: Listing[UnreconciledDay]


class Reconciliations:
    def __init__(
        self, records: Iterable[Record], selection: RunFilter, most_rows: int | None, zone: tzinfo
    ) -> None:
        self._zone = zone
        self._selection, self._most_rows = selection, most_rows
        self._events: list[Reconciled] = []
        self._unreconciled = defaultdict[date, Counter[str]](Counter)
        for record in records:
            with suppress(UnreadableEvent):  # the audit reports it
                if isinstance(event := decode(record), Reconciled):
                    self._events.append(event)

    def add(self, run: AuditedRun) -> None:
        for call in pair_calls(run.entries).models.values():
            at, model = call.dispatched.at, call.dispatched.request.model
            was_refused = call.outcome is not None and call.outcome.charge.basis == "refused"
            if not was_refused and not any(_covers(each, at, model) for each in self._events):
                self._unreconciled[at.astimezone(self._zone).date()][model] += 1

    @property
    def section(self) -> ReconciliationsSection:
        checks = CappedList[dict[str, Any]](self._most_rows)
        for event in filter(self._is_in_window, self._events):
            checks.add(event.model_dump(exclude={"saw"}))
        days = CappedList[UnreconciledDay](self._most_rows)
        for day, calls in self._unreconciled.items():
            days.add({"day": day, "calls": calls.total(), "models": sorted(calls)}, day.toordinal())
        return {"checks": checks.listing, "unreconciled_days": days.listing}

    def _is_in_window(self, event: Reconciled) -> bool:
        since, until = self._selection.since, self._selection.until
        return any(
            (since is None or since < end) and (until is None or start < until)
            for start, end in event.periods or [(event.at, event.at)]
        )


def _covers(event: Reconciled, at: datetime, model: str) -> bool:
    """Whether a call was compared. The log does not say which runs a filter chose."""
    return (
        not event.run_filters
        and at <= event.at
        and model in event.models
        and any(start <= at < end for start, end in event.periods)
    )
