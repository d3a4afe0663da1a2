"""What waiting runs ask for."""

from collections.abc import Sequence
from datetime import datetime
from typing import TypedDict

from ledger.context import LedgerContext
from ledger.log.content import ContentReader
from ledger.log.run_state import read_state
from ledger.log.store import Store
from ledger.log.streams import read_events
from ledger.queries.rows import ShownContent, shown_content
from ledger.queries.selection import Results, RunFilter, choose_runs, for_each
from projections import events as ev
from projections.actor import Actor
from projections.approvals import Approval, approval_digest
from projections.durations import MILLISECOND
from projections.requests import ApprovalCheck
from projections.rules import gauges
from projections.state import RunState

_WAITING = "finished_at IS NULL AND status = 'waiting'"


class LateResult(TypedDict):
    """What the first try of a tool gave, after it had been given up."""

    at: datetime
    outcome: str
    result: ShownContent


class ApprovalRequest(TypedDict):
    """The tool call that a run waits to make, and the decision on it if there is one."""

    id: str
    name: str
    status: str
    tool: str
    effect: str
    arguments: ShownContent  # those that would run
    asked_arguments: ShownContent | None  # where the approver changed them
    keyed: bool
    why: ShownContent | None
    digest: str
    requested_at: datetime
    expires_at: datetime | None
    expired: bool
    second_try: bool
    late_result: LateResult | None
    decision: str | None
    decided_by: str | None
    decided_actor: Actor | None
    decided_at: datetime | None
    note: ShownContent | None


def list_approvals(context: LedgerContext, names: Sequence[str]) -> Results[ApprovalRequest]:
    """List waiting runs, oldest first. The read models only find them: the rest is from the log."""

    def waiting(run_id: str) -> ApprovalRequest | None:
        state = read_state(context.store, run_id)
        approval = state.approval_state.approval
        if state.status != "waiting" or approval is None:
            return None
        return describe_approval(context, run_id, state, approval)

    return for_each(choose_runs(context.store, names, RunFilter(), _WAITING), waiting)


def describe_approval(
    context: LedgerContext, run_id: str, state: RunState, approval: Approval
) -> ApprovalRequest:
    asked, decided = approval.requested, approval.decided
    reader = ContentReader(context.store, run_id)
    expires_at, expired = None, False
    for ttl in () if state.ended else gauges(state, ApprovalCheck(), context.now()):
        if ttl.value is not None:
            expires_at, expired = approval.since + ttl.value * MILLISECOND, ttl.fires
    if decided and decided.expiry and decided.expiry.value:
        expires_at = asked.at + decided.expiry.value * MILLISECOND
    return {
        "id": run_id,
        "name": state.started.name,
        "status": "expired" if expired and state.status == "waiting" else state.status,
        "tool": asked.name,
        "effect": asked.effect,
        "arguments": shown_content(reader, approval.arguments),
        "asked_arguments": (
            shown_content(reader, asked.arguments) if decided and decided.arguments else None
        ),
        "keyed": state.started.key is not None,
        "why": shown_content(reader, asked.reason) if asked.reason else None,
        "digest": approval_digest(run_id, asked),
        "requested_at": asked.at,
        "expires_at": expires_at,
        "expired": expired,
        "second_try": asked.repeats is not None,
        "late_result": _late_result(context.store, run_id, reader, asked.repeats),
        "decision": decided.decision if decided else None,
        "decided_by": decided.by if decided else None,
        "decided_actor": decided.actor if decided else None,
        "decided_at": decided.at if decided else None,
        "note": shown_content(reader, decided.note) if decided and decided.note else None,
    }


def _late_result(
    store: Store, run_id: str, reader: ContentReader, call: int | None
) -> LateResult | None:
    if call is None:
        return None
    for _, event in read_events(store, run_id):
        if isinstance(event, ev.ToolReturned) and event.call == call:
            result = shown_content(reader, event.result)
            return {"at": event.at, "outcome": event.outcome, "result": result}
    return None
