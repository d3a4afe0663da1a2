"""An imported run, for `show` and `why`."""

from cli.options import command_line
from cli.terminal import clipped, heading, paragraph, say
from cli.views.formats import counted, dollars, moment, recorded, span, tokens
from cli.views.run import say_fields, say_findings, say_title, spending
from ledger.queries.rows import ShownContent
from ledger.queries.run.imported import (
    ImportDescription,
    ImportedStepItem,
    ImportedToolItem,
    ImportedUsage,
    ImportExplanation,
    ImportSummary,
    RepeatedSteps,
    RepeatedTools,
    Streak,
)
from projections.durations import MILLISECOND

_OUTCOMES = {"tool_error": "error", "tool_result": "result", "unmarked": "result"}
_VERDICTS: dict[bool | None, str] = {
    True: " It says that the run succeeded.",
    False: " It says that the run failed.",
}


def say_import_steps(run: ImportDescription) -> None:
    _say_summary(run)
    say()
    for item in run["timeline"]:
        margin = ""
        if run["started_at"]:
            after = item["at"] and span((item["at"] - run["started_at"]) // MILLISECOND)
            margin = f"{after or '':>7}  "
        if item["kind"] == "step":
            _say_step(item, margin)
        elif item["kind"] == "tool_call":
            _say_tool(item, margin)
        else:
            _say_repeat(item, margin)
    say()
    paragraph(import_ending_words(run))
    _say_next(run)


def say_import_explanation(run: ImportExplanation) -> None:
    _say_summary(run)
    say()
    paragraph(import_ending_words(run))
    heading("Its longest streaks")
    paragraph(streak_words(run["longest_loop"], least=2), "  identical tool calls: ")
    paragraph(streak_words(run["longest_failure_streak"], least=1), "  failed tool calls:    ")
    if (loop := run["longest_batch_loop"]) != run["longest_loop"]:
        paragraph(streak_words(loop, least=2), "  identical batches:    ")
    if (failures := run["longest_batch_failure_streak"]) != run["longest_failure_streak"]:
        paragraph(streak_words(failures, least=1), "  failed batches:       ")
    if run["ignored"]:
        paragraph("; ".join(run["ignored"]), "  ignored in comparing: ")
    say()
    _say_next(run)


def _say_summary(run: ImportSummary) -> None:
    say_title(run)
    failed = f" ({run['failed_tool_calls']:,} failed)" if run["failed_tool_calls"] else ""
    copied = run["steps_counted_elsewhere"]
    without = f", without {counted(copied, 'step')} counted in another run" if copied else ""
    lines = {
        "source": f"{run['format']} {run['source_id']}, imported {moment(run['imported_at'])}",
        "started": moment(run["started_at"]) if run["started_at"] else "unknown",
        "time": None if run["elapsed_ms"] is None else f"{span(run['elapsed_ms'])} elapsed",
        "work": f"{counted(run['steps'], 'step')}, {counted(run['tool_calls'], 'tool call')}"
        + failed,
        "tokens": _tokens(run),
        "cost": spending(run) + without,
        "route": run["route"],
        "user": recorded(run["user"]) if run["user"] else None,
        "tags": ", ".join(f"{key}={value}" for key, value in run["tags"].items()),
    }
    if run["goal"]:
        clipped(said_words(run["goal"]), f"  {'goal':<9}")
    say_fields(lines)
    for warning in run["import_warnings"]:
        paragraph(warning, f"  {'warning':<9}", "yellow")


def import_ending_words(run: ImportSummary) -> str:
    reason = f"the stop reason {run['reason']}" if run["reason"] else "no stop reason"
    return (
        "This run was recorded, not enforced: no limit of this ledger stopped it. "
        f"Its source gives {reason}.{_VERDICTS.get(run['succeeded'], '')}"
    )


def _say_next(run: ImportSummary) -> None:
    say("To see where a limit would have stopped it:")
    say(f"  {command_line('whatif ' + run['id'] + ' --set loop_threshold=3')}")
    say_findings(run)


def streak_words(streak: Streak | None, least: int) -> str:
    if streak is None:
        return "unknown, as its format marks no failures"
    if streak["length"] < least:
        return "none"
    return f"{streak['length']:,} in a row, up to {streak['tool']} in step {streak['last_step']}"


def _say_step(step: ImportedStepItem, margin: str) -> None:
    usage = [f"counted in run {step['counted_in']}"] if step["counted_in"] else usage_words(step)
    about = ", ".join(filter(None, [step["model"], *usage]))
    paragraph(f"step {step['step']}: {about}" if about else f"step {step['step']}", margin)
    if step["reply"]:
        clipped(said_words(step["reply"]), " " * len(margin) + "  reply: ")


def _say_tool(tool: ImportedToolItem, margin: str) -> None:
    clipped(f"{tool['name']} {recorded(tool['arguments'])}", f"{margin}  tool ")
    under = " " * (len(margin) + 4)
    if tool["outcome"] is None:
        say(f"{under}outcome unknown")
    else:
        result = said_words(tool["result"]) if tool["result"] else "(not in the source)"
        clipped(result, f"{under}{_OUTCOMES[tool['outcome']]}: ")


def _say_repeat(repeat: RepeatedSteps | RepeatedTools, margin: str) -> None:
    noun, times = repeat["of"].replace("_", " "), counted(repeat["times"], "more time")
    block = noun if repeat["period"] == 1 else counted(repeat["period"], noun)
    if "cost_micros" not in repeat:  # of tool calls
        paragraph(f"the {block} above, {times}", margin + "  ", "yellow")
        return
    first, last = repeat["first"], repeat["last"]
    which = f"step {first}" if first == last else f"steps {first}-{last}"
    paragraph(
        ", ".join([f"{which}: the {block} above", times, *usage_words(repeat)]), margin, "yellow"
    )


def usage_words(item: ImportedUsage) -> list[str]:
    has_tokens = (item["input_tokens"], item["output_tokens"]) != (None, None)
    cost = [] if item["cost_micros"] is None else [dollars(item["cost_micros"])]
    return [_tokens(item), *cost] if has_tokens else cost


def _tokens(item: ImportedUsage) -> str:
    counts = item["input_tokens"], item["output_tokens"]
    if None not in counts:
        return tokens(item)
    if counts == (None, None):
        return "unknown"
    return "{} in, {} out".format(*("unknown" if n is None else f"{n:,}" for n in counts))


def said_words(content: ShownContent) -> str:
    """A list of content blocks is cut down to their text, as a message is."""
    match content["value"]:
        case [{"type": "text" | "thinking"}, *_] as blocks:
            texts = [b for b in blocks if isinstance(b, dict) and b.get("type") == "text"]
            message = {"content": texts or "(thinking)"}
            return recorded({**content, "value": message}, chat=True)
        case [{"parts": [{"type": "text", "content": str(text)}, *_]}]:
            return recorded({**content, "value": text})
        case [{"parts": [{"type": "tool_call", "name": str(name)}, *_]}]:
            return recorded({**content, "value": f"use {name}"})
    return recorded(content)
