"""Lift a run's halt. The run then has no owner, until a process takes it up."""

from collections.abc import Iterator
from datetime import datetime

from ledger.admin.amend import (
    AmendedRun,
    check_amendments_seen,
    check_limits,
    checked_changes,
    describe_amendment,
    pass_cap_down,
    sign,
)
from ledger.context import LedgerContext
from ledger.errors import LedgerError
from ledger.gate.draft import Draft
from ledger.gate.resume import way_to_go_on
from ledger.gate.writer import RunWriter
from ledger.queries.custody import read_custody
from ledger.queries.run.acts import obstacle_to_reopening
from ledger.queries.run.amendments import LimitChange
from projections import events as ev
from projections.limits import Limits
from projections.requests import ProceedRequest


class ReopenedRun(AmendedRun):
    lifted_reason: str | None
    go_on_with: str


def reopen_run(
    context: LedgerContext,
    run_id: str,
    limits: Limits | None,
    by: str,
    note: str | None,
    amendments_seen: int | None = None,
) -> ReopenedRun:
    """Lift the halt, and in the same event change the fields that `limits` was given."""
    if limits is not None:
        check_limits(limits)
    writer = RunWriter.load(context, run_id)
    signed = sign(writer, by, note)

    def operation(draft: Draft) -> tuple[str | None, datetime, list[LimitChange]]:
        draft.require_lock()  # which an erasure takes too
        check_amendments_seen(draft, amendments_seen)
        custody = read_custody(context.store, run_id)
        if obstacle := obstacle_to_reopening(draft.state, custody, _ancestor_statuses(draft)):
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
        **describe_amendment(writer, signed, at, changes, pass_cap_down(writer, limits, signed)),
        "lifted_reason": reason,
        "go_on_with": way_to_go_on(run_id, writer.state.started),
    }


def _ancestor_statuses(draft: Draft) -> Iterator[tuple[str, str]]:
    for run_id, ancestor in draft.shared_state(ProceedRequest()).ancestors.items():
        yield run_id, ancestor.status
