"""A person's decision on a paused run. It runs nothing: the driver's `resume` does."""

from contextlib import suppress
from typing import Literal

from ledger.context import LedgerContext
from ledger.errors import Halted, LedgerError
from ledger.gate.draft import Draft
from ledger.gate.writer import RunWriter
from ledger.log.actor import find_actor
from ledger.log.content import ContentReader
from ledger.log.json_value import to_json
from ledger.queries.approvals import ApprovalRequest, describe_approval
from projections import events as ev
from projections.approval_expiry import expired_at
from projections.approvals import approval_digest
from projections.requests import ApprovalCheck
from projections.state import RunState
from projections.values import label

Decision = Literal["approved", "skipped", "rejected"]


def decide_approval(
    writer: RunWriter, decision: Decision, by: str, note: str | None, digest: str | None
) -> ev.ApprovalRequested:
    """Record the decision, and return what it is about. An expired request raises `Halted`."""
    if not isinstance(by, str) or not by.strip():
        raise LedgerError("a decision needs the name of whoever makes it")
    asked = _open_request(writer.run_id, writer.state)
    if digest is not None and digest != approval_digest(writer.run_id, asked):
        raise LedgerError(
            f"run {writer.run_id} waits for something other than the digest that was given, so "
            "nothing was decided; look again with: haltledger approvals"
        )
    if decision == "skipped" and asked.repeats is None:
        raise LedgerError(
            f"{asked.name} has not been tried, so there is no second try to skip; "
            "approve or reject it"
        )
    if decision == "approved":
        reader = ContentReader(writer.context.store, writer.run_id)
        reader.exact(asked.arguments, "nothing was approved: the arguments' record")

    actor = find_actor(writer.context.store)

    def operation(draft: Draft) -> None:
        if _open_request(draft.run_id, draft.state) != asked:
            raise LedgerError(
                f"run {draft.run_id} has moved on to another request, so nothing was decided; "
                "look again with: haltledger approvals"
            )
        if decision != "rejected":
            draft.check_or_halt(ApprovalCheck())
        decided = ev.ApprovalDecided(
            at=draft.at,
            approval=asked.approval,
            decision=decision,
            by=label(by),
            actor=actor,
            note=draft.store_content(to_json(note)) if note else None,
        )
        (draft.stop if decision == "rejected" else draft.add)(decided)

    writer.commit(operation)
    return asked


def _open_request(run_id: str, state: RunState) -> ev.ApprovalRequested:
    approval = state.approval_state.approval
    if state.status != "waiting" or approval is None:
        raise LedgerError(
            f"run {run_id} is {state.status}, and waits for nobody; see: haltledger approvals"
        )
    if (decided := approval.decided) is not None:
        raise LedgerError(
            f"{approval.requested.name} in run {run_id} was already {decided.decision} by "
            f"{decided.by}; resume the run, or stop it with: haltledger cancel {run_id}"
        )
    return approval.requested


def answer(
    context: LedgerContext,
    run_id: str,
    decision: Decision,
    by: str,
    note: str | None,
    digest: str | None,
) -> ApprovalRequest:
    """Record the decision, and describe the request as it then stands."""
    writer = RunWriter.load(context, run_id)
    was_expired = expired_at(writer.state, context.now()) is not None
    try:
        decide_approval(writer, decision, by, note, digest)
    except Halted as halt:
        if halt.reason != "approval_expired":
            raise LedgerError(f"nothing was decided, as the run has stopped: {halt}") from None
        was_expired = True
    approval = writer.state.approval_state.approval
    assert approval is not None  # only a resume uses it up, and this writer has seen none
    request = describe_approval(writer.context, writer.run_id, writer.state, approval)
    return request | {"expired": was_expired}


def record_expiry(context: LedgerContext, run_id: str) -> None:
    """End a run whose approval has expired, as the next process to touch it would."""

    def operation(draft: Draft) -> None:
        if expired_at(draft.state, draft.at):
            draft.check_or_halt(ApprovalCheck())

    with suppress(Halted):
        RunWriter.load(context, run_id).commit(operation)
