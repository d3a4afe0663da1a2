"""Record that a person looked at why a run stopped."""

from datetime import datetime
from typing import NamedTuple, TypedDict

from ledger.admin.custody import attribute, next_record
from ledger.context import LedgerContext
from ledger.errors import ChangedMeanwhile, LedgerError
from ledger.gate.writer import RunWriter
from ledger.log.content_log import with_inexact
from ledger.log.content_writer import ContentWriter
from ledger.log.digests import read_secret
from ledger.log.json_value import to_json
from ledger.log.run_state import read_state
from ledger.log.statements import RowChanges
from ledger.queries.custody import read_custody
from ledger.queries.logged_runs import LoggedRun, logged_runs
from ledger.queries.selection import Results, RunFilter, for_each
from projections.actor import Actor
from projections.custody import Custody, Reviewed, custody_stream, is_reviewed
from projections.run_state import RunState


class Review(TypedDict):
    id: str
    status: str
    reason: str
    by: str
    actor: Actor | None
    at: datetime
    note_kept: bool


class CountsSeen(NamedTuple):
    """How many of each the run had had when the reviewer looked at it."""

    reviews: int
    reopenings: int


def review_matching(
    context: LedgerContext, selection: RunFilter, by: str, note: str | None, *, again: bool
) -> Results[Review]:
    """Review each run that passes the filters and stopped early. Without `again`, only new ones."""

    def is_due(run: LoggedRun) -> bool:
        if run.started.is_imported or run.reason is None:
            return False
        return again or not is_reviewed(run.state, read_custody(context.store, run.id).state)

    chosen = [str(run.id) for run in logged_runs(context.store, selection, also=is_due)]
    return for_each(chosen, lambda run_id: review_run(context, run_id, by, note))


def review_run(
    context: LedgerContext, run_id: str, by: str, note: str | None, seen: CountsSeen | None = None
) -> Review:
    """Record a review. That of an erased run is recorded without its note."""
    store, state = context.store, RunWriter.load(context, run_id).state
    if state.finished is None or state.finished.reason is None:
        raise LedgerError(
            f"run {run_id} is {state.status}, so it has no halt to review; "
            "name one that was halted, was cancelled or failed"
        )
    by, _, actor = attribute(store, [run_id], by, None)

    def review() -> Reviewed:
        custody, secret = read_custody(store, run_id), read_secret(store, run_id)
        if custody.is_damaged:
            raise LedgerError(f"{custody_stream(run_id)} is damaged; see: haltledger audit")
        if seen is not None:
            _require_as_seen(seen, read_state(store, run_id), custody.state)
        rows, digest = RowChanges(), None
        if note and secret is not None:
            digest = ContentWriter(run_id, secret, context.content).keep(to_json(note), rows)
        event = Reviewed(at=context.now(), by=by, actor=actor, note=digest)
        store.append([next_record(custody, with_inexact(event, rows))], rows.statements())
        return event

    event = store.transact([run_id, custody_stream(run_id)], review)
    return {
        "id": run_id,
        "status": state.status,
        "reason": state.finished.reason,
        "by": by,
        "actor": actor,
        "at": event.at,
        "note_kept": event.note is not None,
    }


def _require_as_seen(seen: CountsSeen, run: RunState, custody: Custody) -> None:
    if seen.reopenings != len(run.lifted_halts):
        raise ChangedMeanwhile("the run was reopened after you looked at it; look at it again")
    if seen.reviews != len(custody.reviews):
        who = f" by {custody.reviews[-1].by}" if custody.reviews else ""
        raise ChangedMeanwhile(f"a review{who} was recorded after you opened the page")
