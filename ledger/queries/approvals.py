"""What waiting runs ask for."""

from collections.abc import Sequence

from ledger.context import LedgerContext
from ledger.errors import LedgerError
from ledger.gate.writer import RunWriter
from ledger.log.content import ContentReader
from ledger.log.streams import read_events
from ledger.queries.rows import UNREADABLE, JsonRow, ShownContent, shown_content
from ledger.queries.selection import Results, RunFilter, choose_runs, for_each
from projections import events as ev
from projections.approvals import Approval, approval_digest
from projections.durations import MILLISECOND
from projections.requests import ApprovalCheck
from projections.rules import gauges

_WAITING = "finished_at IS NULL AND status = 'waiting'"


def list_approvals(context: LedgerContext, names: Sequence[str]) -> Results[JsonRow]:
    """Oldest run first. The read models only find the runs: what is shown comes from the log."""

    def waiting(run_id: str) -> JsonRow | None:
        writer = RunWriter.load(context, run_id)
        approval = writer.state.approval_state.approval
        if writer.state.status != "waiting" or approval is None:
            return None
        return describe_approval(writer, approval)

    return for_each(choose_runs(context.store, names, RunFilter(), _WAITING), waiting)


def describe_approval(writer: RunWriter, approval: Approval) -> JsonRow:
    state, asked, decided = writer.state, approval.requested, approval.decided
    reader = ContentReader(writer.context.store, writer.run_id)
    expires_at, expired = None, False
    for ttl in () if state.ended else gauges(state, ApprovalCheck(), writer.context.now()):
        if ttl.value is not None:
            expires_at, expired = approval.since + ttl.value * MILLISECOND, ttl.fires
    if decided and decided.expiry and decided.expiry.value:
        expires_at = asked.at + decided.expiry.value * MILLISECOND
    return {
        "id": writer.run_id,
        "name": state.started.name,
        "status": state.status,
        "tool": asked.name,
        "effect": asked.effect,
        "arguments": _checked(reader, asked.arguments),
        "why": asked.reason and _checked(reader, asked.reason),
        "digest": approval_digest(writer.run_id, asked),
        "requested_at": asked.at,
        "expires_at": expires_at,
        "expired": expired,
        "second_try": asked.repeats is not None,
        "late_result": _late_result(writer, reader, asked.repeats),
        "decision": decided and decided.decision,
        "decided_by": decided and decided.by,
        "decided_at": decided and decided.at,
        "note": decided and decided.note and _checked(reader, decided.note),
    }


def _checked(reader: ContentReader, digest: str) -> ShownContent:
    """Somebody acts on what this shows, so content that no longer fits its digest is not shown."""
    content = shown_content(reader, digest)
    try:
        if content["form"] in ("exact", "repr"):
            reader.exact(digest, "content")
    except LedgerError:
        return UNREADABLE
    return content


def _late_result(writer: RunWriter, reader: ContentReader, call: int | None) -> JsonRow | None:
    if call is None:
        return None
    for _, event in read_events(writer.context.store, writer.run_id):
        if isinstance(event, ev.ToolReturned) and event.call == call:
            result = _checked(reader, event.result)
            return {"at": event.at, "outcome": event.outcome, "result": result}
    return None
