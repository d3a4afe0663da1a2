"""A person's decision on a paused run. It runs nothing: a resume or a later turn does."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from ledger.admin.edited_arguments import checked_edit
from ledger.context import LedgerContext
from ledger.driver.progress import read_progress
from ledger.errors import ChangedMeanwhile, Halted, LedgerError, StoreUnavailable
from ledger.gate.draft import Draft
from ledger.gate.writer import RunWriter
from ledger.log.actor import find_actor
from ledger.log.content import INEXACT, ContentReader
from ledger.log.json_value import JsonValue, to_json
from ledger.log.streams import read_events
from ledger.queries.approvals import ApprovalRequest, describe_approval
from projections import events as ev
from projections.approval_expiry import expired_at
from projections.approvals import approval_digest
from projections.halts import describe
from projections.requests import ApprovalCheck, ProceedRequest
from projections.rules import decide
from projections.run_state import RunState
from projections.turns import ends_only_the_turn
from projections.values import label

Decision = Literal["approved", "skipped", "rejected"]


class Answer(NamedTuple):
    """What a person says to a request."""

    decision: Decision
    by: str
    note: str | None = None
    digest: str | None = None  # of the request that they saw
    arguments: Mapping[str, Any] | None = None  # in place of those that were asked for
    go_on: bool = False  # after a rejection


def decide_approval(writer: RunWriter, given: Answer) -> None:
    """Record the decision. An expired request raises `Halted`."""
    decision, by, note, digest, arguments, go_on = given
    if not isinstance(by, str) or not by.strip():
        raise LedgerError("a decision needs the name of whoever makes it")
    asked = _request_seen(writer, digest)
    if decision == "skipped" and asked.repeats is None:
        raise LedgerError(
            f"{asked.name} has not been tried, so there is no second try to skip; "
            "approve or reject it"
        )
    if go_on and asked.repeats is not None:
        raise LedgerError(
            f"{asked.name} may already have taken effect, so the agent cannot be told that it "
            "was rejected; to go on without a second try, approve with skip"
        )
    if (arguments is not None or go_on) and writer.state.started.rules < 2:
        raise LedgerError(
            f"run {writer.run_id} began under an earlier release, so its request can only be "
            "approved as it is, or rejected with the run"
        )
    reader = ContentReader(writer.context.store, writer.run_id)
    cancels, edited = decision == "rejected" and not go_on, None
    if decision == "approved":
        reader.exact(asked.arguments, "nothing was approved: the arguments' record")
    if not cancels and writer.state.started.is_driven:
        _require_resumable(writer, reader)
    if arguments is not None:
        if decision != "approved" or asked.repeats is not None:
            raise LedgerError("a second try keeps the arguments of the first; give none")
        edited = checked_edit(asked.name, arguments, _schema(reader, asked))

    actor = find_actor(writer.context.store)

    def operation(draft: Draft) -> None:
        if _open_request(draft.run_id, draft.state) != asked:
            raise ChangedMeanwhile(
                f"run {draft.run_id} has moved on to another request, so nothing was decided; "
                "look again with: haltledger approvals"
            )
        if not cancels:
            draft.check_or_halt(ApprovalCheck())
            _require_open_limits(draft)
        decided = ev.ApprovalDecided(
            at=draft.at,
            approval=asked.approval,
            decision=decision,
            by=label(by),
            actor=actor,
            note=draft.store_content(to_json(note)) if note else None,
            arguments=edited and _keep_edit(draft, asked, edited),
            goes_on=go_on,
        )
        (draft.stop if cancels else draft.add)(decided)

    writer.commit(operation)


def preview_edit(
    context: LedgerContext, run_id: str, digest: str, arguments: Mapping[str, Any]
) -> Any:
    """What would run if these arguments were approved. It writes nothing."""
    asked = _request_seen(RunWriter.load(context, run_id), digest)
    schema = _schema(ContentReader(context.store, run_id), asked)
    return checked_edit(asked.name, arguments, schema).value()


def _request_seen(writer: RunWriter, digest: str | None) -> ev.ApprovalRequested:
    asked = _open_request(writer.run_id, writer.state)
    if digest is not None and digest != approval_digest(writer.run_id, asked):
        raise ChangedMeanwhile(
            f"run {writer.run_id} waits for something other than the digest that was given, so "
            "nothing was decided; look again with: haltledger approvals"
        )
    return asked


def _require_resumable(writer: RunWriter, reader: ContentReader) -> None:
    events = (event for _, event in read_events(writer.context.store, writer.run_id))
    try:
        read_progress(events, reader)
    except StoreUnavailable:
        raise
    except LedgerError as error:
        raise LedgerError(
            f"nothing was decided, as the run could never be resumed: {error}. Reject it"
        ) from None


def _require_open_limits(draft: Draft) -> None:
    """Refuse where the run's next request would halt it, whatever it asked for."""
    request = ProceedRequest()
    halt = decide(draft.state, request, draft.at, draft.shared_state(request))
    if halt is not None and not ends_only_the_turn(draft.state.started, halt):
        raise LedgerError(
            f"nothing was decided, as run {draft.run_id} could not go on: "
            f"{describe(halt, request)}. Amend the limit first, or reject it"
        )


def _schema(reader: ContentReader, asked: ev.ApprovalRequested) -> Any:
    """None where it is not known. The tool's own check still comes before it runs."""
    kept = reader.read(asked.parameters)
    return kept.value if kept.form == "exact" else None


def _keep_edit(draft: Draft, asked: ev.ApprovalRequested, edited: JsonValue) -> str | None:
    if draft.content.digest(edited.data) == asked.arguments:
        return None
    if (form := draft.content.filtered(edited)[0]) != "exact":
        raise LedgerError(f"nothing was approved: the edit's record {INEXACT[form]}")
    return draft.store_content(edited)


def _open_request(run_id: str, state: RunState) -> ev.ApprovalRequested:
    approval = state.approval_state.approval
    if state.status != "waiting" or approval is None:
        raise ChangedMeanwhile(
            f"run {run_id} is {state.status}, and waits for nobody; see: haltledger approvals"
        )
    if (decided := approval.decided) is not None:
        raise ChangedMeanwhile(
            f"{approval.requested.name} in run {run_id} was already {decided.decision} by "
            f"{decided.by}; go on with the run, or stop it with: haltledger cancel {run_id}"
        )
    return approval.requested


def answer(context: LedgerContext, run_id: str, given: Answer) -> ApprovalRequest:
    """Record the decision, and describe the request as it then stands."""
    writer = RunWriter.load(context, run_id)
    was_expired = expired_at(writer.state, context.now()) is not None
    try:
        decide_approval(writer, given)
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
