"""Lift a run's halt. The run then has no owner, until a process takes it up."""

from datetime import datetime

from ledger.admin.amend import AmendedRun, check_limits, checked_changes, describe, sign
from ledger.context import LedgerContext
from ledger.errors import LedgerError
from ledger.gate.draft import Draft
from ledger.gate.resume import way_to_go_on
from ledger.gate.writer import RunWriter
from ledger.log.store import Store
from ledger.queries.custody import read_custody
from ledger.queries.run.amendments import LimitChange
from projections import events as ev
from projections.limits import Limits
from projections.requests import ProceedRequest
from projections.state import objection_to_reopening


class ReopenedRun(AmendedRun):
    lifted_reason: str | None
    go_on_with: str


def reopen_run(
    context: LedgerContext, run_id: str, limits: Limits | None, by: str, note: str | None
) -> ReopenedRun:
    """Lift the halt, and in the same event change the fields that `limits` was given."""
    if limits is not None:
        check_limits(limits)
    writer = RunWriter.load(context, run_id)
    signed = sign(writer, by, note)

    def operation(draft: Draft) -> tuple[str | None, datetime, list[LimitChange]]:
        draft.require_lock()  # which an erasure takes too
        if obstacle := _obstacle(context.store, draft):
            raise LedgerError(f"run {run_id} cannot be reopened: {obstacle}")
        reason, changes = draft.state.stop_reason, checked_changes(draft, limits)
        draft.add(
            ev.RunReopened(
                at=draft.at,
                changes=limits if changes else None,
                by=signed.by,
                actor=signed.actor,
                note=signed.reason,
            )
        )
        return reason, draft.at, changes

    reason, at, changes = writer.commit(operation)
    return {
        **describe(writer, limits, signed, at, changes),
        "lifted_reason": reason,
        "go_on_with": way_to_go_on(run_id, writer.state.started),
    }


def _obstacle(store: Store, draft: Draft) -> str | None:
    if objection := objection_to_reopening(draft.state):
        is_live = not draft.state.ended
        return f"{objection}; {'use amend to change its limits' if is_live else 'start a new run'}"
    custody = read_custody(store, draft.run_id)
    if custody.is_damaged:
        return "the record of its holds and erasure is damaged; see: haltledger audit"
    if custody.state.erasure is not None:
        return "it was erased; start a new run"
    for run_id, ancestor in draft.shared_state(ProceedRequest()).ancestors.items():
        if ancestor.status == "halted":
            return f"its ancestor {run_id} is halted; reopen that first"
        if ancestor.status == "cancelled":
            return f"its ancestor {run_id} was cancelled; start a new run"
    return None
