"""A run's ancestors and sub-runs, read from the log."""

from collections import defaultdict
from contextlib import suppress
from typing import TypedDict

from ledger.log.leases import find_lapse
from ledger.queries.expired import shown_status
from ledger.queries.run.history import History
from projections import events as ev
from projections.figures import run_figures, total_if_known
from projections.state import InconsistentLog


class NamedRun(TypedDict):
    id: str
    name: str | None


class TreeTotal(TypedDict):
    steps: int | None
    model_calls: int | None
    tool_calls: int | None
    input_tokens: int | None
    output_tokens: int | None
    cost_micros: int | None


class TreeRun(NamedRun, TreeTotal):
    """A run that cannot be read has no figures."""

    depth: int
    status: str
    reason: str | None
    active_ms: int | None
    elapsed_ms: int | None
    failed_tool_calls: int | None
    cached_input_tokens: int | None
    held_micros: int | None
    unpriced_calls: int | None
    reported_micros: int | None
    estimated_micros: int | None


class Tree(TypedDict):
    runs: list[TreeRun]
    total: TreeTotal


def named(history: History, run_id: str) -> NamedRun:
    """Name another run. The name is None if its first event cannot be read."""
    with suppress(InconsistentLog):
        if isinstance(started := history.streams.event(run_id, 1), ev.RunStarted):
            return {"id": run_id, "name": started.name}
    return {"id": run_id, "name": None}


def ancestors(history: History) -> list[NamedRun]:
    """The runs above this one, its parent first."""
    return [named(history, run_id) for run_id in history.state.started.ancestors]


def tree(history: History) -> Tree | None:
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
        runs.append(_tree_run(history, run_id, depth))
        pending += ((child, depth + 1) for child in reversed(children.pop(run_id, [])))
    total: TreeTotal = {
        "steps": total_if_known(run["steps"] for run in runs),
        "model_calls": total_if_known(run["model_calls"] for run in runs),
        "tool_calls": total_if_known(run["tool_calls"] for run in runs),
        "input_tokens": total_if_known(run["input_tokens"] for run in runs),
        "output_tokens": total_if_known(run["output_tokens"] for run in runs),
        "cost_micros": total_if_known(run["cost_micros"] for run in runs),
    }
    return {"runs": runs, "total": total}


def _tree_run(history: History, run_id: str, depth: int) -> TreeRun:
    run, state, status = named(history, run_id), history.state, history.status
    if run_id != history.run_id:
        lapse = find_lapse(history.store, run_id)
        try:
            state = history.streams.latest_run(run_id)
        except InconsistentLog:
            return _unreadable(run, depth)
        status = shown_status(state, lapse, history.store.clock())
    reason = state.finished.reason if state.finished else None
    return {**run, "depth": depth, "status": status, "reason": reason, **run_figures(state)}


def _unreadable(run: NamedRun, depth: int) -> TreeRun:
    return {
        **run,
        "depth": depth,
        "status": "unreadable",
        "reason": None,
        "active_ms": None,
        "elapsed_ms": None,
        "steps": None,
        "model_calls": None,
        "tool_calls": None,
        "failed_tool_calls": None,
        "input_tokens": None,
        "cached_input_tokens": None,
        "output_tokens": None,
        "cost_micros": None,
        "held_micros": None,
        "unpriced_calls": None,
        "reported_micros": None,
        "estimated_micros": None,
    }
