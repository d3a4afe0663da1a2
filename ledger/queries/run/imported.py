"""What `show` and `why` say of an imported run, from its events alone."""

from collections.abc import Hashable, Iterator

from ledger.queries.rows import JsonRow
from ledger.queries.run.history import History
from ledger.queries.run.show import repeats
from projections import events as ev
from projections.imported import ImportedRun, ImportedTotals, outcome_of
from projections.streaks import StreakEntry, Streaks

_USAGE = ("input_tokens", "cached_input_tokens", "output_tokens", "cost_micros")


def describe_import(history: History, source: ev.Source) -> JsonRow:
    run = ImportedRun.of(event for _, event in history.entries)
    return _summary(history, source, run) | {"timeline": list(_timeline(history, source, run))}


def explain_import(history: History, source: ev.Source) -> JsonRow:
    run = ImportedRun.of(event for _, event in history.entries)
    return _summary(history, source, run) | {
        "confirmed": not history.findings,
        "halt": None,
        **_longest_streaks(source, run),
    }


def _summary(history: History, source: ev.Source, run: ImportedRun) -> JsonRow:
    totals = run.totals(source)
    return history.summary() | {
        **totals.figures,
        "reason": run.ending and run.ending.stop_reason,
        "succeeded": run.ending and run.ending.succeeded,
        "format": source.format,
        "source_id": source.id,
        "imported_at": history.state.started.at,
        "started_at": totals.started_at,
        "last_event_at": totals.finished_at,
        "goal": history.content(source.goal),
        "limits": None,
        "steps_counted_elsewhere": sum(step.counted_in is not None for step in run.steps),
    }


def _longest_streaks(source: ev.Source, run: ImportedRun) -> JsonRow:
    streaks = Streaks()
    none: JsonRow = {"length": 0, "tool": None, "last_step": None}
    longest = {"longest_loop": none, "longest_failure_streak": none}
    for step in run.steps:
        for tool in step.tools:
            streaks = streaks.after(
                StreakEntry(step.step, step.step, bool(tool.failed), tool.name, tool.fingerprint)
            )
            for name, length in zip(
                longest, (streaks.repeats(1) or 1, streaks.failures), strict=True
            ):
                if length > longest[name]["length"]:
                    longest[name] = {"length": length, "tool": tool.name, "last_step": step.step}
    return longest if source.marks_failures else {**longest, "longest_failure_streak": None}


def _timeline(history: History, source: ev.Source, run: ImportedRun) -> Iterator[JsonRow]:
    steps = run.steps
    for start, period, times in repeats([_signature(step) for step in steps]):
        for step in steps[start : start + period]:
            yield {
                "kind": "step",
                "step": step.step,
                "at": step.started_at or step.finished_at,
                "model": step.model,
                **{name: getattr(step, name) for name in _USAGE},
                "counted_in": step.counted_in,
                "reply": history.content(step.reply),
            }
            yield from _tools(history, source, step)
        if folded := steps[start + period : start + period * (times + 1)]:
            totals = ImportedTotals.of(source, folded)
            yield _repeat("step", period, times, folded[0].step) | {
                "at": totals.started_at,
                **{name: getattr(totals, name) for name in _USAGE},
            }


def _tools(history: History, source: ev.Source, step: ev.StepImported) -> Iterator[JsonRow]:
    for start, period, times in repeats([tool.fingerprint or object() for tool in step.tools]):
        for tool in step.tools[start : start + period]:
            yield {
                "kind": "tool_call",
                "step": step.step,
                "at": tool.started_at or tool.finished_at,
                "name": tool.name,
                "arguments": history.content(tool.arguments),
                "outcome": outcome_of(tool, source),
                "result": history.content(tool.result),
            }
        if times:
            yield _repeat("tool_call", period, times, start + period + 1) | {"at": None}


def _repeat(of: str, period: int, times: int, first: int) -> JsonRow:
    place = {"first": first, "last": first + period * times - 1}
    return {"kind": "repeat", "of": of, "period": period, "times": times, **place}


def _signature(step: ev.StepImported) -> Hashable:
    """Equal for steps that did the same. What is not recorded equals nothing."""
    did = tuple(tool.fingerprint or object() for tool in step.tools) or step.reply or object()
    return step.model, step.counted_in, did
