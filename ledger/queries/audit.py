"""Audit many runs, one at a time, so that memory stays flat."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict

from ledger.errors import LedgerError
from ledger.log.store import Store
from ledger.log.stream_cache import StreamReader
from ledger.log.streams import is_run, read_streams
from ledger.queries.logged_runs import logged_runs
from ledger.queries.progress import Progress, no_progress
from ledger.queries.run_ids import count_streams
from ledger.queries.selection import RunFilter
from projections.audit import BEYOND_AUDIT, Finding, NewerFormat, RunAudit, audit_run, audit_shared
from projections.chain import Record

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
        self.halts += halted
        self.confirmed_halts += halted and clean
        self.open_runs += state is not None and not state.ended
        self.imported_runs += state is not None and state.status == "imported"

    @property
    def is_clean(self) -> bool:
        return (self.confirmed, self.confirmed_shared_streams) == (self.runs, self.shared_streams)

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
    audits = audit_runs(store, names, selection)
    totals = AuditTotals(filtered=not selection.is_everything, named=bool(names))

    def count() -> int | None:
        return None if totals.filtered else len(names) or count_streams(store)

    def findings() -> Iterator[FindingRow]:
        with progress(count) as advance:
            for audit in audits:
                totals.count(audit)
                advance(1)
                yield from map(finding_row, audit.findings)

    return LedgerAudit(findings(), totals)


def audit_runs(store: Store, names: Sequence[str], selection: RunFilter) -> Iterator[RunAudit]:
    """The audit of each stream. A wrong name is refused at once, before any is audited."""
    streams = StreamReader(store)
    chosen: Iterable[tuple[str, Iterable[Record]]] = read_streams(store)
    if names or not selection.is_everything:
        chosen = ((run.id, run.records) for run in logged_runs(store, selection, names))
    if excerpt := store.excerpt:
        chosen = (each for each in chosen if each[0] not in excerpt.unaudited)
    return (audit_records(stream, records, streams) for stream, records in chosen)


def audit_records(run_id: str, records: Iterable[Record], streams: StreamReader) -> RunAudit:
    try:
        audit = (audit_run if is_run(run_id) else audit_shared)(run_id, records, streams)
    except NewerFormat as error:
        raise LedgerError(f"cannot replay {error}; upgrade haltledger") from None
    if not audit.events:  # a read model lists it, and the log does not
        audit.findings.append(Finding(run_id, 1, "missing_event", "nothing", "run.started"))
    return audit
