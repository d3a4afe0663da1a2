"""End idle runs, and free their keys."""

from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from typing import TypedDict

from ledger.context import LedgerContext
from ledger.errors import LedgerError
from ledger.gate import operations
from ledger.gate.draft import Draft
from ledger.gate.turns import busy, require_no_turn
from ledger.gate.writer import RunWriter
from ledger.log import run_keys
from ledger.log.actor import find_actor
from ledger.log.json_value import to_json
from ledger.log.leases import find_lapse
from ledger.queries.progress import Progress, no_progress
from ledger.queries.selection import Results, RunFilter, choose_runs, for_each
from projections import events as ev
from projections.run_state import RunState
from projections.values import label

_LEFT_BETWEEN_TURNS = (
    "finished_at IS NULL AND (status = 'idle' "
    "OR (status = 'interrupted' AND id IN (SELECT run_id FROM run_keys)))"
)


class FinishedRun(TypedDict):
    id: str
    finished: bool  # in a dry run, whether it would be
    status: str
    reason: str | None


def finish_runs(
    context: LedgerContext,
    names: Sequence[str],
    selection: RunFilter,
    *,
    idle_for: timedelta | None,
    by: str,
    note: str | None,
    dry_run: bool,
    progress: Progress = no_progress,
) -> Results[FinishedRun]:
    """Finish the named runs, or with no names every idle run that passes the filters."""
    chosen = choose_runs(context.store, names, selection, _LEFT_BETWEEN_TURNS)
    act = partial(finish_run, context, by=by, note=note, idle_for=idle_for, dry_run=dry_run)
    with progress(lambda: len(chosen)) as advance:
        runs, failures = for_each(chosen, act, advance)
    return Results([run for run in runs if names or run["finished"]], failures)


def finish_run(
    context: LedgerContext,
    run_id: str,
    by: str,
    note: str | None,
    *,
    idle_for: timedelta | None = None,
    dry_run: bool = False,
) -> FinishedRun:
    """Complete an idle run. One that was stopped stays so, and only gives up its key."""
    context.backlog.write_outcomes_of(run_id)
    writer, actor = RunWriter.load(context, run_id), find_actor(context.store)

    def is_due(state: RunState) -> bool:
        used_at = max([state.now, *(each.event.at for each in state.amendments)])
        is_too_recent = idle_for is not None and context.now() - used_at < idle_for
        has_key = state.started.key is not None and not state.is_key_free
        return not is_too_recent and (has_key or not state.ended)

    def operation(draft: Draft) -> bool:
        if not is_due(state := draft.state):
            return False
        if not state.is_stopped:
            raise busy(run_id)
        writer.tools.carry_over(state, context.store, run_id)
        name, kept = label(by), draft.store_content(to_json(note)) if note else None
        if state.ended:
            draft.add(ev.KeyReleased(at=draft.at, by=name, actor=actor, note=kept))
        else:
            draft.add(
                ev.RunFinished(at=draft.at, status="completed", by=name, actor=actor, note=kept)
            )
        operations.close_held_calls(draft, "the run was finished while this call was in flight")
        draft.rows.also(run_keys.release(run_id))
        return True

    if writer.state.started.key is None and not writer.state.is_stopped:
        raise LedgerError(
            f"run {run_id} has no key, so it ends with its block; to stop it: "
            f"haltledger cancel {run_id}"
        )
    finished = is_due(writer.state)
    if finished and not dry_run:
        require_no_turn(writer)
        finished = writer.commit(operation)
    elif finished and writer.state.status == "running" and not find_lapse(context.store, run_id):
        raise busy(run_id)
    ending = writer.state.finished
    reason = ending.reason if ending else None
    return {"id": run_id, "finished": finished, "status": writer.state.status, "reason": reason}
