"""The table of runs, and what to say when there are none."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Literal

from typing_extensions import ReadOnly, TypedDict

from cli.options import command_line
from cli.terminal import complain, paragraph, say, table
from cli.time_options import chosen_zone, local
from cli.views.formats import STATUS_COLOURS, Ended, counted, dollars_cell, measured, moment
from ledger.log.store import Store
from ledger.queries.run_ids import newest_run
from ledger.queries.runs import RunRow
from ledger.queries.selection import RunFilter
from projections.figures import total_if_known

_SHORT_REASONS = {
    "loop_detected": "loop",
    "repeated_tool_failures": "failures",
    "model_unavailable": "unavailable",
    "breaker_open": "breaker",
    "policy_abort": "policy",
}
CAUSE_WORDS = {"uncapped": "no cap", "unpriced": "no price", "opaque": "no usage"}
_MARKS: dict[Literal["estimated_micros", "held_micros"], tuple[str, str]] = {
    "estimated_micros": ("~", "includes an estimate, for a call that reported no usage"),
    "held_micros": ("*", "includes a hold, for a call with no outcome yet"),
}


class Costed(TypedDict):
    """Any result with a run's cost, and the parts of it that are unsure."""

    cost_micros: ReadOnly[int | None]
    estimated_micros: ReadOnly[int | None]
    held_micros: ReadOnly[int | None]


def say_runs(runs: Sequence[RunRow], sort: str | None = None) -> None:
    """The table of runs. It gains a column where it would not show what it is sorted by."""
    year = local(datetime.now(UTC)).year
    this_year = all(local(run["started_at"]).year == year for run in runs if run["started_at"])
    layout = "%m-%d %H:%M" if this_year else "%Y-%m-%d %H:%M"
    extra = [sort] if sort and sort in ("tokens", "duration") else []
    # The name comes last, so that a long one moves no other column.
    rows = [
        [
            run["id"],
            local(run["started_at"]).strftime(layout) if run["started_at"] else "unknown",
            f"halted: {CAUSE_WORDS[run['cause']]}" if run["cause"] else short_status(run),
            f"{run['steps']:,}",
            marked_cost(run),
            *(_sorted_figure(run, name) for name in extra),
            "! " * run["outside_budgets"] + marked_name(run["name"], run["parent_id"]),
        ]
        for run in runs
    ]
    colours = [None, *(STATUS_COLOURS.get(run["status"]) for run in runs)]
    header = ["RUN", f"START ({chosen_zone()})", "STATUS", "STEPS", "COST", *map(str.upper, extra)]
    table([[*header, "NAME"], *rows], right=range(3, len(header)), colours=colours)
    say_cost_marks(runs)
    if halted := sum(run["halted_turns"] or 0 for run in runs):
        say(f"These runs also had {counted(halted, 'halted turn')}; `stats` gives the reasons")
    for run in runs:
        if count := run["reopenings"]:
            say(f"{run['id']} was reopened after {counted(count, 'halt')}; `why` says by whom")
    if any(run["parent_id"] for run in runs):
        say("> a sub-run, whose cost is not in its parent's row; `show` draws the tree")
    if unguarded := sum(run["reason"] == "no_guarded_call" for run in runs):
        say(f"{counted(unguarded, 'run')} failed with no_guarded_call: no model call met the proxy")
    if any(run["outside_budgets"] for run in runs):
        say("! outside shared budgets: it began in a fallback ledger, during an outage")


def _sorted_figure(run: RunRow, sort: str) -> str:
    if sort == "duration":
        return measured("elapsed_ms", run["elapsed_ms"])
    return measured("tokens", total_if_known((run["input_tokens"], run["output_tokens"])))


def marked_name(name: str, parent_id: str | None) -> str:
    """A run's name in a table, where a sub-run has a mark."""
    return f"> {name}" if parent_id else name


def marked_cost(run: Costed) -> str:
    marks = "".join(mark for key, (mark, _) in _MARKS.items() if run[key])
    if run.get("reason") == "no_guarded_call":
        return "unknown"
    if run["cost_micros"] is None and run.get("status") == "imported":
        return marks + "unknown"  # it may be the usage that is missing, and not the price
    return marks + dollars_cell(run["cost_micros"])


def say_cost_marks(runs: Sequence[Costed]) -> None:
    for key, (mark, meaning) in _MARKS.items():
        if any(run[key] for run in runs):
            say(f"{mark} {meaning}")


def window(selection: RunFilter) -> str:
    """The period as it was read, or "" for none."""
    bounds = ("at or after", selection.since), ("before", selection.until)
    return " and ".join(f"{word} {moment(at)}" for word, at in bounds if at)


def say_window(selection: RunFilter, what: str = "runs started") -> None:
    if words := window(selection):
        paragraph(f"Only {what} {words}.")


def warn_none_selected(selection: RunFilter, form: str, what: str = "run") -> None:
    """JSON and CSV cannot say that the filters left nothing, so standard error does."""
    if form != "text" and not selection.is_everything:
        complain(f"no {what} matches these filters {window(selection)}".rstrip())


def say_none_selected(selection: RunFilter, store: Store) -> None:
    if newest_run(store) is None:
        paragraph(f"The ledger at {store.location} has no runs yet. To make a few:")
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
