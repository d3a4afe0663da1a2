"""What `show` and `why` say of an imported run, from its events alone."""

from collections.abc import Hashable, Iterable, Iterator
from datetime import datetime
from typing import Literal, TypedDict, final

from ledger.queries.rows import ShownContent
from ledger.queries.run.history import History
from ledger.queries.run.repeats import Repeat, Repeated, repeats
from ledger.queries.run.summary import RunDetails, summarise
from projections import events as ev
from projections.imported import ImportedFigures, ImportedRun, ImportedTotals, outcome_of
from projections.streaks import StreakEntry, Streaks
from projections.whatif.imported_steps import streaks_of_batches


class ImportSummary(RunDetails, ImportedFigures):
    started_at: datetime | None
    last_event_at: datetime | None
    limits: None
    succeeded: bool | None
    format: str
    source_id: str
    imported_at: datetime
    steps_counted_elsewhere: int
    import_warnings: list[str]


class ImportedUsage(TypedDict):
    input_tokens: int | None
    cached_input_tokens: int | None
    output_tokens: int | None
    cost_micros: int | None


class ImportedStepItem(ImportedUsage):
    kind: Literal["step"]
    step: int
    at: datetime | None
    model: str | None
    counted_in: str | None
    reply: ShownContent | None


class ImportedToolItem(TypedDict):
    kind: Literal["tool_call"]
    step: int
    at: datetime | None
    name: str
    arguments: ShownContent
    outcome: str | None
    result: ShownContent | None


@final
class RepeatedSteps(Repeat, ImportedUsage):
    at: datetime | None


@final
class RepeatedTools(Repeat):
    at: None


ImportedItem = ImportedStepItem | ImportedToolItem | RepeatedSteps | RepeatedTools


class ImportDescription(ImportSummary):
    timeline: list[ImportedItem]


class Streak(TypedDict):
    length: int
    tool: str | None
    last_step: int | None


class ImportExplanation(ImportSummary):
    confirmed: bool
    halt: None
    longest_loop: Streak
    # These two count batches, as the limits do.
    longest_batch_loop: Streak
    longest_batch_failure_streak: Streak | None
    ignored: list[str]  # in comparing any of its calls
    longest_failure_streak: Streak | None  # None where the format marks no failures


def describe_import(history: History, source: ev.Source) -> ImportDescription:
    run = ImportedRun.of(event for _, event in history.entries)
    return {**_summary(history, source, run), "timeline": list(_timeline(history, source, run))}


def explain_import(history: History, source: ev.Source) -> ImportExplanation:
    run = ImportedRun.of(event for _, event in history.entries)
    loop, failures = _longest(_streaks_of_calls(run))
    batch_loop, batch_failures = _longest(streaks_of_batches(history.state.started, run.steps))
    return {
        **_summary(history, source, run),
        "confirmed": not history.all_findings,
        "halt": None,
        "longest_loop": loop,
        "longest_batch_loop": batch_loop,
        "longest_batch_failure_streak": batch_failures if source.marks_failures else None,
        "ignored": sorted({n for step in run.steps for tool in step.tools for n in tool.ignored}),
        "longest_failure_streak": failures if source.marks_failures else None,
    }


def _summary(history: History, source: ev.Source, run: ImportedRun) -> ImportSummary:
    totals = run.totals(source)
    return {
        **summarise(history),
        **totals.figures,
        "reason": run.ending.stop_reason if run.ending else None,
        "succeeded": run.ending.succeeded if run.ending else None,
        "format": source.format,
        "source_id": source.id,
        "imported_at": history.state.started.at,
        "started_at": totals.started_at,
        "last_event_at": totals.finished_at,
        "goal": history.content(source.goal),
        "limits": None,
        "steps_counted_elsewhere": sum(step.counted_in is not None for step in run.steps),
        "import_warnings": list(run.ending.warnings) if run.ending else [],
    }


def _streaks_of_calls(run: ImportedRun) -> Iterator[tuple[int, Streaks]]:
    streaks = Streaks()
    for step in run.steps:
        for tool in step.tools:
            streaks = streaks.after(
                StreakEntry(step.step, step.step, bool(tool.failed), tool.name, tool.fingerprint)
            )
            yield step.step, streaks


def _longest(by_step: Iterable[tuple[int, Streaks]]) -> tuple[Streak, Streak]:
    """The most repeats in a row, and the most failures."""
    loop: Streak = {"length": 0, "tool": None, "last_step": None}
    failures = loop
    for step, streaks in by_step:
        tools = ", ".join(streaks.latest_tools)
        if (length := streaks.repeats(1) or 1) > loop["length"]:
            loop = {"length": length, "tool": tools, "last_step": step}
        if streaks.failures > failures["length"]:
            failures = {"length": streaks.failures, "tool": tools, "last_step": step}
    return loop, failures


def _usage(of: ev.StepImported | ImportedTotals) -> ImportedUsage:
    return {
        "input_tokens": of.input_tokens,
        "cached_input_tokens": of.cached_input_tokens,
        "output_tokens": of.output_tokens,
        "cost_micros": of.cost_micros,
    }


def _timeline(history: History, source: ev.Source, run: ImportedRun) -> Iterator[ImportedItem]:
    steps = run.steps
    for start, period, times in repeats([_signature(step) for step in steps]):
        for step in steps[start : start + period]:
            yield {
                "kind": "step",
                "step": step.step,
                "at": step.started_at or step.finished_at,
                "model": step.model,
                **_usage(step),
                "counted_in": step.counted_in,
                "reply": history.content(step.reply),
            }
            yield from _tools(history, source, step)
        if folded := steps[start + period : start + period * (times + 1)]:
            totals = ImportedTotals.of(source, folded)
            yield {
                **_repeat("step", period, times, folded[0].step),
                "at": totals.started_at,
                **_usage(totals),
            }


def _tools(history: History, source: ev.Source, step: ev.StepImported) -> Iterator[ImportedItem]:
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
            yield {**_repeat("tool_call", period, times, start + period + 1), "at": None}


def _repeat(of: Repeated, period: int, times: int, first: int) -> Repeat:
    last = first + period * times - 1
    return {
        "kind": "repeat",
        "of": of,
        "period": period,
        "times": times,
        "first": first,
        "last": last,
    }


def _signature(step: ev.StepImported) -> Hashable:
    """Equal for steps that did the same. What is not recorded equals nothing."""
    did = tuple(tool.fingerprint or object() for tool in step.tools) or step.reply or object()
    return step.model, step.counted_in, did
