"""The halts by reason, and those that nobody has reviewed."""

from collections import Counter, defaultdict
from datetime import datetime
from typing import TypedDict

from ledger.report.audited_run import AuditedRun, RunReference
from ledger.report.capped_list import CappedList
from projections.custody import is_reviewed


class HaltCount(TypedDict):
    reason: str | None
    halts: int
    confirmed: int
    reviewed: int


class UnreviewedHalt(RunReference):
    reason: str | None
    at: datetime
    confirmed: bool


class Halts:
    def __init__(self, most_rows: int | None) -> None:
        self._reasons: dict[str | None, Counter[str]] = defaultdict(Counter)
        self.unreviewed = CappedList[UnreviewedHalt](most_rows)

    def add(self, run: AuditedRun) -> None:
        for reason, count in run.state.halted_turns.items():
            self._reasons[reason].update(halts=count, confirmed=count if run.is_confirmed else 0)
        for ending in run.state.lifted_halts:  # whoever lifted it has looked at it
            self._reasons[ending.reason].update(
                halts=1, confirmed=int(run.is_confirmed), reviewed=1
            )
        if not run.is_halt:
            return
        has_review = is_reviewed(run.state, run.custody)
        counts = {"halts": 1, "confirmed": int(run.is_confirmed), "reviewed": int(has_review)}
        self._reasons[run.reason].update(counts)
        if not has_review:
            at = stop.at if (stop := run.state.halt or run.state.finished) else run.state.now
            row: UnreviewedHalt = {
                **run.named,
                "reason": run.reason,
                "at": at,
                "confirmed": run.is_confirmed,
            }
            self.unreviewed.add(row, at)

    @property
    def by_reason(self) -> list[HaltCount]:
        rows: list[HaltCount] = [
            {
                "reason": reason,
                "halts": sums["halts"],
                "confirmed": sums["confirmed"],
                "reviewed": sums["reviewed"],
            }
            for reason, sums in self._reasons.items()
        ]
        return sorted(rows, key=lambda row: (-row["halts"], str(row["reason"])))
