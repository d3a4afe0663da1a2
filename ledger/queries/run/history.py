"""One run, read from the log alone. A damaged run is read as far as it makes sense."""

from dataclasses import dataclass
from functools import cached_property
from typing import overload

from ledger.errors import LedgerError
from ledger.log.content import ContentReader
from ledger.log.leases import find_lapse
from ledger.log.past_streams import PastStreams
from ledger.log.store import Store
from ledger.log.streams import read_stream
from ledger.queries.audit import audit_records, custody_findings
from ledger.queries.content_audit import ContentAudit, audit_content
from ledger.queries.expired import shown_status
from ledger.queries.logged_runs import LoggedRun
from ledger.queries.rows import ShownContent, shown_content
from projections.audit.findings import Finding
from projections.calls import Calls, Entry, pair_calls
from projections.chain import UnreadableEvent, decode
from projections.events import (
    ApprovalDecided,
    HaltEvent,
    PolicyDecided,
    is_run_event,
)
from projections.run_state import RunState
from projections.state import InconsistentLog, apply, fold


@dataclass
class History:
    run_id: str
    status: str
    entries: list[Entry]
    state: RunState
    stop: Entry | None  # the halt, abort, rejection or expiry
    before_stop: RunState | None
    findings: list[Finding]
    run: LoggedRun
    store: Store
    streams: PastStreams

    @property
    def halt(self) -> HaltEvent | None:
        """What halted the run, or while it is idle its last turn."""
        return self.stop.event if self.stop and isinstance(self.stop.event, HaltEvent) else None

    @cached_property
    def calls(self) -> Calls:
        return pair_calls(self.entries)

    @cached_property
    def content_audit(self) -> ContentAudit:
        return audit_content(self.run)

    @property
    def reader(self) -> ContentReader:
        return self.content_audit.reader

    @cached_property
    def all_findings(self) -> list[Finding]:
        """Those in the events, in the content, and in the holds, reviews and erasure."""
        custody = custody_findings(self.store, self.run_id, self.streams)
        return [*self.findings, *self.content_audit.findings, *custody]

    @overload
    def content(self, digest: str) -> ShownContent: ...
    @overload
    def content(self, digest: str | None) -> ShownContent | None: ...
    def content(self, digest: str | None) -> ShownContent | None:
        return None if digest is None else shown_content(self.reader, digest)

    @property
    def user_id(self) -> ShownContent | None:
        digest = self.state.started.user
        return None if digest is None else shown_content(self.reader, digest, is_user_id=True)


def read_history(store: Store, run_id: str) -> History:
    # The lease is read first: a run that ends in between must not look interrupted.
    lapse = find_lapse(store, run_id)
    records = list(read_stream(store, run_id))
    streams = PastStreams(store)
    audit = audit_records(run_id, records, streams)
    if audit.state is None:
        raise LedgerError(f"the first event of run {run_id} is gone or damaged; run `audit` on it")

    state, stop, before_stop = fold([audit.state.started]), None, None
    entries = [Entry(1, state.started)]
    for record in records[1:]:
        if type(record.version) is not int:
            continue  # in SQLite, an edited column can hold a value of any type
        state.version = record.version - 1
        try:
            event = decode(record)
            can_stop = isinstance(event, HaltEvent | PolicyDecided | ApprovalDecided)
            before = state.copy() if can_stop else None
            apply(state, event)
        except (UnreadableEvent, InconsistentLog):
            continue  # it is among the audit's findings
        if is_run_event(event):  # always, since it was folded
            entries.append(Entry(record.version, event))
        if before is not None and state.stop_reason is not None:
            stop, before_stop = entries[-1], before
        elif state.stop_reason is None and (state.turn.halt is None or state.finished):
            stop = before_stop = None  # it has gone on since

    status, run = shown_status(state, lapse, store.clock()), LoggedRun(store, run_id, records)
    return History(
        run_id, status, entries, state, stop, before_stop, audit.findings, run, store, streams
    )
