"""End runs from outside. A run's own process finds out when it next writes."""

from collections.abc import Sequence
from functools import partial
from typing import NotRequired, TypedDict

from ledger.context import LedgerContext
from ledger.gate import operations
from ledger.gate.writer import RunWriter
from ledger.log.actor import find_actor
from ledger.queries.expired import current_status
from ledger.queries.progress import Progress, no_progress
from ledger.queries.selection import UNFINISHED, Results, RunFilter, choose_runs, for_each


class Cancellation(TypedDict):
    id: str
    cancelled: bool  # False in a dry run, and for a run that had already ended
    status: str
    reason: str | None
    would_cancel: NotRequired[bool]  # only in a dry run


def cancel_runs(
    context: LedgerContext,
    names: Sequence[str],
    selection: RunFilter,
    *,
    by: str,
    note: str | None,
    dry_run: bool,
    progress: Progress = no_progress,
) -> Results[Cancellation]:
    """Cancel the named runs, or with no names every unfinished run that passes the filters."""
    chosen = choose_runs(context.store, names, selection.with_expired, UNFINISHED)
    act = partial(_preview, context) if dry_run else partial(cancel_run, context, by=by, note=note)
    with progress(lambda: len(chosen)) as advance:
        return for_each(chosen, act, advance)


def cancel_run(context: LedgerContext, run_id: str, by: str, note: str | None) -> Cancellation:
    """Cancel one run. If it has already ended, nothing is written."""
    writer = RunWriter.load(context, run_id)
    actor = find_actor(context.store)
    cancelled = writer.commit(partial(operations.cancel, by=by, note=note, actor=actor))
    return _describe(writer, cancelled=cancelled)


def _preview(context: LedgerContext, run_id: str) -> Cancellation:
    writer = RunWriter.load(context, run_id)
    run = _describe(writer, cancelled=False)
    run["status"] = current_status(context.store, run_id, writer.state)
    run["would_cancel"] = not writer.state.ended
    return run


def _describe(writer: RunWriter, *, cancelled: bool) -> Cancellation:
    finished = writer.state.finished
    return {
        "id": writer.run_id,
        "cancelled": cancelled,
        "status": writer.state.status,
        "reason": finished.reason if finished else None,
    }
