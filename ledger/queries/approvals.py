"""What waiting runs ask for."""

from collections.abc import Sequence
from datetime import datetime
from functools import partial
from typing import NamedTuple, TypedDict

from ledger.context import LedgerContext
from ledger.log.content import ContentReader
from ledger.log.run_state import read_state
from ledger.log.statements import read_time, sql_time
from ledger.log.store import Store
from ledger.log.streams import read_events
from ledger.queries.expired import WAITING
from ledger.queries.rows import ShownContent, shown_content
from ledger.queries.selection import Results, RunFilter, choose_runs, for_each
from projections import events as ev
from projections.actor import Actor
from projections.approvals import Approval, approval_digest
from projections.durations import MILLISECOND
from projections.requests import ApprovalCheck
from projections.rules import gauges
from projections.run_state import RunState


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


class ApprovalOutcome(TypedDict):
    """What became of a request. It holds no content."""

    tool: str
    digest: str
    decision: str | None
    decided_by: str | None
    decided_at: datetime | None
    was_edited: bool


class Place(NamedTuple):
    """Where a waiting run stands among the others."""

    last_event_at: datetime
    run_id: str


def list_approvals(context: LedgerContext, names: Sequence[str]) -> Results[ApprovalRequest]:
    """List waiting runs, oldest first. The read models only find them: the rest is from the log."""
    run_ids = choose_runs(context.store, names, RunFilter(), WAITING)
    return for_each(run_ids, partial(waiting_request, context))


def latest_approvals(
    context: LedgerContext, most: int, before: Place | None
) -> tuple[Results[ApprovalRequest], Place | None]:
    """One page of waiting runs, the latest first, and where the next page begins."""
    earlier = " AND (last_event_at, id) < (?, ?)" if before else ""
    rows = context.store.select(
        f"SELECT last_event_at, id FROM run_rows WHERE {WAITING}{earlier} "
        f"ORDER BY last_event_at DESC, id DESC LIMIT {most + 1:d}",
        (sql_time(before.last_event_at), before.run_id) if before else (),
    )
    places = [Place(read_time(at), run_id) for at, run_id in rows[:most]]
    found = for_each([place.run_id for place in places], partial(waiting_request, context))
    return found, places[-1] if len(rows) > most else None


def waiting_request(context: LedgerContext, run_id: str) -> ApprovalRequest | None:
    state = read_state(context.store, run_id)
    approval = state.approval_state.approval
    if state.status != "waiting" or approval is None:
        return None
    return describe_approval(context, run_id, state, approval)


def approval_outcomes(store: Store, run_id: str) -> list[ApprovalOutcome]:
    """Each request that the run has made, oldest first."""
    outcomes: dict[int, ApprovalOutcome] = {}
    for _, event in read_events(store, run_id):
        if isinstance(event, ev.ApprovalRequested):
            outcomes[event.approval] = {
                "tool": event.name,
                "digest": approval_digest(run_id, event),
                "decision": None,
                "decided_by": None,
                "decided_at": None,
                "was_edited": False,
            }
        elif isinstance(event, ev.ApprovalDecided) and event.approval in outcomes:
            outcomes[event.approval] |= {
                "decision": event.decision,
                "decided_by": event.by,
                "decided_at": event.at,
                "was_edited": event.arguments is not None,
            }
    return list(outcomes.values())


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
