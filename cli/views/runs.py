"""The table of runs, and what to say when there are none."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Literal

from typing_extensions import ReadOnly, TypedDict

from cli.options import command_line
from cli.terminal import paragraph, say, table
from cli.views.formats import STATUS_COLOURS, Ended, dollars_cell, moment
from ledger.queries.runs import RunRow
from ledger.queries.selection import RunFilter

_SHORT_REASONS = {
    "loop_detected": "loop",
    "repeated_tool_failures": "failures",
    "model_unavailable": "unavailable",
    "breaker_open": "breaker",
    "policy_abort": "policy",
}
_MARKS: dict[Literal["estimated_micros", "held_micros"], tuple[str, str]] = {
    "estimated_micros": ("~", "includes an estimate, for a call that reported no usage"),
    "held_micros": ("*", "includes a hold, for a call with no outcome yet"),
}


class Costed(TypedDict):
    """Any result with a run's cost, and the parts of it that are unsure."""

    cost_micros: ReadOnly[int | None]
    estimated_micros: ReadOnly[int | None]
    held_micros: ReadOnly[int | None]


def say_runs(runs: Sequence[RunRow]) -> None:
    year = datetime.now(UTC).year
    this_year = all(run["started_at"].year == year for run in runs if run["started_at"])
    layout = "%m-%d %H:%M" if this_year else "%Y-%m-%d %H:%M"
    # The name comes last, so that a long one moves no other column.
    rows = [
        [
            run["id"],
            run["started_at"].strftime(layout) if run["started_at"] else "unknown",
            short_status(run),
            f"{run['steps']:,}",
            marked_cost(run),
            marked_name(run["name"], run["parent_id"]),
        ]
        for run in runs
    ]
    colours = [None, *(STATUS_COLOURS.get(run["status"]) for run in runs)]
    header = ["RUN", "START (UTC)", "STATUS", "STEPS", "COST", "NAME"]
    table([header, *rows], right={3, 4}, colours=colours)
    say_cost_marks(runs)
    if any(run["parent_id"] for run in runs):
        say("> a sub-run, whose cost is not in its parent's row; `show` draws the tree")


def marked_name(name: str, parent_id: str | None) -> str:
    """A run's name in a table, where a sub-run has a mark."""
    return f"> {name}" if parent_id else name


def marked_cost(run: Costed) -> str:
    marks = "".join(mark for key, (mark, _) in _MARKS.items() if run[key])
    if run["cost_micros"] is None and run.get("status") == "imported":
        return marks + "unknown"  # it may be the usage that is missing, and not the price
    return marks + dollars_cell(run["cost_micros"])


def say_cost_marks(runs: Sequence[Costed]) -> None:
    for key, (mark, meaning) in _MARKS.items():
        if any(run[key] for run in runs):
            say(f"{mark} {meaning}")


def say_window(selection: RunFilter, what: str = "runs started") -> None:
    bounds = ("at or after", selection.since), ("before", selection.until)
    if words := " and ".join(f"{word} {moment(at)}" for word, at in bounds if at):
        paragraph(f"Only {what} {words}.")


def say_none_selected(selection: RunFilter, location: str, *, log_is_empty: bool) -> None:
    if log_is_empty:
        paragraph(f"The ledger at {location} has no runs yet. To make a few:")
        say(f"  {command_line('demo')}")
    elif selection.is_everything:
        say("The log has runs, but the read models are empty. To fill them again:")
        say(f"  {command_line('rebuild')}")
    else:
        say_window(selection)
        say("No run matches these filters. To see what there is:")
        say(f"  {command_line('runs')}")


def short_status(run: Ended) -> str:
    if run["status"] != "halted" or not run["reason"]:
        return run["status"]
    return f"halted: {_SHORT_REASONS.get(run['reason'], run['reason'].removeprefix('limit_'))}"
