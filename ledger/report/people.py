"""Where people come in: approvals, the review of halts, and erasures."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from datetime import datetime

from ledger.queries.custody import describe_act
from ledger.queries.rows import JsonRow, ms_between
from ledger.report.audited_run import AuditedRun
from ledger.report.capped_list import CappedList
from projections import events as ev


class Approvals:
    def __init__(self, most_rows: int | None, now: datetime) -> None:
        self._most_rows, self._now = most_rows, now
        self._requests = CappedList(most_rows)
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
    def facts(self) -> JsonRow:
        deciders = CappedList(self._most_rows)
        for by, own in self._deciders.items():
            row = {name: own[name] for name in ("approved", "rejected", "skipped", "longest_ms")}
            mean_ms = own["waited_ms"] // own["decisions"]
            deciders.add({"by": by, **row, "mean_ms": mean_ms}, own["decisions"])
        decisions = dict(self._decisions.most_common())
        return {"decisions": decisions, "deciders": deciders.facts, **self._requests.facts}

    def _requests_of(self, run: AuditedRun) -> Iterable[JsonRow]:
        rows: dict[int, JsonRow] = {}
        finished = run.state.finished
        for _, event in run.entries:
            if isinstance(event, ev.ApprovalRequested):
                rows[event.approval] = run.named | {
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
                    row |= {"decision": event.decision, "by": by, "waited_ms": waited_ms}
                else:
                    row["grant_expired"] = True
        return rows.values()


class Halts:
    def __init__(self, most_rows: int | None) -> None:
        self._reasons: dict[str | None, Counter[str]] = defaultdict(Counter)
        self.unreviewed = CappedList(most_rows)

    def add(self, run: AuditedRun) -> None:
        if not run.is_halt:
            return
        is_reviewed = bool(run.custody.reviews)
        counts = {"halts": 1, "confirmed": int(run.is_confirmed), "reviewed": int(is_reviewed)}
        self._reasons[run.reason].update(counts)
        if not is_reviewed:
            at = stop.at if (stop := run.state.halt or run.state.finished) else run.state.now
            row = {"reason": run.reason, "at": at, "confirmed": run.is_confirmed}
            self.unreviewed.add(run.named | row, at)

    @property
    def by_reason(self) -> list[JsonRow]:
        rows: list[JsonRow] = [{"reason": reason, **sums} for reason, sums in self._reasons.items()]
        return sorted(rows, key=lambda row: (-row["halts"], str(row["reason"])))


class Erasures:
    def __init__(self, most_rows: int | None) -> None:
        self._erased, self._held_runs = CappedList(most_rows), 0

    def add(self, run: AuditedRun) -> None:
        self._held_runs += run.custody.hold is not None
        if erasure := describe_act(run.custody.erasure):
            self._erased.add(run.named | erasure, erasure["at"])

    @property
    def facts(self) -> JsonRow:
        return {"held_runs": self._held_runs, **self._erased.facts}
