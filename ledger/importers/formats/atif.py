"""Agent Trajectory Interchange Format: one run for each trajectory or embedded sub-agent."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any

from ledger.importers.formats.atif_totals import fit_to_final_metrics
from ledger.importers.formats.common import include_cache, set_cache_and_speed, start_before
from ledger.importers.formats.json_node import Node, cost_micros, digest, keep
from ledger.importers.source_run import SourceRun, SourceStep, SourceTool
from ledger.log.json_value import JsonValue

_SOURCES = ("system", "user", "agent")


def recognises(record: dict[str, Any]) -> bool:
    """Whether a record is in this format."""
    if isinstance(version := record.get("schema_version"), str) and version.startswith("ATIF"):
        return True
    steps = record.get("steps")
    return isinstance(steps, list) and any(
        isinstance(step, dict) and "step_id" in step and step.get("source") in _SOURCES
        for step in steps
    )


def read(records: Iterable[Node]) -> list[SourceRun]:
    return [run for record in records for one in record.spread() for run in _runs(one, None)]


def _runs(trajectory: Node, parent_session: str | None) -> Iterator[SourceRun]:
    session = trajectory["session_id"].id() or parent_session
    own_id, agent = trajectory["trajectory_id"].id(), trajectory["agent"]
    run = SourceRun("atif", "", "", agent["name"].text() or "atif", marks_failures=False)
    # Sub-agents, continuations and whole data sets share a session id, but not how they begin.
    opening: list[object] = [session, own_id, run.name]
    early_tools: list[SourceTool] = []
    at: datetime | None = None
    for entry in trajectory["steps"].required().items():
        source = entry["source"].name()
        if source not in _SOURCES:
            raise entry["source"].wrong(f"one of {', '.join(_SOURCES)}")
        is_copied = entry["is_copied_context"].flag()
        previous_at, at = at, None if is_copied else entry["timestamp"].time()
        if not run.steps:
            opening += [entry["message"].value, entry["timestamp"].time()]
        run.user_spoke |= source == "user" and not is_copied
        if source == "user" and run.goal is None:
            run.goal = entry["message"].kept()
        if source != "agent" or is_copied:
            continue
        if entry["llm_call_count"].count() == 0:  # tools that code dispatched, with no model call
            (run.steps[-1].tools if run.steps else early_tools).extend(_tools(entry))
        else:
            run.add_step(_step(entry, agent["model_name"].text(), previous_at))
            run.steps[-1].summed_calls = entry["llm_call_count"].count() or 1
    run.identity = digest(*opening)
    run.source_id = trajectory["session_id"].id() or own_id or run.identity
    embedded = trajectory["subagent_trajectories"].items()
    children = [child for one in embedded for child in _runs(one, session)]
    if run.steps:
        run.steps[0].tools[:0] = early_tools
        fit_to_final_metrics(run, children, trajectory)
        yield run
    yield from children


def _step(entry: Node, default_model: str | None, previous_at: datetime | None) -> SourceStep:
    metrics, at = entry["metrics"], entry["timestamp"].time()
    step = SourceStep(
        model=entry["model_name"].text() or default_model,
        reply=entry["message"].kept(),
        input_tokens=metrics["prompt_tokens"].count(),
        output_tokens=metrics["completion_tokens"].count(),
        cost_micros=cost_micros(metrics["cost_usd"]),
        started_at=start_before(at, previous_at),
        finished_at=at,
        tools=_tools(entry),
    )
    set_cache_and_speed(step, metrics["extra"])
    if metrics["cached_tokens"]:
        step.cached_input_tokens = metrics["cached_tokens"].count()
    reads, writes = step.cached_input_tokens or 0, step.cache_write_tokens or 0
    # Older converters of Claude Code's logs count the cache's reads as input, but not its writes.
    if step.input_tokens and reads <= step.input_tokens < reads + writes:
        step.input_tokens += writes
    include_cache(step)
    return step


def _tools(entry: Node) -> list[SourceTool]:
    calls = list(entry["tool_calls"].items())
    by_id: dict[str | None, list[object]] = {}
    for result in entry["observation"]["results"].items():
        content = result.first("content", "subagent_trajectory_ref").value
        by_id.setdefault(result["source_call_id"].id(), []).append(content)
    loose = by_id.pop(None, [])
    unpaired = sum(call["tool_call_id"].id() not in by_id for call in calls)
    # Results without ids go by position if there is one each. If not, all of them serve each call.
    by_position = (_together([one]) for one in loose) if len(loose) == unpaired else None
    whole = _together(loose)
    named = {call_id: _together(contents) for call_id, contents in by_id.items()}
    return [
        SourceTool(
            call["function_name"].name(),
            keep(call["arguments"].parsed()),
            named.get(call["tool_call_id"].id()) or (next(by_position) if by_position else whole),
        )
        for call in calls
    ]


def _together(contents: list[object]) -> JsonValue | None:
    return keep(contents[0] if len(contents) == 1 else contents) if contents else None
