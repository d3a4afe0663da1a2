"""Where people come in: approvals, the review of halts, and erasures."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from datetime import datetime
from typing import Literal, TypedDict

from ledger.queries.custody import Act, describe_act
from ledger.queries.rows import ms_between
from ledger.report.audited_run import AuditedRun, RunReference
from ledger.report.capped_list import CappedList, Listing
from projections import events as ev


class ApprovalRow(RunReference):
    tool: str
    effect: ev.Effect
    requested_at: datetime
    decision: Literal["approved", "skipped", "rejected", "expired", "undecided", "waiting"]
    by: str | None
    waited_ms: int
    grant_expired: bool


class Decider(TypedDict):
    by: str
    approved: int
    rejected: int
    skipped: int
    longest_ms: int
    mean_ms: int


class ApprovalsSection(Listing[ApprovalRow]):
    decisions: dict[str, int]
    deciders: Listing[Decider]


class Approvals:
    def __init__(self, most_rows: int | None, now: datetime) -> None:
        self._most_rows, self._now = most_rows, now
        self._requests = CappedList[ApprovalRow](most_rows)
        self._decisions: Counter[str] = Counter()
        self._deciders: dict[str, Counter[str]] = defaultdict(Counter)

    def add(self, run: AuditedRun) -> None:
        for row in self._requests_of(run):
            self._requests.add(row, row["requested_at"])
            self._decisions[row["decision"]] += 1
            if row["by"] is not None:
                own = self._deciders[row["by"]]
                own.update({"decisions": 1, row["decision"]: 1, "waited_ms": row["waited_ms"]})
                own["longest_ms"] = max(own["longest_ms"], row["waited_ms"])

    @property
    def section(self) -> ApprovalsSection:
        deciders = CappedList[Decider](self._most_rows)
        for by, own in self._deciders.items():
            row: Decider = {
                "by": by,
                "approved": own["approved"],
                "rejected": own["rejected"],
                "skipped": own["skipped"],
                "longest_ms": own["longest_ms"],
                "mean_ms": own["waited_ms"] // own["decisions"],
            }
            deciders.add(row, own["decisions"])
        decisions = dict(self._decisions.most_common())
        return {"decisions": decisions, "deciders": deciders.listing, **self._requests.listing}

    def _requests_of(self, run: AuditedRun) -> Iterable[ApprovalRow]:
        rows: dict[int, ApprovalRow] = {}
        finished = run.state.finished
        for _, event in run.entries:
            if isinstance(event, ev.ApprovalRequested):
                rows[event.approval] = {
                    **run.named,
                    "tool": event.name,
                    "effect": event.effect,
                    "requested_at": event.at,
                    "decision": "undecided" if finished else "waiting",
                    "by": None,
                    "waited_ms": ms_between(event.at, finished.at if finished else self._now),
                    "grant_expired": False,
                }
            elif isinstance(event, ev.ApprovalDecided):
                row = rows[event.approval]
                if row["decision"] in ("undecided", "waiting"):
                    # Whoever came too late did not decide it.
                    by = None if event.decision == "expired" else event.by
                    waited_ms = ms_between(row["requested_at"], event.at)
                    row["decision"], row["by"], row["waited_ms"] = event.decision, by, waited_ms
                else:
                    row["grant_expired"] = True
        return rows.values()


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
        if not run.is_halt:
            return
        is_reviewed = bool(run.custody.reviews)
        counts = {"halts": 1, "confirmed": int(run.is_confirmed), "reviewed": int(is_reviewed)}
        self._reasons[run.reason].update(counts)
        if not is_reviewed:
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


class Erasure(RunReference, Act):
    """Who erased a run's content."""


class ErasuresSection(Listing[Erasure]):
    held_runs: int


class Erasures:
    def __init__(self, most_rows: int | None) -> None:
        self._erased, self._held_runs = CappedList[Erasure](most_rows), 0

    def add(self, run: AuditedRun) -> None:
        self._held_runs += run.custody.hold is not None
        if erasure := describe_act(run.custody.erasure):
            self._erased.add({**run.named, **erasure}, erasure["at"])

    @property
    def section(self) -> ErasuresSection:
        return {"held_runs": self._held_runs, **self._erased.listing}
