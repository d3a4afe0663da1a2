"""Close what dead processes left open, and say what that was."""

from collections.abc import Callable, Sequence
from datetime import datetime
from functools import partial
from typing import TypedDict, TypeVar

from ledger.admin.custody import attribute, next_record
from ledger.context import LedgerContext
from ledger.errors import Halted
from ledger.gate.draft import Draft, Refused
from ledger.gate.ownership import Recovery, recover
from ledger.gate.shared_streams import SharedStreams
from ledger.gate.writer import RunWriter, Undo
from ledger.log.run_state import damage_explained
from ledger.log.streams import read_events
from ledger.queries.custody import read_custody
from ledger.queries.expired import current_status
from ledger.queries.progress import Progress, no_progress
from ledger.queries.rows import ms_between
from ledger.queries.selection import RunFilter, choose_runs, for_each
from projections import events as ev
from projections.custody import Recovered, custody_stream
from projections.run_state import OpenCall

T = TypeVar("T")

# Asked of the read models, so only the events of these runs are read.
LEFT_OPEN = (
    "id IN (SELECT id FROM run_rows WHERE finished_at IS NULL AND status = 'running' "
    "UNION SELECT run_id FROM model_calls WHERE finished_at IS NULL "
    "UNION SELECT run_id FROM tool_calls WHERE basis = 'held') "
    "AND status NOT IN ('running', 'imported')"
)


class OpenWork(TypedDict):
    call: int
    started_at: datetime
    age_ms: int


class OpenModelCall(OpenWork):
    model: str
    cost_micros: int | None  # what was held for it


class OpenTool(OpenWork):
    name: str
    effect: str | None
    price_micros: int


class RecoveredRun(TypedDict):
    """What was closed in a run, with the run's status and reason afterwards."""

    id: str
    name: str
    status: str
    reason: str | None
    ended: bool
    ended_turn: bool  # of a keyed run, which is then idle
    resumable: bool
    holds: list[OpenModelCall]
    tools: list[OpenTool]


class RecoveryResult(TypedDict):
    dry_run: bool
    runs: list[RecoveredRun]


class _DryRunWriter(RunWriter):
    """Runs the real operation and stores nothing, so a dry run cannot differ from the real one."""

    def commit(self, operation: Callable[[Draft], T], *, undo: Undo[T] | None = None) -> T:
        shared_streams = SharedStreams(
            self.context.streams, self.state.started.ancestors, is_locked=True
        )
        at, head = self.context.now(), self._stream.head
        draft = Draft(self.run_id, self.state, head, self._content, at, None, shared_streams)
        try:
            with damage_explained():
                return operation(draft)
        except Refused:
            raise self.refusal() from None


def recover_runs(
    context: LedgerContext,
    names: Sequence[str],
    selection: RunFilter,
    *,
    by: str,
    note: str | None,
    dry_run: bool,
    progress: Progress = no_progress,
) -> tuple[RecoveryResult, dict[str, str]]:
    """Recover the named runs, or with no names all that pass the filters and were left open.

    Beside the result comes the cause for each run that could not be recovered.
    """
    store = context.store
    chosen = choose_runs(store, names, selection, LEFT_OPEN)
    signed = attribute(store, chosen, by, note)

    def record_who(run_id: str) -> None:
        event = Recovered(at=context.now(), **signed._asdict())
        store.append([next_record(read_custody(store, run_id), event)], [])

    def recover_and_sign(run_id: str) -> RecoveredRun:
        run = recover_run(context, run_id, dry_run=dry_run)
        if not dry_run and (run["ended"] or run["ended_turn"] or run["holds"] or run["tools"]):
            store.transact([custody_stream(run_id)], partial(record_who, run_id))
        return run

    with progress(lambda: len(chosen)) as advance:
        runs, failures = for_each(chosen, recover_and_sign, advance)
    return {"dry_run": dry_run, "runs": runs}, failures


def recover_run(context: LedgerContext, run_id: str, *, dry_run: bool) -> RecoveredRun:
    """Close what one run left open. A live run is left as it is."""
    writer = (_DryRunWriter if dry_run else RunWriter).load(context, run_id)
    try:
        closed = recover(writer) or Recovery((), (), ended=False)
    except Halted:
        # A halt was due and has ended the run. Its holds are still to close.
        closed = (recover(writer) or Recovery((), (), ended=True))._replace(ended=True)
    state, now = writer.state, context.now()
    status = current_status(context.store, run_id, state)
    return {
        "id": run_id,
        "name": state.started.name,
        "status": status,
        "reason": state.finished.reason if state.finished else None,
        "ended": closed.ended,
        "ended_turn": closed.ended_turn,
        "resumable": status == "interrupted" and state.started.is_driven,
        "holds": [_hold(state.open_calls[call], now) for call in closed.model_calls],
        "tools": [
            _tool(event, now)
            for _, event in (read_events(context.store, run_id) if closed.tool_calls else ())
            if isinstance(event, ev.ToolStarted) and event.call in closed.tool_calls
        ],
    }


def _hold(call: OpenCall, now: datetime) -> OpenModelCall:
    sent = call.dispatched
    return {
        "call": sent.call,
        "model": sent.request.model,
        "cost_micros": call.counted.cost_micros,
        "started_at": sent.at,
        "age_ms": ms_between(sent.at, now),
    }


def _tool(started: ev.ToolStarted, now: datetime) -> OpenTool:
    return {
        "call": started.call,
        "name": started.name,
        "effect": started.effect,
        "price_micros": started.price_micros,
        "started_at": started.at,
        "age_ms": ms_between(started.at, now),
    }
