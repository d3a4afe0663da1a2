"""What a driven run waits for, or which decision of its policy or an approver stopped it."""

from datetime import datetime
from typing import Literal, TypedDict

from ledger.queries.rows import ShownContent, ms_between
from ledger.queries.run.calls import Proposal, describe_proposal
from ledger.queries.run.history import History
from projections import events as ev
from projections.actor import Actor
from projections.approvals import Approval, approval_digest
from projections.halts import describe
from projections.requests import ApprovalCheck
from projections.rules import gauges
from projections.run_state import RunState


class Answer(TypedDict):
    decision: Literal["approved", "skipped", "rejected", "expired"]
    by: str | None
    actor: Actor | None
    note: ShownContent | None
    edited_arguments: ShownContent | None


class DatedAnswer(Answer):
    at: datetime


class ApprovalRequest(Proposal):
    approval: int
    digest: str
    repeats: int | None
    requested_at: datetime
    answer: DatedAnswer | None
    waited_ms: int
    ttl: str | None
    ttl_ms: int | None
    expired: bool
    keyed: bool


class PolicyAbort(Proposal):
    version: int
    at: datetime
    decision: Literal["abort"]


class RefusedApproval(ApprovalRequest, DatedAnswer):
    version: int


Intervention = PolicyAbort | RefusedApproval


def waiting_for(history: History, now: datetime) -> ApprovalRequest | None:
    approval = history.state.approval_state.approval
    if history.state.status != "waiting" or approval is None:
        return None
    return _request(history, history.state, approval, now)


def intervention(history: History) -> Intervention | None:
    """The abort, rejection or expiry that stopped the run."""
    if history.stop is None or (before := history.before_stop) is None:
        return None
    version, event = history.stop
    if isinstance(event, ev.PolicyDecided):
        proposal = describe_proposal(history, event)
        return {"version": version, "at": event.at, "decision": "abort", **proposal}
    if not isinstance(event, ev.ApprovalDecided) or before.approval_state.approval is None:
        return None
    asked = _request(history, before, before.approval_state.approval, event.at)
    return {**asked, "version": version, "at": event.at, **describe_answer(history, event)}


def stop_detail(history: History) -> str | None:
    """The sentence that the log holds on why the run was stopped, if a limit did it."""
    match history.stop and history.stop.event:
        case ev.HaltEvent(detail=detail):
            return detail
        case ev.ApprovalDecided(expiry=expiry) if expiry is not None:
            return describe(expiry, ApprovalCheck())
    return None


def describe_answer(history: History, decided: ev.ApprovalDecided) -> Answer:
    return {
        "decision": decided.decision,
        "by": decided.by,
        "actor": decided.actor,
        "note": history.content(decided.note),
        "edited_arguments": history.content(decided.arguments),
    }


def _request(
    history: History, state: RunState, approval: Approval, at: datetime
) -> ApprovalRequest:
    """A request as it stands at `at`, with the TTL that then applies."""
    asked, decided = approval.requested, approval.decided
    ttl = next(gauges(state, ApprovalCheck(), at), None)
    return {
        **describe_proposal(history, asked),
        "approval": asked.approval,
        "digest": approval_digest(history.run_id, asked),
        "repeats": asked.repeats,
        "requested_at": asked.at,
        "answer": {"at": decided.at, **describe_answer(history, decided)} if decided else None,
        "waited_ms": ms_between(approval.since, at),
        "ttl": ttl.limit if ttl else None,
        "ttl_ms": ttl.value if ttl else None,
        "expired": ttl is not None and ttl.fires,
        "keyed": state.started.key is not None,
    }
