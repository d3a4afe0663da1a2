"""Choose what one transaction copies, so that the target's audit is clean after each.

A run names versions of its meters and its relatives, and their events name runs in turn. So a run
goes with all that it reaches in this way, or not at all.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ledger.copy.custody import fold_custody
from ledger.copy.heads import read_head, read_heads
from ledger.copy.outcome import Refusal
from ledger.copy.source_copy import SourceCopy
from ledger.log.past_streams import PastStreams
from ledger.log.store import Store
from ledger.log.streams import is_run, read_stream
from ledger.queries.audit import audit_records
from ledger.queries.content_audit import audit_content
from ledger.queries.logged_runs import LoggedRun
from projections.chain import Head, Record, UnreadableEvent, decode
from projections.custody import custody_stream
from projections.events import ChildEvent
from projections.shared.events import MeterEvent

# The breaker may close, count and open again at one event of a run.
_MOST_ECHOES = 3


class CopyContext(NamedTuple):
    """What all the plans of one copy share."""

    source: Store
    target: Store
    source_streams: PastStreams
    shared_definitions: int  # the version up to which both sides have the same
    definitions_refusal: str  # why they share no more
    refused: dict[str, Refusal]
    held: dict[str, Refusal]  # runs whose erasure was stopped, which keeps no other run back


class _Checked(NamedTuple):
    head: Head
    needs: Counter[str]  # the version that it saw of each other stream


class Plan:
    def __init__(self, context: CopyContext, source_copy: SourceCopy) -> None:
        self._context, self._source_copy = context, source_copy
        self._checked: dict[str, _Checked] = {}
        self.target_heads: dict[str, Head] = {}  # as they were when this was planned
        self.runs: dict[str, Head] = {}
        self.meters: dict[str, Head] = {}

    def load(self, run_ids: Sequence[str]) -> None:
        if new := [run for run in run_ids if run not in self._source_copy.runs]:
            self.target_heads |= read_heads(self._context.target, [*new, *map(custody_stream, new)])
            self._source_copy.load(new)

    def add(self, run_id: str) -> None:
        """Plan a run with all that it needs, or record why it is refused."""
        runs, meters, wanted = dict[str, Head](), dict(self.meters), Counter({run_id: 1})
        other, needed_by = run_id, {run_id: run_id}
        try:
            while wanted:
                self.load(list(wanted))
                round_, wanted = wanted, Counter[str]()
                for other, version in round_.items():
                    head, needs = self._check(other)
                    if head.version < version:
                        raise Refusal("running", "it grew while it was read; copy again")
                    if other not in runs and other not in self.runs:
                        runs[other] = head
                        reached = self._reached(other, needs, meters)
                        needed_by |= {run: other for run in reached if run not in needed_by}
                        wanted |= reached
        except Refusal as refusal:
            if other != run_id:
                detail = f"it shares a budget, the breaker or a parent with run {other}"
                refusal = Refusal("linked", f"{detail}, which cannot be copied ({refusal.cause})")
            # Refusing each run on the way saves the next plan from following the same long chain.
            while (other := needed_by[other]) != run_id:
                self._context.refused[other] = refusal
            self._context.refused[run_id] = refusal
        else:
            self.runs |= runs
            self.meters = meters

    def _reached(self, run_id: str, needs: Counter[str], meters: dict[str, Head]) -> Counter[str]:
        reached = Counter[str]()
        for stream, version in needs.items():
            if is_run(stream):
                reached[stream] = max(reached[stream], version)
            else:
                reached |= self._extend_meter(stream, version, run_id, meters)
        return reached

    def _check(self, run_id: str) -> _Checked:
        if refusal := self._context.refused.get(run_id):
            raise Refusal(refusal.cause, refusal.detail)
        if run_id not in self._checked:
            self._checked[run_id] = self._examine(run_id)
        return self._checked[run_id]

    def _examine(self, run_id: str) -> _Checked:
        context, own = self._context, self.target_heads[run_id]
        run = LoggedRun(self._source_copy, run_id, read_stream(self._source_copy, run_id))
        audit = audit_records(run_id, run.records, context.source_streams)
        for finding in audit.findings or audit_content(run).findings:
            detail = f"the source's audit finds {finding.kind} at event {finding.version}"
            raise Refusal("damaged", f"{detail}; restore the source from a backup")
        stream = custody_stream(run_id)
        fold_custody(list(read_stream(self._source_copy, stream)))
        if self.target_heads[stream].version:
            fold_custody(list(read_stream(context.target, stream)))
        last, needs = run.records[-1], Counter[str]()
        if own.version and not (
            run.records[own.version - 1].head == own
            if own.version <= last.version
            else context.target.holds(last)
        ):
            raise Refusal("diverged", "the two ledgers have different events for it")
        if own.version >= last.version:
            return _Checked(last.head, needs)
        if run_id in self._source_copy.live_runs and run.state.status == "running":
            raise Refusal("running", "it is still running; copy again when it has ended")
        if run.started.definitions > context.shared_definitions:
            raise Refusal("limits", context.definitions_refusal)
        for event in run.events[own.version :]:
            needs |= Counter({stream: version + 1 for stream, version in event.saw.items()})
            if isinstance(event, ChildEvent):
                needs |= Counter({event.run_id: event.run_version + 1})
        # A union of counters drops zeros, and an empty meter is seen at version 0.
        return _Checked(last.head, Counter({s: version - 1 for s, version in needs.items()}))

    def _extend_meter(
        self, stream: str, seen: int, run_id: str, meters: dict[str, Head]
    ) -> Counter[str]:
        """Plan a meter as far as a run saw or wrote it. Return the runs that this part counts."""
        context, counted = self._context, Counter[str]()
        if stream not in self.target_heads:
            self.target_heads[stream] = read_head(context.target, stream)
        own = self.target_heads[stream]
        head = meters.get(stream, own)
        after = max(0, min(head.version, seen - 1))
        for record in read_stream(context.source, stream, after, seen + _MOST_ECHOES):
            event = _meter_event(record)
            if record.version > seen and event.run_id != run_id:
                break
            if record.version <= head.version:
                if record.version <= own.version and not context.target.holds(record):
                    raise _conflict(stream)
                continue
            if not record.follows(head):
                raise _conflict(stream)
            head = meters[stream] = record.head
            if event.run_id:
                counted[event.run_id] = event.run_version or 1
                if event.run_id in context.refused:
                    break  # so the plan will fail, and the rest need not be read
        return counted


def _meter_event(record: Record) -> MeterEvent:
    try:
        event = decode(record)
    except UnreadableEvent:
        event = None
    if not isinstance(event, MeterEvent):
        raise Refusal("damaged", f"event {record.version} of {record.stream} cannot be read")
    return event


def _conflict(stream: str) -> Refusal:
    return Refusal("limits", f"it is counted in {stream}, whose events conflict with the target's")
