"""Audit many runs, a few at a time, so that memory stays flat."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict

from ledger.errors import LedgerError
from ledger.log.connect import Database
from ledger.log.past_streams import PastStreams
from ledger.log.store import Store
from ledger.log.streams import StreamRange, is_run, read_stream, read_streams, split_streams
from ledger.queries.content_audit import audit_content
from ledger.queries.logged_runs import LoggedRun, logged_runs
from ledger.queries.progress import Progress, no_progress
from ledger.queries.read_model_audit import (
    Replay,
    audit_rows,
    rows_of_no_run,
    runs_ahead_of_the_log,
    view_findings,
)
from ledger.queries.rows_beside import RowsBeside, read_rows_beside
from ledger.queries.run_ids import count_streams
from ledger.queries.selection import RunFilter
from ledger.queries.workers import in_workers, usable_cores
from projections.audit.findings import BEYOND_AUDIT, Finding, NewerFormat, RunAudit
from projections.audit.links import Link, read_links
from projections.audit.other_streams import audit_shared_links
from projections.audit.run import Follow, audit_links
from projections.chain import Record
from projections.custody import custody_stream

_BATCH_RUNS, _BATCH_EVENTS = 100, 2_000
# A worker takes about as long to start as a range takes to audit.
_RANGE_EVENTS, _LEAST_RANGES = 5_000, 5
_Streams = Iterator[tuple[str, Iterable[Record]]]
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

    def add(self, part: "AuditTotals") -> None:
        for name, count in vars(part).items():
            if name not in ("filtered", "named"):
                setattr(self, name, getattr(self, name) + count)

    def add_content(
        self, audit: RunAudit, run: LoggedRun, beside: RowsBeside | None = None
    ) -> None:
        """Check a run's content, and add what is found to its audit, before that is counted."""
        if audit.state is not None:
            content = audit_content(run, beside)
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
    store: Store,
    names: Sequence[str],
    selection: RunFilter,
    progress: Progress = no_progress,
    *,
    for_workers: Database = None,
) -> LedgerAudit:
    """Audit the chosen runs, or with no name and no filter the whole log.

    `for_workers` is where other processes can open this ledger, to share a large audit.
    """
    chosen = _chosen_streams(store, names, selection)
    totals = AuditTotals(filtered=not selection.is_everything, named=bool(names))
    is_whole = not (totals.filtered or totals.named)

    def count() -> int | None:
        return None if totals.filtered else len(names) or count_streams(store)

    def batches() -> Generator[_Batch, None, None]:
        may_share = for_workers and is_whole and not store.excerpt and usable_cores() > 1
        ranges = split_streams(store, _RANGE_EVENTS) if may_share else []
        if len(ranges) >= _LEAST_RANGES:
            return in_workers(for_workers, _Auditor, ranges)
        return _Auditor(store, with_custody=not is_whole).audit(chosen)

    def findings() -> Iterator[FindingRow]:
        with progress(count) as advance, closing(batches()) as audited:
            for batch in audited:
                totals.add(batch.totals)
                yield from map(finding_row, batch.findings)
                advance(batch.totals.runs + batch.totals.shared_streams)
        if not names and not store.excerpt:
            whole = [*rows_of_no_run(store), *view_findings(store)]
            whole += runs_ahead_of_the_log(store) if totals.filtered else []
            totals.read_model_findings += len(whole)
            yield from map(finding_row, whole)

    return LedgerAudit(findings(), totals)


class _Batch(NamedTuple):
    """The audit of some streams that follow each other."""

    findings: list[Finding]
    totals: AuditTotals


class _Auditor:
    """Audits streams with their content and read models, in this process."""

    def __init__(self, store: Store, *, with_custody: bool = False) -> None:
        """In an audit of the whole log, a run's custody has its own turn."""
        self._store, self._streams, self._with_custody = store, PastStreams(store), with_custody

    def __call__(self, within: StreamRange) -> Iterator[_Batch]:
        return self.audit(read_streams(self._store, within))

    def audit(self, chosen: _Streams) -> Generator[_Batch, None, None]:
        for streams in _in_batches(chosen):
            batch = _Batch([], AuditTotals())
            runs = [LoggedRun(self._store, *each) for each in streams if is_run(each[0])]
            try:
                self._audit_runs(runs, batch)
                for stream, records in streams[len(runs) :]:
                    audit = audit_records(stream, records, self._streams)
                    batch.totals.count(audit)
                    batch.findings.extend(audit.findings)
            except LedgerError:
                yield batch  # what was found before an error is still told
                raise
            yield batch

    def _audit_runs(self, runs: list[LoggedRun], batch: _Batch) -> None:
        """Each stage takes all the runs in turn, which keeps its code in the processor's cache."""
        beside = read_rows_beside(self._store, [run.id for run in runs])
        links = [list(read_links(run.records)) for run in runs]
        replayed: list[tuple[LoggedRun, Replay, RunAudit]] = []
        try:
            for run, its_links in zip(runs, links, strict=True):
                replay = Replay(run, beside[run.id])
                audit = _audit_links(str(run.id), its_links, self._streams, replay.take)
                replayed.append((run, replay, audit))
        finally:  # the runs before one that cannot be replayed are still audited in full
            for run, replay, audit in replayed:
                self._check_beside(run, replay, audit, beside[run.id], batch)

    def _check_beside(
        self, run: LoggedRun, replay: Replay, audit: RunAudit, beside: RowsBeside, batch: _Batch
    ) -> None:
        findings, totals = batch
        sound_state = None if audit.findings else audit.state
        if sound_state:
            run.readable_events = list(enumerate(replay.events, 1))
        totals.add_content(audit, run, beside)
        if self._with_custody and beside.custody:
            audit.findings.extend(custody_findings(self._store, run.id, self._streams))
        wrong_rows: list[Finding] | None = []
        # Nobody knows what a damaged run's rows should be, and a bundle brings none.
        if sound_state and not (self._store.excerpt or replay.gives_the_stored_rows(sound_state)):
            wrong_rows = audit_rows(run)
        totals.count(audit)
        totals.runs_too_busy += wrong_rows is None
        totals.read_model_findings += len(wrong_rows or ())
        findings += [*audit.findings, *(wrong_rows or ())]


def _in_batches(chosen: _Streams) -> Iterator[list[tuple[str, Iterable[Record]]]]:
    """A stream that runs share can be of any length, so it comes last in its batch, and unread."""
    batch: list[tuple[str, Iterable[Record]]] = []
    events = 0
    for stream, records in chosen:
        listed = list(records) if is_run(stream) else None
        batch.append((stream, records if listed is None else listed))
        events += len(listed or ())
        if listed is None or len(batch) == _BATCH_RUNS or events >= _BATCH_EVENTS:
            yield batch
            batch, events = [], 0
    if batch:
        yield batch


def audit_runs(store: Store, names: Sequence[str], selection: RunFilter) -> Iterator[RunAudit]:
    """The audit of each stream's events. A wrong name is refused at once, before any is audited."""
    chosen, streams = _chosen_streams(store, names, selection), PastStreams(store)
    return (audit_records(stream, records, streams) for stream, records in chosen)


def _chosen_streams(store: Store, names: Sequence[str], selection: RunFilter) -> _Streams:
    chosen: _Streams = read_streams(store)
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
    # In SQLite, an edited row can hold bytes for an id.
    return _audit_links(str(run_id), read_links(records), streams)


def _audit_links(
    stream: str, links: Iterable[Link], streams: PastStreams, follow: Follow | None = None
) -> RunAudit:
    try:
        if is_run(stream):
            audit = audit_links(stream, links, streams, follow)
        else:
            audit = audit_shared_links(stream, links, streams)
    except NewerFormat as error:
        raise LedgerError(f"cannot replay {error}; upgrade haltledger") from None
    if not audit.events:  # a read model lists it, and the log does not
        audit.findings.append(Finding(stream, 1, "missing_event", "nothing", "run.started"))
    return audit
