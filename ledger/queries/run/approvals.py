"""What a driven run's policy and its approvers decided, and how the run changed hands."""

from collections.abc import Iterator
from datetime import datetime

from ledger.queries.rows import JsonRow, ms_between
from ledger.queries.run.calls import with_content
from ledger.queries.run.history import History
from projections import events as ev
from projections.approvals import Approval, approval_digest
from projections.halts import describe
from projections.requests import ApprovalCheck
from projections.rules import gauges
from projections.state import RunState


def interventions(history: History) -> Iterator[JsonRow]:
    """Timeline items. A verdict that allows is left out, and a denial is an observation."""
    step, since, name = None, history.state.started.at, None
    for version, event in history.entries:
        place = {"version": version, "at": event.at, "step": step}
        match event:
            case ev.StepStarted():
                step = event.step
            case ev.StepFinished() if event.step == step:
                step = None
            case ev.PolicyDecided(decision="abort"):
                yield {"kind": "policy_abort", **place, **_proposal(event)}
            case ev.ApprovalRequested():
                since, name = event.at, event.name
                asked = {"approval": event.approval, "repeats": event.repeats}
                yield {"kind": "approval_request", **place, **_proposal(event), **asked}
            case ev.ApprovalDecided():
                answer = event.model_dump(include={"approval", "decision", "by", "note"})
                waited = {"name": name, "waited_ms": ms_between(since, event.at)}
                yield {"kind": "approval_decision", **place, **answer, **waited}
                since = event.at
            case ev.RunResumed():
                kind = "resume" if event.lapse is None else "takeover"
                yield {"kind": kind, **place, "owner": event.owner}
            case ev.ChildStarted(run_version=1, parent=history.run_id):
                yield {"kind": "sub_run", **place, "id": event.run_id}


def waiting_for(history: History, now: datetime) -> JsonRow | None:
    approval = history.state.approval_state.approval
    if history.status != "waiting" or approval is None:
        return None
    return _approval(history, history.state, approval, now)


def intervention(history: History) -> JsonRow | None:
    """The abort, rejection or expiry that stopped the run."""
    if history.stop is None or (before := history.before_stop) is None:
        return None
    version, event = history.stop
    place = {"version": version, "at": event.at}
    if isinstance(event, ev.PolicyDecided):
        return place | {"decision": "abort"} | with_content(history, _proposal(event))
    if not isinstance(event, ev.ApprovalDecided) or before.approval_state.approval is None:
        return None
    asked = _approval(history, before, before.approval_state.approval, event.at)
    return asked | place | _answer(history, event)


def _approval(history: History, state: RunState, approval: Approval, at: datetime) -> JsonRow:
    """A request as it stands at `at`, with the TTL that then applies."""
    asked, decided = approval.requested, approval.decided
    ttl = next(gauges(state, ApprovalCheck(), at), None)
    return with_content(history, _proposal(asked)) | {
        "approval": asked.approval,
        "digest": approval_digest(history.run_id, asked),
        "repeats": asked.repeats,
        "requested_at": asked.at,
        "answer": decided and {"at": decided.at, **_answer(history, decided)},
        "waited_ms": ms_between(approval.since, at),
        "ttl": ttl and ttl.limit,
        "ttl_ms": ttl and ttl.value,
        "expired": bool(ttl and ttl.fires),
    }


def stop_detail(history: History) -> str | None:
    """The sentence that the log holds on why the run was stopped, if a limit did it."""
    match history.stop and history.stop.event:
        case ev.HaltEvent(detail=detail):
            return detail
        case ev.ApprovalDecided(expiry=expiry) if expiry is not None:
            return describe(expiry, ApprovalCheck())
    return None


def _answer(history: History, decided: ev.ApprovalDecided) -> JsonRow:
    return with_content(history, decided.model_dump(include={"decision", "by", "note"}))


def _proposal(event: ev.ProposedCall) -> JsonRow:
    return event.model_dump(include={"name", "arguments", "effect", "reason"})
