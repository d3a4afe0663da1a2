"""Replay one run from its records alone, and report where the log and the rules disagree.

At every recorded decision the audit decides again, and compares both ways: a halt must have been
due, with that reason and those numbers, and nothing may have been admitted that was due a halt.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple, assert_never

from projections import events as ev
from projections.access import READS_STREAM, TOKENS_STREAM, ContentRead, Token, token_after
from projections.chain import Head, MalformedEvent, Record, UnreadableEvent, decode, link_hash
from projections.charges import outcome_of_status, output_cap, overrun, project
from projections.corrections import CorrectableCalls
from projections.custody import Custody, is_custody
from projections.evidence.events import SEALS_STREAM, SealAdded
from projections.halts import Halt
from projections.notices import notices_due
from projections.reasons import ENDINGS, status_after
from projections.reconciliation.events import RECONCILIATIONS_STREAM, check_reconciled
from projections.reply_charge import listed_micros
from projections.requests import (
    ApprovalCheck,
    ExitRequest,
    ProceedRequest,
    Request,
    StartRequest,
    StepRequest,
    TurnRequest,
)
from projections.rules import RULES_VERSION, decide
from projections.shared import audit as shared_audit
from projections.shared.audit import NoStreams, Streams
from projections.shared.definitions import DEFINITIONS_STREAM, Definitions
from projections.shared.events import MeterEvent
from projections.shared.state import SharedState, involved
from projections.state import InconsistentLog, RunState, apply, charge_of, fold, open_call
from projections.tool_charges import charge_tool, request_of
from projections.tool_claims import objection_to_grant, objection_to_tool_event
from projections.turns import ends_only_the_turn
from projections.values import label
from projections.wrap_up import is_wrap_up

Kind = Literal[
    "broken_chain",  # an event was edited or moved
    "missing_event",
    "inconsistent",  # an event that cannot follow the ones before it
    "halt_not_due",
    "halt_missed",
    "notice_not_due",  # a limit.observed or a limit.approached
    "notice_missed",
    "wrong_reason",
    "wrong_numbers",
    "wrong_charge",
    "no_grant",  # work that neither the policy nor a person had allowed
    "wrong_takeover",
    "wrong_binding",  # a run that is not bound by what it saw defined
    "wrong_echo",  # a run and a stream that it shares disagree
    # The rest are about the tables beside the log.
    "wrong_read_model",
    "wrong_view",
    "altered_content",
    "removed_content",
    "wrong_secret",
    "not_erased",
]

# What no replay of a log can show.
BEYOND_AUDIT = (
    "that the usage, prices and times which were recorded were true",
    "that no whole run, and no event at the very end of a run, was removed",
    "that no run was rewritten consistently and hashed again",
)


class Finding(NamedTuple):
    """One place where the log and the rules disagree.

    `recorded` and `replayed` are each a sentence or a mapping of JSON values.
    """

    run_id: str
    version: int
    kind: Kind
    recorded: Any
    replayed: Any


class RunAudit(NamedTuple):
    """What the audit of one stream found."""

    run_id: str
    events: int
    state: RunState | None  # None when the run's first event is gone or unreadable
    findings: list[Finding]


class NewerFormat(ValueError):
    """An intact event that only a later release can replay. That is an error, not a finding."""


_NEED_NO_HALT = (None, "operator_cancelled", "caller_cancelled", "goal_failed", "agent_error")
_SINCE_RULES_2 = ("process_lost", "store_unavailable", "no_guarded_call")  # nor do these need one
_MAY_MEET_AN_IDLE_RUN = (ev.TurnStarted, ev.RunResumed, ev.RunFinished, ev.ApprovalDecided)
_PLAIN_STEP, _START = StepRequest(), StartRequest()
_Mismatch = tuple[Kind, Any, Any]
# Is given each event with the state before it, until something is found.
Follow = Callable[[RunState, ev.Event], None]


def audit_run(
    run_id: str,
    records: Iterable[Record],
    streams: Streams | None = None,
    follow: Follow | None = None,
) -> RunAudit:
    """Audit one run. `streams` is the rest of the log, if the run shares limits with others."""
    findings: list[Finding] = []
    replay = _RunReplay(run_id, streams or NoStreams(), follow, findings)
    count, _ = _walk(run_id, records, replay.take, findings)
    state = replay.state
    if state and state.finished is None and (state.stop_reason or replay.start_refusal):
        expected = "run.finished, which is written together with a halt"
        findings.append(Finding(run_id, state.version + 1, "missing_event", "nothing", expected))
    if state and replay.start_notices:
        findings.append(Finding(run_id, state.version + 1, *_missed(replay.start_notices[0])))
    return RunAudit(run_id, count, state, findings)


def audit_shared(stream: str, records: Iterable[Record], streams: Streams) -> RunAudit:
    """Audit a meter, or the definitions. What runs decided by them is each run's own audit."""
    if is_custody(stream):
        return _audit_custody(stream, records)
    if stream in (TOKENS_STREAM, READS_STREAM):
        return _audit_access(stream, records)
    if stream == RECONCILIATIONS_STREAM:
        count, findings = _walk(stream, records, check_reconciled)
        return RunAudit(stream, count, None, findings)
    definitions, meter = Definitions(), streams.meter(stream, 0)

    def take(version: int, event: ev.Event) -> Iterator[_Mismatch]:
        nonlocal definitions, meter
        if stream == DEFINITIONS_STREAM:
            definitions = definitions.after(event)
        elif stream == SEALS_STREAM and isinstance(event, SealAdded):
            pass  # its heads mean something only against a checkpoint
        elif isinstance(event, MeterEvent) and stream != SEALS_STREAM:
            before = meter._replace(version=version - 1)
            meter = before.after(event)
            yield from shared_audit.check_totals(before, event)
            yield from shared_audit.check_source(stream, version, event, streams)
        else:
            raise InconsistentLog(f"{event.type} has no place in {stream}")

    count, findings = _walk(stream, records, take)
    return RunAudit(stream, count, None, findings)


def _audit_custody(stream: str, records: Iterable[Record]) -> RunAudit:
    custody = Custody()

    def take(version: int, event: ev.Event) -> Iterator[_Mismatch]:
        nonlocal custody
        custody = custody.after(event)
        return iter(())

    count, findings = _walk(stream, records, take)
    return RunAudit(stream, count, None, findings)


def _audit_access(stream: str, records: Iterable[Record]) -> RunAudit:
    tokens: dict[str, Token] = {}

    def take(version: int, event: ev.Event) -> Iterator[_Mismatch]:
        if stream == TOKENS_STREAM:
            token = token_after(tokens, event)
            tokens[token.created.sha256] = token
        elif not isinstance(event, ContentRead):
            raise InconsistentLog(f"{event.type} has no place in {stream}")
        return iter(())

    count, findings = _walk(stream, records, take)
    return RunAudit(stream, count, None, findings)


def _walk(
    stream: str,
    records: Iterable[Record],
    take: Callable[[int, ev.Event], Iterator[_Mismatch]],
    findings: list[Finding] | None = None,
) -> tuple[int, list[Finding]]:
    """Check the chain, and hand each event that can be read to `take`."""
    findings = [] if findings is None else findings
    head, count = Head(), 0
    chain_is_whole, later_format = True, None
    for stored in records:
        # In SQLite, an edited column can hold a value of any type.
        record = (
            stored if type(stored.version) is int else stored._replace(version=head.version + 1)
        )
        if (broken := _check_link(head, stored)) is not None:
            chain_is_whole = False
            findings.append(Finding(stream, record.version, *broken))
        try:
            for mismatch in take(record.version, _decode_known(record)):
                findings.append(Finding(stream, record.version, *mismatch))
        except (UnreadableEvent, InconsistentLog) as error:
            if type(error) is UnreadableEvent:
                later_format = later_format or f"event {record.version} of {stream}: {error}"
            problem = label(record.type), str(error)
            findings.append(Finding(stream, record.version, "inconsistent", *problem))
        head, count = record.head, count + 1

    # Only now is it known: an edit that was hashed again breaks the link of the event after it.
    if later_format is not None and chain_is_whole:
        raise NewerFormat(later_format)
    return count, findings


class _RunReplay:
    """Checks each event of a run against the state before it, and then folds it in."""

    def __init__(
        self, run_id: str, streams: Streams, follow: Follow | None, findings: list[Finding]
    ) -> None:
        self._run_id, self._streams, self._is_first = run_id, streams, True
        self._follow, self._findings = follow, findings
        self.state: RunState | None = None
        self._calls: CorrectableCalls | None = None
        self.start_refusal: Halt | None = None  # due, and not yet seen
        self.start_notices: list[ev.LimitNotice] = []  # likewise

    def take(self, version: int, event: ev.Event) -> Iterator[_Mismatch]:
        is_first, self._is_first = self._is_first, False
        if self.state is None:
            if is_first:
                self.state = fold([event])
                yield from self._check(self.state, event)
            return
        due, self.start_refusal = self.start_refusal, None
        if due is not None and not isinstance(event, ev.HaltEvent):
            yield "halt_missed", "the run was started", due.model_dump(mode="json")
        self.state.version = version - 1  # keep naming the right events after a gap
        yield from self._check(self.state, event)
        apply(self.state, event)
        self._calls = self._calls or CorrectableCalls(self.state.started.limits)
        if isinstance(event, ev.CallRepriced):
            yield from _check_correction(self._calls, event)
        self._calls.take(version, event)

    def _check(self, state: RunState, event: ev.Event) -> Iterator[_Mismatch]:
        run_id, streams = self._run_id, self._streams
        try:
            shared_state = shared_audit.shared_state_of(state.started, event, streams)
            request = None if isinstance(event, ev.HaltEvent) else request_behind(event)
            yield from _check_event(state, event, request, shared_state)
            if request is not None or self.start_notices or isinstance(event, ev.LimitNotice):
                yield from self._check_notices(state, event, request, shared_state)
            if event is state.started:
                self.start_refusal = decide(state, _START, event.at, shared_state)
                if self.start_refusal is None:
                    self.start_notices = notices_due(state, _START, event.at, shared_state)
                yield from shared_audit.check_binding(state.started, streams)
            elif isinstance(event, ev.BudgetsBound):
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
    ) -> Iterator[_Mismatch]:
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
                yield from _compare("wrong_numbers", _notice_fields(event), _notice_fields(due[0]))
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


def _missed(notice: ev.LimitNotice) -> _Mismatch:
    return "notice_missed", f"no {notice.type}", notice.halt.model_dump(mode="json")


def request_behind(event: ev.Event) -> Request | None:
    """The request that an event admitted or refused, if it records a decision."""
    if not ev.is_run_event(event):
        return None
    match event:
        case ev.StepStarted():
            return _PLAIN_STEP if event.place is None else StepRequest(place=event.place)
        case ev.StepFinished() | ev.ModelCompleted() | ev.ToolFinished():
            return None  # as below, but these are too common to wait for the cases between
        case ev.ModelDispatched() | ev.RetryScheduled() | ev.HaltEvent():
            return event.request
        case ev.ToolStarted():
            return None if event.taken_for_answer else request_of(event)
        case ev.ToolEntered():
            return ProceedRequest()
        case (
            ev.RunResumed()
            | ev.ApprovalDecided(decision="approved" | "skipped")
            | ev.ApprovalDecided(goes_on=True)
        ):
            return ApprovalCheck()
        case ev.RunFinished(status="completed" | "failed", abandoned=False):
            return ExitRequest(failed=event.status == "failed")
        case ev.TurnStarted():
            return StartRequest() if event.is_first else TurnRequest()
        case ev.TurnEnded(status="completed" | "failed", abandoned=False):
            return ExitRequest(failed=event.status == "failed")
        case (
            ev.RunStarted()
            | ev.RunFinished()
            | ev.TurnEvent()
            | ev.DecisionMade()
            | ev.BudgetsBound()
            | ev.DecisionInvalid()
            | ev.PolicyDecided()
            | ev.ApprovalRequested()
            | ev.ApprovalDecided()
            | ev.ModelFailed()
            | ev.CallRepriced()
            | ev.ToolPaused()
            | ev.ToolReturned()
            | ev.ToolSettled()
            | ev.ChildEvent()
            | ev.StepImported()
            | ev.Amendment()
            | ev.EndImported()
            | ev.LimitNotice()
        ):
            return None
        case _:
            assert_never(event)


def _decode_known(record: Record) -> ev.Event:
    event = decode(record)
    if isinstance(event, ev.RunStarted) and not 1 <= event.rules <= RULES_VERSION:
        problem = MalformedEvent if event.rules < 1 else UnreadableEvent
        raise problem(f"it was decided by version {event.rules} of the rules")
    return event


def _check_link(head: Head, record: Record) -> _Mismatch | None:
    if record.version != head.version + 1:
        version = record.version if type(record.version) is int else label(record.version)
        return "missing_event", {"version": version}, {"version": head.version + 1}
    if record.hash != (computed := link_hash(head.hash, *record[:4])):
        return "broken_chain", {"hash": label(record.hash)}, {"hash": computed}
    return None


def _check_event(
    state: RunState, event: ev.Event, request: Request | None, shared_state: SharedState
) -> Iterator[_Mismatch]:
    if not ev.is_run_event(event):
        return  # the fold refuses it
    if isinstance(event, ev.HaltEvent):
        yield from _check_halt(state, event, shared_state)
    elif request is not None:
        if event.saw:
            shared_state = shared_state.only(involved(state.started, request))
        if (due := decide(state, request, event.at, shared_state)) is not None:
            yield "halt_missed", f"admitted as {event.type}", due.model_dump(mode="json")
        elif state.ended and not is_wrap_up(request):
            yield "halt_missed", f"admitted as {event.type}", f"already {state.status}"
        elif state.is_idle and not (
            isinstance(event, _MAY_MEET_AN_IDLE_RUN) or is_wrap_up(request)
        ):
            yield "inconsistent", event.type, "the run was idle"
        elif state.approval_state.paused and not (
            state.is_idle or isinstance(request, ApprovalCheck)
        ):
            yield "no_grant", f"admitted as {event.type}", "the run was waiting for a person"

    if (objection := objection_to_grant(state, event)) is not None:
        yield "no_grant", event.type, objection
    if (objection := objection_to_tool_event(state, event)) is not None:
        yield "inconsistent", event.type, objection

    match event:
        case ev.StepStarted() | ev.StepFinished():
            pass  # as in the last case, but these are too common to wait for the cases between
        case ev.ModelDispatched():
            yield from _check_dispatch(state, event)
        case ev.ModelCompleted() | ev.ModelFailed():
            yield from _check_outcome(state, event)
        case ev.RetryScheduled():
            waits = {"wait_ms": event.wait_ms}, {"wait_ms": event.request.wait_ms}
            yield from _compare("wrong_numbers", *waits)
        case ev.ToolStarted():
            yield from _check_permission(state, event)
        case ev.ToolFinished() | ev.ToolReturned() | ev.ToolSettled():
            yield from _check_tool_charge(state, event)
        case ev.ApprovalDecided(decision="expired"):
            due = decide(state, ApprovalCheck(), event.at)
            yield from _compare_halts(event.expiry, due, "the approval had not expired")
        case ev.RunResumed() if not (state.approval_state.paused or state.is_reopened):
            yield from _check_lapse(event.lapse)
        case ev.TurnEnded(status="waiting", reason=None, lapse=None) if state.stop_reason is None:
            pass  # the fold requires its request
        case ev.RunFinished() | ev.TurnEnded():
            yield from _check_ending(state, event)
            if isinstance(event, ev.TurnEnded) and event.abandoned:
                yield from _check_lapse(event.lapse)
        case ev.Amendment() if not event.by.strip():
            yield "no_grant", f"{event.type} by nobody", "only a named person can do this"
        case (
            ev.RunStarted()
            | ev.RunResumed()
            | ev.TurnEvent()
            | ev.DecisionMade()
            | ev.BudgetsBound()
            | ev.DecisionInvalid()
            | ev.PolicyDecided()
            | ev.ApprovalRequested()
            | ev.ApprovalDecided()
            | ev.CallRepriced()
            | ev.ToolEntered()
            | ev.ToolPaused()
            | ev.ChildEvent()
            | ev.StepImported()
            | ev.Amendment()
            | ev.EndImported()
            | ev.LimitNotice()
            | ev.HaltEvent()
        ):
            pass  # it claims nothing beyond its decision, and its place in the fold
        case _:
            assert_never(event)


def _check_lapse(lapse: ev.Lapse | None) -> Iterator[_Mismatch]:
    if lapse is None or lapse.expired_ms > lapse.seen_ms:
        lease = lapse.model_dump() if lapse else "no lapse"
        yield "wrong_takeover", lease, "a run is taken over only after its lease lapses"


def _check_halt(
    state: RunState, event: ev.HaltEvent, shared_state: SharedState
) -> Iterator[_Mismatch]:
    due = decide(state, event.request, event.at, shared_state)
    yield from _compare_halts(event.halt, due, f"the {event.request.kind} request is admitted")
    expected = ev.halt_event_type(event)
    if due is not None and due.reason == event.reason and not isinstance(event, expected):
        yield "wrong_reason", {"type": event.type}, {"type": expected.type}


def _compare_halts(halt: Halt | None, due: Halt | None, if_not_due: str) -> Iterator[_Mismatch]:
    recorded = halt.model_dump(mode="json") if halt else {}
    if due is None:
        yield "halt_not_due", recorded, if_not_due
    elif due.reason != recorded.get("reason"):
        yield "wrong_reason", recorded, due.model_dump(mode="json")
    else:
        yield from _compare("wrong_numbers", recorded, due.model_dump(mode="json"))


def _check_permission(state: RunState, event: ev.ToolStarted) -> Iterator[_Mismatch]:
    """Check that the policy or a person had allowed this tool to start."""
    approval_state = state.approval_state
    if event.index is None:
        # A tool may call others through the gate, but not the one that the policy held back.
        held_back = (v.name for v in approval_state.verdicts.values() if v.decision != "allow")
        if event.name in held_back and not state.open_tools and not event.observed:
            yield "no_grant", f"{event.name} started", "the policy had not allowed it"
    elif not approval_state.permits(event.index, event.name, event.arguments):
        replayed = "neither the policy nor an unused grant allows these arguments"
        yield "no_grant", f"{event.name} started", replayed
    elif not state.timed_out.clears(approval_state, event.index, event.name, event.arguments):
        replayed = "it repeats a call that timed out, and nobody approved a second try"
        yield "no_grant", f"{event.name} started", replayed
    else:
        grant = approval_state.grant_for(event.index, event.name, event.arguments)
        yield from _compare("no_grant", {"approval": event.approval}, {"approval": grant})


def _check_tool_charge(state: RunState, event: ev.ToolSettlement) -> Iterator[_Mismatch]:
    due = charge_tool(state.tool_bills.get(event.call), event)
    if event.charge and due:
        yield from _compare("wrong_charge", event.charge.model_dump(), due.model_dump())
    elif event.charge or due:
        recorded, replayed = (c.model_dump() if c else "no charge" for c in (event.charge, due))
        yield "wrong_charge", recorded, replayed


def _check_dispatch(state: RunState, event: ev.ModelDispatched) -> Iterator[_Mismatch]:
    if event.step not in state.open_steps and not (state.ended or event.request.wrap_up):
        yield "inconsistent", event.type, f"step {event.step} is not open"
    cap, hold = output_cap(event.request, state.limits), project(event.request, state.limits)
    if (event.max_output_tokens, event.hold) != (cap, hold):
        yield from _compare(
            "wrong_charge",
            {"max_output_tokens": event.max_output_tokens, **event.hold.model_dump()},
            {"max_output_tokens": cap, **hold.model_dump()},
        )


def _check_outcome(
    state: RunState, event: ev.ModelCompleted | ev.ModelFailed
) -> Iterator[_Mismatch]:
    call = open_call(state, event.call)
    charge = charge_of(call, event)
    recorded, replayed = dict(vars(event.charge)), dict(vars(charge))
    if isinstance(event, ev.ModelCompleted):
        recorded |= {"overrun_tokens": event.overrun_tokens, "overrun_micros": event.overrun_micros}
        replayed["overrun_tokens"], replayed["overrun_micros"] = overrun(call.hold, charge)
        recorded["listed_micros"] = event.listed_micros
        replayed["listed_micros"] = listed_micros(call.dispatched.request, call.hold, event)
    elif event.status is not None:
        recorded["outcome"], replayed["outcome"] = (
            event.outcome,
            outcome_of_status(event.status, state.started.rules),
        )
    yield from _compare("wrong_charge", recorded, replayed)


def _check_correction(calls: CorrectableCalls, event: ev.CallRepriced) -> Iterator[_Mismatch]:
    due = calls.repricing(event.call, event.model, event.price, is_tool=event.tool)
    if isinstance(due, str):
        yield "wrong_charge", f"call {event.call} was repriced", f"it cannot be: {due}"
    else:
        replayed = due._asdict() | {"outcome_saw": dict(due.outcome_saw)}
        recorded = {name: getattr(event, name) for name in replayed}
        yield from _compare(
            "wrong_charge", recorded | {"outcome_saw": dict(event.outcome_saw)}, replayed
        )


def _check_ending(state: RunState, event: ev.RunFinished | ev.TurnEnded) -> Iterator[_Mismatch]:
    recorded = {"status": event.status, "reason": event.reason}
    reason = state.stop_reason or event.reason
    if reason is not None and reason not in ENDINGS:
        yield "wrong_reason", recorded, f"{reason!r} is no reason for which a run ends"
    elif state.started.rules < 2 and reason in _SINCE_RULES_2:
        yield "wrong_reason", recorded, f"{reason!r} is no reason in version 1 of the rules"
    elif state.started.rules >= 2 and event.abandoned != (reason == "process_lost"):
        yield (
            "wrong_reason",
            recorded,
            "'process_lost' is for the runs that recover ends, all of them",
        )
    elif isinstance(event, ev.RunFinished) and _leaves_the_run_idle(state, reason):
        yield "wrong_reason", recorded, "this ends only the turn of a keyed run"
    elif state.stop_reason is None and reason not in (*_NEED_NO_HALT, *_SINCE_RULES_2):
        yield "halt_not_due", recorded, "no halt was recorded before it"
    elif recorded != (replayed := {"status": status_after(reason), "reason": reason}):
        yield "wrong_reason", recorded, replayed


def _leaves_the_run_idle(state: RunState, reason: str | None) -> bool:
    if state.stop_reason is not None or state.started.key is None:
        return ends_only_the_turn(state.started, state.halt)
    return reason != "operator_cancelled" and not (reason is None and state.is_idle)


def _compare(kind: Kind, recorded: dict[str, Any], replayed: dict[str, Any]) -> Iterator[_Mismatch]:
    """Report the fields that differ, if any do."""
    if names := [name for name in recorded if recorded[name] != replayed[name]]:
        yield kind, {n: recorded[n] for n in names}, {n: replayed[n] for n in names}
