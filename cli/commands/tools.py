from collections.abc import Collection
from typing import Literal

import click

from cli.options import filters, open_ledger
from cli.tables import Form, say_table, table_options
from cli.terminal import paragraph, say, table
from cli.time_options import chosen_zone, local
from cli.views.formats import part, tally
from cli.views.runs import say_window
from ledger.queries.run_ids import resolve_run
from ledger.queries.selection import RunFilter
from ledger.queries.tool_use import (
    CALL_COLUMNS,
    RESULTS,
    TOOL_COLUMNS,
    Result,
    ToolCallRow,
    ToolUse,
    tools_by_name,
    tools_of_run,
)


@click.command("tools")
@click.argument("run", required=False)
@filters
@table_options
def command(run: str | None, selection: RunFilter, form: Form) -> None:
    """Show which tools were done, failed, refused or are in doubt.

    With a RUN, list each of its calls.
    """
    if run is not None and not selection.is_everything:
        raise click.UsageError("give a RUN or filters, not both")
    store = open_ledger("read")
    if run is None:
        tools = tools_by_name(store, selection)
        say_table(form, TOOL_COLUMNS, tools, lambda: say_tools(tools, selection))
    else:
        calls = tools_of_run(store, resolve_run(store, run))
        say_table(form, CALL_COLUMNS, calls, lambda: say_tool_calls(calls))


_MEANINGS = {
    "refused": "it did not run. A policy, a person, a limit or its framework stopped it.",
    "unknown": "interrupted, timed out or not answered. Unless it is read_only, it may have "
    "taken effect.",
    "unmarked": "answered, in an imported format that does not mark failures.",
    "paused": "it waits for a person or an outside result, and counts in the run that resumes it.",
    "observed": "only a result in the model's traffic was seen, which does not prove that it ran.",
}
_UNANSWERED_READ = "not answered. It is read_only, so it changed nothing."
_EXTRA_COUNTS: tuple[Literal["paused", "observed"], ...] = ("paused", "observed")
_COLOURS = {"failed": "yellow", "unknown": "red"}


def say_tools(tools: list[ToolUse], selection: RunFilter) -> None:
    seen = {result for tool in tools for result in RESULTS if tool[result]}
    results: list[Result] = [result for result in RESULTS if result != "unmarked" or result in seen]
    is_paid = any(tool["cost_micros"] for tool in tools)
    extras = [extra for extra in _EXTRA_COUNTS if any(tool[extra] for tool in tools)]
    counts = ["calls", *results, *extras, *(["cost"] if is_paid else [])]
    rows = [
        [
            tally(tool["calls"]),
            *(tally(tool[result]) for result in results),
            *(tally(tool[extra]) for extra in extras),
            *([part(tool["cost_micros"])] if is_paid else []),
            tool["effect"] or "-",
            tool["name"],
        ]
        for tool in tools
    ]
    if rows:
        table([[*map(str.upper, counts), "EFFECT", "TOOL"], *rows], right=range(len(counts)))
    else:
        say("No tool call is recorded." if selection.is_everything else "No tool call matches.")
    _say_meanings({*seen, *extras}, [tool["effect"] for tool in tools if tool["unknown"]])
    say_window(selection)


def say_tool_calls(calls: list[ToolCallRow]) -> None:
    if not calls:
        say("That run asked for no tool.")
        return
    is_paid = any(call["basis"] for call in calls)
    rows = [
        [
            local(call["at"]).strftime("%m-%d %H:%M:%S") if call["at"] else "unknown",
            tally(call["step"] or 0),
            *([part(call["cost_micros"]), call["basis"] or "-"] if is_paid else []),
            call["result"]
            + (f": {call['cause']}" if call["cause"] else "")
            + (" (observed)" if _was_only_seen(call) else ""),
            call["effect"] or "-",
            call["name"],
        ]
        for call in calls
    ]
    colours = [None, *(_COLOURS.get(call["result"]) for call in calls)]
    header = [
        f"TIME ({chosen_zone()})",
        "STEP",
        *(["COST", "BASIS"] if is_paid else []),
        "RESULT",
        "EFFECT",
        "TOOL",
    ]
    table([header, *rows], right={1, 2} if is_paid else {1}, colours=colours)
    effects = [call["effect"] for call in calls if call["result"] == "unknown"]
    seen = {"observed" for call in calls if _was_only_seen(call)}
    _say_meanings(seen | {call["result"] for call in calls}, effects)


def _was_only_seen(call: ToolCallRow) -> bool:
    return call["observed"] and call["result"] in ("done", "failed")


def _say_meanings(seen: Collection[str], effects_of_unknown: list[str | None]) -> None:
    is_harmless = set(effects_of_unknown) == {"read_only"}
    meanings = _MEANINGS | {"unknown": _UNANSWERED_READ} if is_harmless else _MEANINGS
    for result, meaning in meanings.items():
        if result in seen:
            paragraph(f"{result}: {meaning}")
