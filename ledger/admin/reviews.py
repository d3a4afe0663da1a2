"""Record that a person looked at why a run stopped."""

from datetime import datetime
from typing import TypedDict

from ledger.admin.custody import attribute, next_record
from ledger.context import LedgerContext
from ledger.errors import LedgerError
from ledger.gate.writer import RunWriter
from ledger.log.content import ContentWriter
from ledger.log.digests import read_secret
from ledger.log.json_value import to_json
from ledger.log.statements import RowChanges
from ledger.queries.custody import read_custody
from projections.custody import Reviewed, custody_stream


class Review(TypedDict):
    id: str
    status: str
    reason: str
    by: str
    at: datetime
    note_kept: bool


def review_run(context: LedgerContext, run_id: str, by: str, note: str | None) -> Review:
    """Record a review. That of an erased run is recorded without its note."""
    store, state = context.store, RunWriter.load(context, run_id).state
    if state.finished is None or state.finished.reason is None:
        raise LedgerError(
            f"run {run_id} is {state.status}, so it has no halt to review; "
            "name one that was halted, was cancelled or failed"
        )
    by = attribute(store, [run_id], by, None).by

    def review() -> Reviewed:
        custody, secret = read_custody(store, run_id), read_secret(store, run_id)
        if custody.is_damaged:
            raise LedgerError(f"{custody_stream(run_id)} is damaged; see: haltledger audit")
        rows, digest = RowChanges(), None
        if note and secret is not None:
            digest = ContentWriter(run_id, secret, context.content).keep(to_json(note), rows)
        event = Reviewed(at=context.now(), by=by, note=digest)
        store.append([next_record(custody, event)], rows.statements())
        return event

    event = store.transact([custody_stream(run_id)], review)
    return {
        "id": run_id,
        "status": state.status,
        "reason": state.finished.reason,
        "by": by,
        "at": event.at,
        "note_kept": event.note is not None,
    }
