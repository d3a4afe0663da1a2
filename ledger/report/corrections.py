"""The prices that were corrected after the fact."""

from ledger.queries.run.corrections import CorrectionRow, corrections
from ledger.report.audited_run import AuditedRun, RunReference
from ledger.report.capped_list import CappedList, Listing
from ledger.report.window import Window
from projections.events import CallRepriced


class RunCorrection(RunReference, CorrectionRow):
    """A correction of a run's own calls, so that a sub-run's is not listed twice."""


class CorrectionsSection(Listing[RunCorrection]):
    change_micros: int  # a cost that was unknown counts from zero


class Corrections:
    def __init__(self, window: Window, most_rows: int | None) -> None:
        self._window = window
        self._rows, self._change_micros = CappedList[RunCorrection](most_rows), 0

    def add(self, run: AuditedRun) -> None:
        own = [
            entry
            for entry in run.entries
            if isinstance(entry.event, CallRepriced) and self._window.holds(entry.event.at)
        ]
        for row in corrections(own):
            self._rows.add({**run.named, **row}, row["at"])
        self._change_micros += sum(e.change_micros for _, e in own if isinstance(e, CallRepriced))

    @property
    def section(self) -> CorrectionsSection:
        return {"change_micros": self._change_micros, **self._rows.listing}
