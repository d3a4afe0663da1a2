"""A run's ancestors and sub-runs, read from the log."""

from collections import defaultdict
from contextlib import suppress

from ledger.log.leases import find_lapse
from ledger.queries.rows import JsonRow
from ledger.queries.run.history import History, shown_status
from projections import events as ev
from projections.figures import run_figures
from projections.state import InconsistentLog
from projections.values import saturate

_ADDED_UP = ("steps", "model_calls", "tool_calls", "input_tokens", "output_tokens", "cost_micros")


def named(history: History, run_id: str) -> JsonRow:
    """Another run. Its name is None if its first event cannot be read."""
    with suppress(InconsistentLog):
        if isinstance(started := history.streams.event(run_id, 1), ev.RunStarted):
            return {"id": run_id, "name": started.name}
    return {"id": run_id, "name": None}


def ancestors(history: History) -> list[JsonRow]:
    """Its parent first."""
    return [named(history, run_id) for run_id in history.state.started.ancestors]


def tree(history: History) -> JsonRow | None:
    """The run and its descendants, depth first. Each has only its own figures, so they add up."""
    children: dict[str, list[str]] = defaultdict(list)
    for _, event in history.entries:
        if isinstance(event, ev.ChildStarted) and event.run_version == 1:
            children[event.parent].append(event.run_id)
    if not children:
        return None
    runs, pending = [], [(history.run_id, 0)]
    while pending:
        run_id, depth = pending.pop()
        runs.append({**named(history, run_id), "depth": depth, **_standing(history, run_id)})
        pending += ((child, depth + 1) for child in reversed(children.pop(run_id, [])))
    columns = {name: [run[name] for run in runs] for name in _ADDED_UP}
    total = {name: None if None in all_ else saturate(sum(all_)) for name, all_ in columns.items()}
    return {"runs": runs, "total": total}


def _standing(history: History, run_id: str) -> JsonRow:
    state, status = history.state, history.status
    if run_id != history.run_id:
        lapse = find_lapse(history.store, run_id)
        try:
            state = history.streams.folded_run(run_id).state
        except InconsistentLog:
            return {"status": "unreadable", "reason": None, **dict.fromkeys(run_figures(state))}
        status = shown_status(state, lapse)
    reason = state.finished and state.finished.reason
    return {"status": status, "reason": reason, **run_figures(state)}
