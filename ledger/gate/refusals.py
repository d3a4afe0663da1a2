"""The exception for a request on a run that has ended, or that has passed to another process."""

from ledger.context import LedgerContext
from ledger.errors import ApprovalNeeded, Halted, LedgerError, Superseded
from ledger.gate.partial_results import PartialResults
from ledger.log.content import ContentReader
from projections.events import HaltEvent
from projections.halts import describe
from projections.reasons import ENDINGS
from projections.requests import ApprovalCheck
from projections.run_state import RunState


def refusal_of(
    context: LedgerContext, run_id: str, state: RunState, partial_results: PartialResults
) -> Halted | LedgerError:
    """The exception to raise: `Halted` if the run was stopped, or else a `LedgerError`."""
    approval = state.approval_state.approval
    if state.started.key and state.status == "waiting" and approval and not approval.decided:
        detail = f"{approval.requested.name} waits for a person"
        message = "This needs a person's approval. We can go on once they have decided."
        return ApprovalNeeded(
            "approval_needed", detail, run_id, message, True, partial_results.so_far()
        )
    finished = state.finished or state.turn.ended
    if finished is None or finished.abandoned:
        return Superseded(
            f"this process no longer owns run {run_id}, so it can start nothing; "
            f"see what became of it with: haltledger show {run_id}"
        )
    if finished.reason is None or finished.status == "failed":
        what = "run" if state.finished else "this turn of run"
        return LedgerError(
            f"{what} {run_id} has ended as {finished.status}; "
            "make its calls inside its `with` block, or start a new run"
        )
    ending = ENDINGS[finished.reason]
    if (halt := _halt(state)) is not None and halt.waits_for_calls_in_flight:
        busy = "Too much is going on at once. Please try again in a moment."
        ending = ending._replace(message=busy, retryable=True)
    return Halted(
        finished.reason,
        _detail(state, ContentReader(context.store, run_id)),
        run_id,
        context.messages.get(finished.reason, ending.message),
        ending.retryable,
        partial_results.so_far(),
    )


def without_wrap_up(refusal: Halted | LedgerError, why: str) -> Halted | LedgerError:
    """The run's halt again, with the reason that a wrap-up call was refused too."""
    if not isinstance(refusal, Halted):
        return LedgerError(f"there can be no wrap-up call: {why}")
    detail = f"there can be no wrap-up call: {why}"
    return Halted(
        refusal.reason, detail, refusal.run_id, refusal.message, refusal.retryable, refusal.partial
    )


def _halt(state: RunState) -> HaltEvent | None:
    """The halt that ended the run, or else its turn."""
    return state.halt if state.finished else state.turn.halt


def _detail(state: RunState, content: ContentReader) -> str:
    if (halt := _halt(state)) is not None:
        return halt.detail
    for verdict in state.approval_state.verdicts.values():
        if verdict.decision == "abort":
            reason = content.read(verdict.reason).value
            return f"the policy stopped the run at {verdict.name}: {reason or 'no reason kept'}"
    approval = state.approval_state.approval
    if state.stop_reason and approval and (decided := approval.decided):
        if decided.expiry is not None:
            return describe(decided.expiry, ApprovalCheck())
        return f"{decided.by} rejected {approval.requested.name}"
    if (ending := state.finished or state.turn.ended) and ending.reason == "caller_cancelled":
        return "its caller hung up, or its task was cancelled"
    return f"cancelled by {(state.finished and state.finished.by) or 'an operator'}"
