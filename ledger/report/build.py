"""The report, in one pass over the log."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from typing import TypedDict

from ledger.evidence.verify_ledger import Extent, Verification
from ledger.log.store import Store
from ledger.log.stream_cache import StreamReader
from ledger.log.streams import is_run, read_stream, read_streams
from ledger.queries.audit import AuditCounts, AuditTotals, FindingRow, audit_records, finding_row
from ledger.queries.custody import read_custody
from ledger.queries.logged_runs import LoggedRun, logged_runs
from ledger.queries.selection import RunFilter
from ledger.report.audited_run import audited_run
from ledger.report.budgets import SharedLimits, SharedLimitsSection, Trip
from ledger.report.capped_list import CappedList, Listing
from ledger.report.corrections import Corrections, CorrectionsSection
from ledger.report.limits import LimitSets, LimitSetsSection, Unlimited, UnlimitedSection
from ledger.report.people import (
    Approvals,
    ApprovalsSection,
    Erasures,
    ErasuresSection,
    HaltCount,
    Halts,
    UnreviewedHalt,
)
from ledger.report.reconciliations import Reconciliations, ReconciliationsSection
from ledger.report.run_rows import RunRow, UnreadableRunRow, run_row
from ledger.report.spend import OverrunsSection, Spend, SpendSection
from projections.audit import BEYOND_AUDIT, RunAudit
from projections.chain import Record
from projections.custody import custody_stream
from projections.reconciliation.events import RECONCILIATIONS_STREAM
from projections.shared.definitions import DEFINITIONS_STREAM


class BreachRow(TypedDict):
    kind: str
    detail: str
    run_id: str | None
    version: int | None


class ExtentRow(TypedDict):
    runs: int
    other_streams: int
    events: int


class CheckpointVerdict(TypedDict):
    verified: bool
    key: str
    findings: Listing[BreachRow]
    sealed_at: datetime | None
    sealed: ExtentRow | None
    newer: ExtentRow | None


class Verdict(AuditCounts):
    passed: bool
    statuses: dict[str, int]
    findings: Listing[FindingRow]
    checkpoint: CheckpointVerdict | None


class LedgerName(TypedDict):
    location: str
    id: str


class LimitsSection(SharedLimitsSection):
    run_limits: LimitSetsSection


class Report(TypedDict):
    ledger: LedgerName
    made_at: datetime
    filters: dict[str, datetime | int | Sequence[str]]
    verdict: Verdict
    limits: LimitsSection
    unlimited_runs: UnlimitedSection
    halts: list[HaltCount]
    spend: SpendSection
    reconciliations: ReconciliationsSection
    overruns: OverrunsSection
    corrections: CorrectionsSection
    approvals: ApprovalsSection
    breaker_trips: Listing[Trip]
    unreviewed_halts: Listing[UnreviewedHalt]
    erasures: ErasuresSection
    not_checked: list[str]


def build_report(
    store: Store,
    selection: RunFilter,
    now: datetime,
    *,
    most_rows: int | None = None,
    verification: Verification | None = None,
    advance: Callable[[int], object] = lambda streams: None,
) -> Report:
    """Audit the chosen runs, and report on them. Each list keeps `most_rows`, or with None all."""
    builder = ReportBuilder(store, selection, most_rows, now, verification)
    for _ in builder.read(advance):
        pass  # only the CSV has a row for each run
    return builder.report


class ReportBuilder:
    """Build a report and a row for each run: go through `read`, then take `report`."""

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
        self._breaches, self._breaches_by_run = (
            CappedList[BreachRow](most_rows),
            Counter[str | None](),
        )
        for breach in verification.findings if verification else ():
            row: BreachRow = {
                "kind": breach.kind,
                "detail": breach.detail,
                "run_id": breach.run_id,
                "version": breach.version,
            }
            self._breaches.add(row, -self._breaches.count)
            self._breaches_by_run[breach.run_id] += 1
        self._tally = AuditTotals(filtered=not selection.is_everything)
        self._findings, self._statuses = CappedList[FindingRow](most_rows), Counter[str]()
        self._shared = SharedLimits(selection, most_rows, now)
        self._limit_sets, self._unlimited = LimitSets(most_rows), Unlimited(most_rows)
        self._halts, self._spend = Halts(most_rows), Spend(most_rows)
        self._corrections = Corrections(most_rows)
        self._approvals, self._erasures = Approvals(most_rows, now), Erasures(most_rows)
        checks = read_stream(store, RECONCILIATIONS_STREAM)
        self._reconciliations = Reconciliations(checks, selection, most_rows)

    def read(self, advance: Callable[[int], object]) -> Iterator[RunRow | UnreadableRunRow]:
        """Yield the row of each run, as it is audited."""
        for stream, records in self._chosen_streams():
            advance(1)
            if is_run(stream):
                yield self._read_run(stream, list(records))
            else:
                self._audit(stream, self._shared.watch(records))

    @property
    def report(self) -> Report:
        return {
            "ledger": {"location": self._store.location, "id": self._store.ledger_id},
            "made_at": self._now,
            "filters": _filters(self._selection),
            "verdict": {
                "passed": self._tally.is_clean and not self._breaches.count,
                **self._tally.totals,
                "statuses": dict(self._statuses.most_common()),
                "findings": self._findings.listing,
                "checkpoint": self._checkpoint(),
            },
            "limits": {"run_limits": self._limit_sets.section, **self._shared.limits},
            "unlimited_runs": self._unlimited.section,
            "halts": self._halts.by_reason,
            "spend": self._spend.section,
            "reconciliations": self._reconciliations.section,
            "overruns": self._spend.overruns,
            "corrections": self._corrections.section,
            "approvals": self._approvals.section,
            "breaker_trips": self._shared.trips,
            "unreviewed_halts": self._halts.unreviewed.listing,
            "erasures": self._erasures.section,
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
        yield from if_present(RECONCILIATIONS_STREAM)
        for stream in self._shared.breaker_streams:
            yield from if_present(stream)
        for run in logged_runs(store, self._selection):
            yield run.id, run.records
            yield from if_present(custody_stream(str(run.id)))

    def _audit(self, stream: str, records: Iterable[Record]) -> RunAudit:
        audit = audit_records(stream, records, self._streams)
        if is_run(stream):
            self._tally.add_content(audit, LoggedRun(self._store, stream, records))
        self._tally.count(audit)
        for finding in audit.findings:
            # The first in the log come first, as `audit` gives them.
            self._findings.add(finding_row(finding), -self._findings.count)
        return audit

    def _read_run(self, run_id: str, records: list[Record]) -> RunRow | UnreadableRunRow:
        halts_before, audit = self._tally.halts, self._audit(run_id, records)
        is_halt = self._tally.halts > halts_before
        custody = read_custody(self._store, str(run_id)).state
        run = audited_run(self._store, self._streams, audit, records, custody, is_halt=is_halt)
        self._statuses[run.status if run else "unreadable"] += 1
        findings = len(audit.findings) + self._breaches_by_run[run_id]
        if run is None:
            unreadable: UnreadableRunRow = {
                "run_id": run_id,
                "verdict": "findings",
                "findings": findings,
            }
            return unreadable
        for section in self._halts, self._spend, self._approvals, self._erasures:
            section.add(run)
        self._corrections.add(run)
        if run.imported is None:
            self._limit_sets.add(run)
            self._unlimited.add(run)
            self._reconciliations.add(run)
        return run_row(run, findings)

    def _checkpoint(self) -> CheckpointVerdict | None:
        if (verification := self._verification) is None:
            return None
        return {
            "verified": not self._breaches.count,
            "key": verification.key,
            "findings": self._breaches.listing,
            "sealed_at": verification.sealed_at,
            "sealed": _extent(verification.sealed),
            "newer": _extent(verification.newer),
        }

    def _gaps(self) -> Iterator[str]:
        gaps = self._tally.not_checked
        if self._verification is None or self._breaches.count:
            yield from gaps
        else:
            # A checkpoint answers for removed and rewritten runs, as far as it reaches.
            yield from (gap for gap in gaps if gap not in BEYOND_AUDIT[1:])
            yield "that nothing changed before it was sealed, or that this checkpoint is the newest"
            yield "that no event newer than the checkpoint was removed or consistently rewritten"
        yield "that whoever approved, reviewed, erased or set a limit is who they said they were"
        yield "what any program did without going through this ledger"
        if unreadable := self._statuses["unreadable"]:
            yield f"anything in the runs whose first event is gone or unreadable ({unreadable:,})"


def _extent(extent: Extent | None) -> ExtentRow | None:
    if extent is None:
        return None
    return {"runs": extent.runs, "other_streams": extent.other_streams, "events": extent.events}


def _filters(selection: RunFilter) -> dict[str, datetime | int | Sequence[str]]:
    """The filters that were given. A report holds no user's id, so those are only counted."""
    given = selection._asdict() | {"user": len(selection.user)}
    given["tag"] = [key if value is None else f"{key}={value}" for key, value in selection.tag]
    return {name: value for name, value in given.items() if value}
