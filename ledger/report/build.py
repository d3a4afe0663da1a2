"""The report, in one pass over the log. Read models only choose the runs that filters ask for."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, replace
from datetime import datetime

from ledger.evidence.verify_ledger import Verification
from ledger.log.store import Store
from ledger.log.stream_cache import StreamReader
from ledger.log.streams import is_run, read_stream, read_streams
from ledger.queries.audit import AuditTotals, audit_records
from ledger.queries.custody import read_custody
from ledger.queries.rows import JsonRow
from ledger.queries.selection import RunFilter
from ledger.report.audited_run import AuditedRun, audited_run
from ledger.report.budgets import SharedLimits
from ledger.report.capped_list import CappedList
from ledger.report.limits import LimitSets, Unlimited
from ledger.report.people import Approvals, Erasures, Halts
from ledger.report.spend import Spend
from projections.audit import BEYOND_AUDIT, RunAudit
from projections.chain import Record
from projections.custody import custody_stream
from projections.shared.definitions import DEFINITIONS_STREAM

_FIGURES = (
    "steps", "model_calls", "tool_calls", "cost_micros", "reported_micros", "estimated_micros",
    "held_micros", "unpriced_calls",
)  # fmt: skip
RUN_COLUMNS = (
    "run_id", "name", "verdict", "findings", "status", "reason", "is_halt", "reviewed", "erased",
    "started_at", "route", "cost_limit", "time_limit", *_FIGURES, "overruns", "approvals",
)  # fmt: skip


class Report:
    """Go through `read`, and then take `facts`. Each list keeps `most_rows`, or with None all."""

    def __init__(
        self,
        store: Store,
        selection: RunFilter,
        most_rows: int | None,
        now: datetime,
        verification: Verification | None,
    ) -> None:
        self._store, self._selection, self._now = store, selection, now
        self._streams, self._verification = StreamReader(store), verification
        self._breaches, self._breaches_by_run = CappedList(most_rows), Counter[str | None]()
        for breach in verification.findings if verification else ():
            self._breaches.add(breach._asdict(), -self._breaches.count)
            self._breaches_by_run[breach.run_id] += 1
        self._tally = AuditTotals(filtered=not selection.is_everything)
        self._findings, self._statuses = CappedList(most_rows), Counter[str]()
        self._shared = SharedLimits(selection, most_rows, now)
        self._limit_sets, self._unlimited = LimitSets(most_rows), Unlimited(most_rows)
        self._halts, self._spend = Halts(most_rows), Spend(most_rows)
        self._approvals, self._erasures = Approvals(most_rows, now), Erasures(most_rows)

    def read(self, advance: Callable[[int], object]) -> Iterator[JsonRow]:
        """Yield the `RUN_COLUMNS` of each run, as it is audited."""
        for stream, records in self._chosen_streams():
            advance(1)
            if is_run(stream):
                yield self._read_run(stream, list(records))
            else:
                self._audit(stream, self._shared.watch(records))

    @property
    def facts(self) -> JsonRow:
        return {
            "ledger": {"location": self._store.location, "id": self._store.ledger_id},
            "made_at": self._now,
            "filters": _filters(self._selection),
            "verdict": {
                "passed": self._tally.is_clean and not self._breaches.count,
                **self._tally.totals,
                "statuses": dict(self._statuses.most_common()),
                "findings": self._findings.facts,
                "checkpoint": self._checkpoint(),
            },
            "limits": {"run_limits": self._limit_sets.facts, **self._shared.limits},
            "unlimited_runs": self._unlimited.facts,
            "halts": self._halts.by_reason,
            "spend": self._spend.facts,
            "overruns": self._spend.overruns,
            "approvals": self._approvals.facts,
            "breaker_trips": self._shared.trips,
            "unreviewed_halts": self._halts.unreviewed.facts,
            "erasures": self._erasures.facts,
            "not_checked": list(self._gaps()),
        }

    def _chosen_streams(self) -> Iterator[tuple[str, Iterable[Record]]]:
        store = self._store
        if self._selection.is_everything:
            yield from read_streams(store)
            return

        def if_present(stream: str) -> Iterator[tuple[str, Iterable[Record]]]:
            if any(read_stream(store, stream)):
                yield stream, read_stream(store, stream)

        # Whatever the report quotes is audited, so these are too.
        yield from if_present(DEFINITIONS_STREAM)
        for stream in self._shared.breaker_streams:
            yield from if_present(stream)
        for run_id in self._selection.run_ids(store):
            yield run_id, read_stream(store, run_id)
            yield from if_present(custody_stream(run_id))

    def _audit(self, stream: str, records: Iterable[Record]) -> RunAudit:
        audit = audit_records(stream, records, self._streams)
        self._tally.count(audit)
        for finding in audit.findings:
            # The first in the log come first, as `audit` gives them.
            self._findings.add(finding._asdict(), -self._findings.count)
        return audit

    def _read_run(self, run_id: str, records: list[Record]) -> JsonRow:
        halts_before, audit = self._tally.halts, self._audit(run_id, records)
        is_halt = self._tally.halts > halts_before
        custody = read_custody(self._store, str(run_id)).state
        run = audited_run(self._store, self._streams, audit, records, custody, is_halt=is_halt)
        self._statuses[run.status if run else "unreadable"] += 1
        row: JsonRow = dict.fromkeys(RUN_COLUMNS)
        findings = len(audit.findings) + self._breaches_by_run[run_id]
        row |= {"run_id": run_id, "verdict": "findings", "findings": findings}
        if run is None:
            return row
        for section in self._halts, self._spend, self._approvals, self._erasures:
            section.add(run)
        if run.imported is None:
            self._limit_sets.add(run)
            self._unlimited.add(run)
        if not findings:
            row["verdict"] = "confirmed" if run.imported is None else "integrity_only"
        return row | _columns(run)

    def _checkpoint(self) -> JsonRow | None:
        if self._verification is None:
            return None
        extents = asdict(replace(self._verification, findings=[]))
        return {"verified": not self._breaches.count, **extents, "findings": self._breaches.facts}

    def _gaps(self) -> Iterator[str]:
        gaps = self._tally.not_checked
        if self._verification is None or self._breaches.count:
            yield from gaps
        else:
            # A checkpoint answers for removed and rewritten runs, as far as it reaches.
            yield from (gap for gap in gaps if gap not in BEYOND_AUDIT[1:])
            yield "that nothing changed before it was sealed, or that this checkpoint is the newest"
            yield "that no event newer than the checkpoint was removed or consistently rewritten"
        yield "content, such as prompts and results: the report does not read it"
        yield "that whoever approved, reviewed, erased or set a limit is who they said they were"
        yield "what any program did without going through this ledger"
        if unreadable := self._statuses["unreadable"]:
            yield f"anything in the runs whose first event is gone or unreadable ({unreadable:,})"


def _columns(run: AuditedRun) -> JsonRow:
    return run.named | {
        "status": run.status,
        "reason": run.reason,
        "is_halt": run.is_halt,
        "reviewed": bool(run.custody.reviews),
        "erased": run.custody.erasure is not None,
        "started_at": run.started_at,
        "route": run.state.started.route,
        "cost_limit": run.cost_limit,
        "time_limit": run.time_limit,
        **{name: run.figures[name] for name in _FIGURES},
        "overruns": sum(bool(c["overrun_tokens"] or c["overrun_micros"]) for c in run.calls),
        "approvals": run.state.approval_state.approvals,
    }


def _filters(selection: RunFilter) -> JsonRow:
    """A report holds no user's id, so of that filter it says only how many were given."""
    given = selection._asdict() | {"user": len(selection.user)}
    given["tag"] = [key if value is None else f"{key}={value}" for key, value in selection.tag]
    return {name: value for name, value in given.items() if value}
