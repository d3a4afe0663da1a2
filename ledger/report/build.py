"""The report, in one pass over the log."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime, tzinfo
from typing import TypedDict

from ledger.evidence.summaries import BreachSummary, ExtentSummary, breach_summaries, extent_summary
from ledger.evidence.verify_ledger import Verification
from ledger.log.past_streams import PastStreams
from ledger.log.store import Store
from ledger.log.streams import is_run, read_stream, read_streams
from ledger.queries.audit import AuditCounts, AuditTotals, FindingRow, audit_records, finding_row
from ledger.queries.logged_runs import LoggedRun, logged_runs
from ledger.queries.progress import Advance
from ledger.queries.run_ids import streams_under
from ledger.queries.selection import RunFilter
from ledger.report.acts import Acts, ActsSections, last_custody, may_have_acts
from ledger.report.approvals import Approvals, ApprovalsSection
from ledger.report.audited_run import AuditedRun, audited_run
from ledger.report.budgets import SharedLimits, SharedLimitsSection, Trip
from ledger.report.capped_list import CappedList, Listing
from ledger.report.corrections import Corrections, CorrectionsSection
from ledger.report.halts import HaltCount, Halts, UnreviewedHalt
from ledger.report.limit_periods import LimitPeriods, LimitPeriodsSection
from ledger.report.reconciliations import Reconciliations, ReconciliationsSection
from ledger.report.run_rows import RunRow, UnreadableRunRow, run_row
from ledger.report.spend import OverrunsSection, Spend, SpendSection
from ledger.report.unlimited import OutsideRun, Unlimited, UnlimitedSection, outside_run
from ledger.report.window import Window
from projections.audit.findings import BEYOND_AUDIT, RunAudit
from projections.chain import Record, UnreadableEvent
from projections.custody import CUSTODY_PREFIX, custody_stream
from projections.reconciliation.events import RECONCILIATIONS_STREAM
from projections.shared.definitions import DEFINITIONS_STREAM
from projections.state import InconsistentLog

LIST_ROWS = 25  # in each of a report's lists, unless more are asked for


class CheckpointVerdict(TypedDict):
    verified: bool
    key: str
    findings: Listing[BreachSummary]
    sealed_at: datetime | None
    sealed: ExtentSummary | None
    newer: ExtentSummary | None


class Verdict(AuditCounts):
    passed: bool
    other_runs: int  # audited for what people did to them in the window; they started outside it
    statuses: dict[str, int]
    findings: Listing[FindingRow]
    checkpoint: CheckpointVerdict | None


class LedgerName(TypedDict):
    location: str
    id: str


class LimitsSection(SharedLimitsSection):
    run_limits: LimitPeriodsSection


class Report(ActsSections):
    ledger: LedgerName
    made_at: datetime
    timezone: str
    filters: dict[str, datetime | int | Sequence[str]]
    verdict: Verdict
    limits: LimitsSection
    unlimited_runs: UnlimitedSection
    outside_budgets: Listing[OutsideRun]
    halts: list[HaltCount]
    spend: SpendSection
    reconciliations: ReconciliationsSection
    overruns: OverrunsSection
    corrections: CorrectionsSection
    approvals: ApprovalsSection
    breaker_trips: Listing[Trip]
    unreviewed_halts: Listing[UnreviewedHalt]
    not_checked: list[str]


class ReportBuilder:
    """Build a report and a row for each run: go through `read`, then take `report`."""

    def __init__(
        self,
        store: Store,
        selection: RunFilter,
        most_rows: int | None,
        now: datetime,
        verification: Verification | None,
        *,
        zone: tzinfo = UTC,
        with_arguments: bool = False,
    ) -> None:
        """Each list keeps `most_rows`, or with None all. Days are those of `zone`."""
        self._zone, self._other_tally = zone, AuditTotals()
        self._absent_runs = 0
        self._window = window = Window(selection.since, selection.until)
        self._store, self._selection, self._now = store, selection, now
        self._streams, self._verification = PastStreams(store), verification
        self._breaches, self._breaches_by_run = (
            CappedList[BreachSummary](most_rows),
            Counter[str | None](),
        )
        for row in breach_summaries(verification.findings if verification else ()):
            self._breaches.add(row, -self._breaches.count)
            self._breaches_by_run[row["run_id"]] += 1
        self._tally = AuditTotals(filtered=not selection.is_everything)
        self._findings, self._statuses = CappedList[FindingRow](most_rows), Counter[str]()
        of_some_runs = not selection.at_any_time.is_everything
        self._shared = SharedLimits(window, most_rows, now, of_some_runs=of_some_runs)
        self._limit_periods, self._unlimited = LimitPeriods(most_rows), Unlimited(most_rows)
        self._outside = CappedList[OutsideRun](most_rows)
        self._halts, self._spend = Halts(most_rows), Spend(most_rows, zone)
        self._corrections = Corrections(window, most_rows)
        self._approvals = Approvals(window, most_rows, now, store if with_arguments else None)
        self._acts = Acts(window, most_rows)
        checks = read_stream(store, RECONCILIATIONS_STREAM)
        self._reconciliations = Reconciliations(checks, selection, most_rows, zone)

    def read(self, advance: Advance) -> Iterator[RunRow | UnreadableRunRow]:
        """Yield the row of each run, as it is audited."""
        for stream, records in self._chosen_streams(advance):
            advance(1)
            if is_run(stream):
                yield self._read_run(stream, list(records))
            else:
                self._audit(stream, self._shared.watch(records), self._tally)
        if self._store.excerpt and self._selection.at_any_time.is_everything:
            self._read_absent_runs()

    @property
    def report(self) -> Report:
        return {
            "ledger": {"location": self._store.location, "id": self._store.ledger_id},
            "made_at": self._now,
            "timezone": str(self._zone),
            "filters": _filters(self._selection),
            "verdict": {
                "passed": self._tally.is_clean
                and self._other_tally.is_clean
                and not self._breaches.count,
                **self._tally.totals,
                "other_runs": self._other_tally.runs + self._absent_runs,
                "statuses": dict(self._statuses.most_common()),
                "findings": self._findings.listing,
                "checkpoint": self._checkpoint(),
            },
            "limits": {"run_limits": self._limit_periods.section, **self._shared.limits},
            "unlimited_runs": self._unlimited.section,
            "outside_budgets": self._outside.listing,
            "halts": self._halts.by_reason,
            "spend": self._spend.section,
            "reconciliations": self._reconciliations.section,
            "overruns": self._spend.overruns,
            "corrections": self._corrections.section,
            "approvals": self._approvals.section,
            "breaker_trips": self._shared.trips,
            "unreviewed_halts": self._halts.unreviewed.listing,
            **self._acts.sections,
            "not_checked": list(self._gaps()),
        }

    def _chosen_streams(self, advance: Advance) -> Iterator[tuple[str, Iterable[Record]]]:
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
        for run in logged_runs(store, self._selection.at_any_time, advance=advance):
            if self._started_in_window(run):
                yield run.id, run.records
            else:
                self._read_other_run(run)
            yield from if_present(custody_stream(str(run.id)))

    def _started_in_window(self, run: LoggedRun) -> bool:
        """Damage hides no run: one whose start cannot be trusted counts as inside."""
        if run.is_doubtful or not any(self._window):
            return True
        try:
            return (at := run.started_at) is not None and self._window.holds(at)
        except (UnreadableEvent, InconsistentLog):
            return True

    def _read_other_run(self, logged: LoggedRun) -> None:
        """Of a run that started outside the window, only what people did inside it counts."""
        custody = list(read_stream(self._store, custody_stream(logged.id)))
        if may_have_acts(self._window, logged.records, custody):
            audit = self._audit(logged.id, logged.records, self._other_tally)
            self._take_acts(audit, logged.records, custody, is_halt=False)

    def _read_absent_runs(self) -> None:
        """A bundle has its period's reviews, holds and erasures of runs that it leaves out."""
        for stream in streams_under(self._store, CUSTODY_PREFIX):
            run_id = stream.removeprefix(CUSTODY_PREFIX)
            if not any(read_stream(self._store, run_id, up_to=1)):
                records = list(read_stream(self._store, stream))
                if not self._selection.is_everything:  # or else it has had its turn
                    self._audit(stream, records, self._tally)
                self._absent_runs += may_have_acts(self._window, [], records)
                self._acts.add_custody({"run_id": run_id, "name": "(not in the bundle)"}, records)

    def _take_acts(
        self, audit: RunAudit, records: list[Record], custody: list[Record], *, is_halt: bool
    ) -> AuditedRun | None:
        state = last_custody(custody)
        run = audited_run(self._store, self._streams, audit, records, state, is_halt=is_halt)
        if run is not None:
            self._approvals.add(run)
            self._corrections.add(run)
            self._acts.add(run, custody)
        return run

    def _audit(self, stream: str, records: Iterable[Record], tally: AuditTotals) -> RunAudit:
        audit = audit_records(stream, records, self._streams)
        if is_run(stream):
            tally.add_content(audit, LoggedRun(self._store, stream, records))
        tally.count(audit)
        for finding in audit.findings:
            # The first in the log come first, as `audit` gives them.
            self._findings.add(finding_row(finding), -self._findings.count)
        return audit

    def _read_run(self, run_id: str, records: list[Record]) -> RunRow | UnreadableRunRow:
        halts_before, audit = self._tally.halts, self._audit(run_id, records, self._tally)
        past_halts = audit.state.past_halts if audit.state else 0
        is_halt = self._tally.halts > halts_before + past_halts
        custody = list(read_stream(self._store, custody_stream(str(run_id))))
        run = self._take_acts(audit, records, custody, is_halt=is_halt)
        self._statuses[run.status if run else "unreadable"] += 1
        findings = len(audit.findings) + self._breaches_by_run[run_id]
        if run is None:
            unreadable: UnreadableRunRow = {
                "run_id": run_id,
                "verdict": "findings",
                "findings": findings,
            }
            return unreadable
        self._halts.add(run)
        self._spend.add(run)
        if run.imported is None:
            self._limit_periods.add(run.id, run.state.started)
            self._unlimited.add(run)
            self._shared.add_run(run.state.started)
            if run.state.started.outside_budgets:
                self._outside.add(outside_run(run), run.state.settled.cost_micros)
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
            "sealed": extent_summary(verification.sealed) if verification.sealed else None,
            "newer": extent_summary(verification.newer) if verification.newer else None,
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
        if self._store.excerpt:
            yield (
                "the approvals, cancellations, corrections and earlier holds of runs that the "
                "bundle leaves out, and under other filters than time any act on those runs"
            )
        if unreadable := self._statuses["unreadable"]:
            yield f"anything in the runs whose first event is gone or unreadable ({unreadable:,})"


def _filters(selection: RunFilter) -> dict[str, datetime | int | Sequence[str]]:
    """The filters that were given. A report holds no user's id, so those are only counted."""
    given = selection._asdict() | {"user": len(selection.user)}
    given["tag"] = [key if value is None else f"{key}={value}" for key, value in selection.tag]
    return {name: value for name, value in given.items() if value}
