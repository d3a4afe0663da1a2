"""Change a run's limits from outside. Its own process finds out at its next request."""

from datetime import datetime
from typing import TypedDict

from pydantic import ValidationError

from ledger.admin.custody import Attribution, attribute
from ledger.config import in_plain_words
from ledger.context import LedgerContext
from ledger.errors import ChangedMeanwhile, LedgerError
from ledger.gate.draft import Draft
from ledger.gate.writer import RunWriter
from ledger.queries.custody import read_custody
from ledger.queries.run.amendments import LimitChange, amendment_row, limit_changes
from projections import events as ev
from projections.actor import Actor
from projections.limits import Limits
from projections.state import objection_to_amending


class AmendedRun(TypedDict):
    id: str
    status: str
    by: str
    actor: Actor | None
    note: str | None
    at: datetime
    changes: list[LimitChange]  # empty where the run had those values already
    capped_sub_runs: list[str]


def amend_run(
    context: LedgerContext,
    run_id: str,
    limits: Limits,
    by: str,
    note: str | None,
    amendments_seen: int | None = None,
) -> AmendedRun:
    """Change the fields that `limits` was given. If the run has those values, write nothing."""
    check_limits(limits)
    if not limits.model_fields_set:
        raise ValueError('limits sets no field; give what to change, such as Limits(max_cost="8")')
    writer = RunWriter.load(context, run_id)
    signed = sign(writer, by, note)

    def operation(draft: Draft) -> tuple[datetime, list[LimitChange]]:
        draft.require_lock()  # so that "no change" is said of the latest limits
        check_amendments_seen(draft, amendments_seen)
        if objection := objection_to_amending(draft.state):
            raise LedgerError(f"run {run_id} cannot be amended: {objection}; start a new run")
        # Its user's id is gone, so it could not be kept out of the note.
        if read_custody(context.store, run_id).state.erasure is not None:
            raise LedgerError(f"run {run_id} cannot be amended: it was erased; start a new run")
        if changes := checked_changes(draft, limits):
            draft.add(_event(draft, limits, signed))
        return draft.at, changes

    at, changes = writer.commit(operation)
    return describe_amendment(writer, signed, at, changes, pass_cap_down(writer, limits, signed))


def check_amendments_seen(draft: Draft, seen: int | None) -> None:
    """Refuse an act that was chosen before the run's latest amendment or reopening."""
    amendments = draft.state.amendments
    if seen is not None and seen < len(amendments):
        latest = amendment_row(amendments[-1])
        raise ChangedMeanwhile(
            f"the run was {latest['act']} by {latest['by']} after you looked at it; look again"
        )


def check_limits(limits: object) -> None:
    if type(limits) is not Limits:
        raise TypeError(f'limits is a {type(limits).__name__}; give Limits(max_cost="8", ...)')


def checked_changes(draft: Draft, limits: Limits | None) -> list[LimitChange]:
    """What `limits` would change. Fields that are fine alone may not fit the run's others."""
    try:
        return limit_changes(draft.state.limits, limits)
    except ValidationError as error:
        mistake = in_plain_words(error.errors()[0])
        raise LedgerError(f"run {draft.run_id} cannot have these limits: {mistake}") from None


def sign(writer: RunWriter, by: str, note: str | None) -> Attribution:
    if not isinstance(by, str) or not by.strip():
        raise ValueError('by names nobody; give who does this, such as by="ops"')
    if not isinstance(note, str | None):
        raise TypeError(f"note is a {type(note).__name__}; give text")
    return attribute(writer.context.store, [writer.run_id], by, note)


def pass_cap_down(writer: RunWriter, limits: Limits | None, signed: Attribution) -> list[str]:
    """If `limits` made the run's output cap bind anew, amend its sub-runs. Return their ids."""
    in_force, given = writer.state.limits, limits.model_fields_set if limits else set()
    binds_anew = in_force.enforce and given & {"enforce", "max_output_tokens_per_call"}
    cap = in_force.max_output_tokens_per_call if binds_anew else None
    return _cap_sub_runs(writer.context, writer.run_id, cap, signed) if cap else []


def describe_amendment(
    writer: RunWriter,
    signed: Attribution,
    at: datetime,
    changes: list[LimitChange],
    capped_sub_runs: list[str],
) -> AmendedRun:
    return {
        "id": writer.run_id,
        "status": writer.state.status,
        "by": signed.by,
        "actor": signed.actor,
        "note": signed.reason,
        "at": at,
        "changes": changes,
        "capped_sub_runs": capped_sub_runs,
    }


def _event(draft: Draft, limits: Limits, signed: Attribution) -> ev.RunAmended:
    return ev.RunAmended(
        at=draft.at, changes=limits, by=signed.by, actor=signed.actor, note=signed.reason
    )


def _cap_sub_runs(context: LedgerContext, run_id: str, cap: int, signed: Attribution) -> list[str]:
    """A sub-run copies the output cap as it starts, so a lower one must be passed down."""

    def lower(draft: Draft) -> bool:
        draft.require_lock()
        own = draft.state.limits.max_output_tokens_per_call
        if draft.state.ended or objection_to_amending(draft.state) or (own and own <= cap):
            return False
        draft.add(_event(draft, Limits(max_output_tokens_per_call=cap), signed))
        return True

    capped = []
    for (child,) in context.store.select("SELECT id FROM run_rows WHERE parent_id = ?", (run_id,)):
        if RunWriter.load(context, child).commit(lower):
            capped.append(child)
        capped += _cap_sub_runs(context, child, cap, signed)
    return capped
