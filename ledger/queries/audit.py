"""Audit many runs, one at a time, so that memory stays flat."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict

from ledger.errors import LedgerError
from ledger.log.past_streams import PastStreams
from ledger.log.store import Store
from ledger.log.streams import is_run, read_stream, read_streams
from ledger.queries.content_audit import audit_content
from ledger.queries.logged_runs import LoggedRun, logged_runs
from ledger.queries.progress import Progress, no_progress
from ledger.queries.read_model_audit import (
    audit_rows,
    rows_of_no_run,
    runs_ahead_of_the_log,
    view_findings,
)
from ledger.queries.run_ids import count_streams
from ledger.queries.selection import RunFilter
from projections.audit import BEYOND_AUDIT, Finding, NewerFormat, RunAudit, audit_run, audit_shared
from projections.chain import Record
from projections.custody import custody_stream

_OTHER_HALTS = ("policy_abort", "approval_expired")


class FindingRow(TypedDict):
    """A `Finding` under the keys of its JSON."""

    run_id: str
    version: int
    kind: str
    recorded: Any
    replayed: Any


def finding_row(finding: Finding) -> FindingRow:
    return {
        "run_id": finding.run_id,
        "version": finding.version,
        "kind": finding.kind,
        "recorded": finding.recorded,
        "replayed": finding.replayed,
    }


class AuditCounts(TypedDict):
    runs: int
    confirmed: int
    events: int
    halts: int
    confirmed_halts: int
    open_runs: int
    imported_runs: int
    shared_streams: int
    confirmed_shared_streams: int


class AuditSummary(AuditCounts):
    """All of an audit's result but its findings."""

    not_checked: list[str]


@dataclass
class AuditTotals:
    """What an audit has covered so far."""

    filtered: bool = False
    named: bool = False
    runs: int = 0
    confirmed: int = 0
    events: int = 0
    halts: int = 0
    confirmed_halts: int = 0
    open_runs: int = 0
    imported_runs: int = 0
    shared_streams: int = 0
    confirmed_shared_streams: int = 0
    unchecked_content: int = 0
    # Read models are no evidence, so what is wrong in them leaves a run confirmed.
    read_model_findings: int = 0
    runs_too_busy: int = 0  # for their rows to be compared

    def add_content(self, audit: RunAudit, run: LoggedRun) -> None:
        """Check a run's content, and add what is found to its audit, before that is counted."""
        if audit.state is not None:
            content = audit_content(run)
            audit.findings.extend(content.findings)
            self.unchecked_content += content.unchecked

    def count(self, audit: RunAudit) -> None:
        clean, state = not audit.findings, audit.state
        self.events += audit.events
        if not is_run(audit.run_id):
            self.shared_streams += 1
            self.confirmed_shared_streams += clean
            return
        halted = state is not None and (state.halt is not None or state.stop_reason in _OTHER_HALTS)
        self.runs += 1
        self.confirmed += clean
        halts = halted + (state.past_halts if state else 0)
        self.halts += halts
        self.confirmed_halts += halts if clean else 0
        self.open_runs += state is not None and not state.ended
        self.imported_runs += state is not None and state.status == "imported"

    @property
    def is_clean(self) -> bool:
        confirmed = self.confirmed, self.confirmed_shared_streams
        return confirmed == (self.runs, self.shared_streams) and not self.read_model_findings

    @property
    def totals(self) -> AuditCounts:
        return {
            "runs": self.runs,
            "confirmed": self.confirmed,
            "events": self.events,
            "halts": self.halts,
            "confirmed_halts": self.confirmed_halts,
            "open_runs": self.open_runs,
            "imported_runs": self.imported_runs,
            "shared_streams": self.shared_streams,
            "confirmed_shared_streams": self.confirmed_shared_streams,
        }

    @property
    def not_checked(self) -> list[str]:
        gaps = list(BEYOND_AUDIT)
        if self.open_runs:
            which = "1 run that is" if self.open_runs == 1 else f"{self.open_runs:,} runs that are"
            gaps.append(f"the ending of {which} still open (running, waiting or interrupted)")
        if self.unchecked_content:
            gaps.append(
                f"values that were redacted, cut or are absent ({self.unchecked_content:,}) in "
                "runs of format 1, whose log does not say how they were kept"
            )
        if self.runs_too_busy:
            gaps.append(f"the read models of runs that kept writing ({self.runs_too_busy:,})")
        if self.imported_runs:
            gaps.append(
                "any decision or charge in an imported run, or that its source is true: "
                "such a run was recorded, not enforced, so only its integrity was checked"
            )
        if self.filtered or self.named:
            gaps.append(
                "the tallies in the meters of budgets and the breaker, which were taken on trust: "
                "an audit with no run and no filter derives them again"
            )
        return gaps

    def summary(self) -> AuditSummary:
        return {**self.totals, "not_checked": self.not_checked}


class LedgerAudit(NamedTuple):
    findings: Iterator[FindingRow]  # the audit goes on as these are read
    totals: AuditTotals  # complete once the findings have run out


def audit_ledger(
    store: Store, names: Sequence[str], selection: RunFilter, progress: Progress = no_progress
) -> LedgerAudit:
    """Audit the chosen runs, or with no name and no filter the whole log."""
    chosen, streams = _chosen_streams(store, names, selection), PastStreams(store)
    totals = AuditTotals(filtered=not selection.is_everything, named=bool(names))

    def count() -> int | None:
        return None if totals.filtered else len(names) or count_streams(store)

    def findings() -> Iterator[FindingRow]:
        with progress(count) as advance:
            for stream, records in chosen:
                yield from map(finding_row, check(stream, records))
                advance(1)
        if not names and not store.excerpt:
            whole = [*rows_of_no_run(store), *view_findings(store)]
            whole += runs_ahead_of_the_log(store) if totals.filtered else []
            yield from map(finding_row, of_read_models(whole))

    def check(stream: str, records: Iterable[Record]) -> Iterator[Finding]:
        run = LoggedRun(store, stream, records) if is_run(stream) else None
        audit = audit_records(stream, run.records if run else records, streams)
        has_sound_events = not audit.findings
        if run:
            totals.add_content(audit, run)
            if totals.filtered or totals.named:  # otherwise that stream has its own turn
                audit.findings.extend(custody_findings(store, stream, streams))
        totals.count(audit)
        yield from audit.findings
        # Nobody knows what a damaged run's rows should be, and a bundle brings none.
        if run and has_sound_events and not store.excerpt:
            findings = audit_rows(run)
            totals.runs_too_busy += findings is None
            yield from of_read_models(findings or [])

    def of_read_models(findings: list[Finding]) -> list[Finding]:
        totals.read_model_findings += len(findings)
        return findings

    return LedgerAudit(findings(), totals)


def audit_runs(store: Store, names: Sequence[str], selection: RunFilter) -> Iterator[RunAudit]:
    """The audit of each stream's events. A wrong name is refused at once, before any is audited."""
    chosen, streams = _chosen_streams(store, names, selection), PastStreams(store)
    return (audit_records(stream, records, streams) for stream, records in chosen)


def _chosen_streams(
    store: Store, names: Sequence[str], selection: RunFilter
) -> Iterator[tuple[str, Iterable[Record]]]:
    chosen: Iterator[tuple[str, Iterable[Record]]] = read_streams(store)
    if names or not selection.is_everything:
        chosen = ((run.id, run.records) for run in logged_runs(store, selection, names))
    if excerpt := store.excerpt:
        chosen = (each for each in chosen if each[0] not in excerpt.unaudited)
    return chosen


def custody_findings(store: Store, run_id: str, streams: PastStreams) -> list[Finding]:
    """What is wrong in the record of a run's holds, reviews and erasure."""
    stream = custody_stream(str(run_id))
    records = list(read_stream(store, stream))
    return audit_records(stream, records, streams).findings if records else []


def audit_records(run_id: str, records: Iterable[Record], streams: PastStreams) -> RunAudit:
    run_id = str(run_id)  # in SQLite, an edited row can hold bytes
    try:
        audit = (audit_run if is_run(run_id) else audit_shared)(run_id, records, streams)
    except NewerFormat as error:
        raise LedgerError(f"cannot replay {error}; upgrade haltledger") from None
    if not audit.events:  # a read model lists it, and the log does not
        audit.findings.append(Finding(run_id, 1, "missing_event", "nothing", "run.started"))
    return audit
