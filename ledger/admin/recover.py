"""Close what dead processes left open, and say what that was."""

from collections.abc import Callable
from datetime import datetime
from typing import TypeVar

from ledger.context import LedgerContext
from ledger.errors import Halted
from ledger.gate.draft import Draft, Refused
from ledger.gate.ownership import Recovery, recover
from ledger.gate.shared_streams import SharedStreams, damage_explained
from ledger.gate.writer import RunWriter, Undo
from ledger.log.leases import find_lapse
from ledger.log.streams import read_events
from ledger.queries.rows import JsonRow, ms_between
from projections import events as ev
from projections.state import OpenCall

T = TypeVar("T")

# Asked of the read models, so only the events of these runs are read.
LEFT_OPEN = (
    "id IN (SELECT id FROM run_rows WHERE finished_at IS NULL AND status = 'running' "
    "UNION SELECT run_id FROM model_calls WHERE finished_at IS NULL) "
    "AND status NOT IN ('running', 'imported')"
)


class _DryRunWriter(RunWriter):
    """Runs the real operation and stores nothing, so a dry run cannot differ from the real one."""

    def commit(self, operation: Callable[[Draft], T], *, undo: Undo[T] | None = None) -> T:
        shared_streams = SharedStreams(self.context.streams, self.state.started.ancestors)
        at = self.context.now()
        draft = Draft(self.run_id, self.state, self._head, self._content, at, None, shared_streams)
        try:
            with damage_explained():
                return operation(draft)
        except Refused:
            raise self.refusal() from None


def recover_run(context: LedgerContext, run_id: str, *, dry_run: bool) -> JsonRow:
    """`status` and `reason` are the run's afterwards. A live run is left as it is."""
    writer = (_DryRunWriter if dry_run else RunWriter).load(context, run_id)
    try:
        closed = recover(writer) or Recovery((), (), ended=False)
    except Halted:
        # A halt was due and has ended the run. Its holds are still to close.
        closed = (recover(writer) or Recovery((), (), ended=True))._replace(ended=True)
    state, now = writer.state, context.now()
    is_interrupted = state.status == "running" and find_lapse(context.store, run_id) is not None
    return {
        "id": run_id,
        "name": state.started.name,
        "status": "interrupted" if is_interrupted else state.status,
        "reason": state.finished and state.finished.reason,
        "ended": closed.ended,
        "resumable": is_interrupted and state.started.goal is not None,
        "holds": [_hold(state.open_calls[call], now) for call in closed.model_calls],
        "tools": [
            {"call": event.call, "name": event.name, "effect": event.effect} | _age(event, now)
            for _, event in (read_events(context.store, run_id) if closed.tool_calls else ())
            if isinstance(event, ev.ToolStarted) and event.call in closed.tool_calls
        ],
    }


def _hold(call: OpenCall, now: datetime) -> JsonRow:
    sent = call.dispatched
    facts = {"call": sent.call, "model": sent.request.model}
    return facts | {"cost_micros": call.counted.cost_micros} | _age(sent, now)


def _age(event: ev.Event, now: datetime) -> JsonRow:
    return {"started_at": event.at, "age_ms": ms_between(event.at, now)}
