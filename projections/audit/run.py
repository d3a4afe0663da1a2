"""Replay one run: check each event against the state before it, and then fold it in."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from projections import events as ev
from projections.audit.claims import check_claims, check_correction
from projections.audit.findings import Finding, Mismatch, RunAudit, compare
from projections.audit.links import Link, read_links, walk
from projections.chain import Record
from projections.corrections import CorrectableCalls
from projections.halts import Halt
from projections.imported import steps_with
from projections.notices import notices_due
from projections.recorded_requests import request_behind
from projections.requests import (
    Request,
    StartRequest,
)
from projections.rules import decide, observes_or_warns
from projections.run_state import RunState
from projections.shared import audit as shared_audit
from projections.shared.audit import NoStreams, Streams
from projections.shared.state import SharedState, involved
from projections.state import apply, fold

_START = StartRequest()
_NOTICES = ev.types_of(ev.LimitNotice)
_MOST_UNPAIRED = 256
# Is given each event with the state before it, until something is found.
Follow = Callable[[RunState, ev.Event], None]


def audit_run(run_id: str, records: Iterable[Record], streams: Streams | None = None) -> RunAudit:
    """Audit one run. `streams` is the rest of the log, if the run shares limits with others."""
    return audit_links(run_id, read_links(records), streams or NoStreams())


def audit_links(
    run_id: str, links: Iterable[Link], streams: Streams, follow: Follow | None = None
) -> RunAudit:
    """As `audit_run`, for whoever has read the links already."""
    findings: list[Finding] = []
    replay = _RunReplay(run_id, streams, follow, findings)
    count, _ = walk(run_id, links, replay.take, findings)
    state = replay.state
    if state and state.finished is None and (state.stop_reason or replay.start_refusal):
        expected = "run.finished, which is written together with a halt"
        findings.append(Finding(run_id, state.version + 1, "missing_event", "nothing", expected))
    if state and replay.start_notices:
        findings.append(Finding(run_id, state.version + 1, *_missed(replay.start_notices[0])))
    return RunAudit(run_id, count, state, findings)


class _RunReplay:
    def __init__(
        self, run_id: str, streams: Streams, follow: Follow | None, findings: list[Finding]
    ) -> None:
        self._run_id, self._streams, self._is_first = run_id, streams, True
        self._follow, self._findings = follow, findings
        self.state: RunState | None = None
        self._calls: CorrectableCalls | None = None
        self._unpaired: list[tuple[int, ev.Event]] = []  # folded, and not yet in `_calls`
        self._imported_steps = 0
        self.start_refusal: Halt | None = None  # due, and not yet seen
        self.start_notices: list[ev.LimitNotice] = []  # likewise

    def take(self, version: int, event: ev.Event) -> Iterator[Mismatch]:
        if (state := self.state) is None:
            is_first, self._is_first = self._is_first, False
            if is_first:
                self.state = fold([event])
                yield from self._check(self.state, event)
            return
        if (due := self.start_refusal) is not None:
            self.start_refusal = None
            if not isinstance(event, ev.HaltEvent):
                yield "halt_missed", "the run was started", due.model_dump(mode="json")
        state.version = version - 1  # keep naming the right events after a gap
        yield from self._check(state, event)
        apply(state, event)
        if type(event) is ev.CallRepriced:
            yield from check_correction(self._paired_calls(state), event)
        elif type(event) is ev.StepImported and not self._findings:  # a gap is told only once
            self._imported_steps = steps_with(self._imported_steps, event)
        self._unpaired.append((version, event))
        if len(self._unpaired) > _MOST_UNPAIRED:
            self._paired_calls(state)

    def _paired_calls(self, state: RunState) -> CorrectableCalls:
        """Only a correction needs them, and few runs have one. Pairing also frees memory."""
        self._calls = self._calls or CorrectableCalls(state.started.limits)
        for version, event in self._unpaired:
            self._calls.take(version, event)
        self._unpaired.clear()
        return self._calls

    def _check(self, state: RunState, event: ev.Event) -> Iterator[Mismatch]:
        run_id, streams = self._run_id, self._streams
        try:
            shared_state = shared_audit.shared_state_of(state.started, event, streams)
            request = request_behind(event)
            yield from check_claims(state, event, request, shared_state)
            if (
                self.start_notices
                or event.type in _NOTICES
                or (request is not None and observes_or_warns(state, shared_state))
            ):
                admitted = None if isinstance(event, ev.HaltEvent) else request
                yield from self._check_notices(state, event, admitted, shared_state)
            if event is state.started:
                self.start_refusal = decide(state, _START, event.at, shared_state)
                if self.start_refusal is None:
                    self.start_notices = notices_due(state, _START, event.at, shared_state)
                yield from shared_audit.check_binding(state.started, streams)
            elif type(event) is ev.BudgetsBound:
                yield from shared_audit.check_new_binding(state.started, event, streams)
            elif isinstance(event, ev.ChildEvent):
                yield from shared_audit.check_source(run_id, state.version + 1, event, streams)
            if event.saw:
                yield from shared_audit.check_echoes(run_id, state, event, shared_state, streams)
        except shared_audit.UnreadableStream as error:
            # The run's own events may be sound, so the replay goes on.
            yield "inconsistent", event.type, str(error)
        if self._follow and not self._findings:
            self._follow(state, event)

    def _check_notices(
        self, state: RunState, event: ev.Event, request: Request | None, shared_state: SharedState
    ) -> Iterator[Mismatch]:
        """A notice must be the next one due, and a request is admitted only with none left."""
        due, self.start_notices = self.start_notices, []
        if isinstance(event, ev.LimitNotice):
            if isinstance(event.request, StartRequest) and not state.is_idle:
                self.start_notices = due[1:]
            elif decide(state, event.request, event.at, shared_state) is None:
                due = due or notices_due(state, event.request, event.at, shared_state)
            if not due or due[0].type != event.type:
                yield "notice_not_due", _notice_fields(event), f"no {event.type} was due"
            else:
                yield from compare("wrong_numbers", _notice_fields(event), _notice_fields(due[0]))
            return
        if request is not None and not due:
            seen = (
                shared_state.only(involved(state.started, request)) if event.saw else shared_state
            )
            due = notices_due(state, request, event.at, seen)
            if due and decide(state, request, event.at, seen) is not None:
                return  # a missed halt, which is reported as one
        for notice in due:
            state.noticed |= {notice.key}  # so that it is reported once
            yield _missed(notice)


def _notice_fields(notice: ev.LimitNotice) -> dict[str, Any]:
    return {"type": notice.type, **notice.model_dump(mode="json", exclude={"saw", "inexact"})}


def _missed(notice: ev.LimitNotice) -> Mismatch:
    return "notice_missed", f"no {notice.type}", notice.halt.model_dump(mode="json")
