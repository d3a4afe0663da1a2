from functools import partial

import click

from cli.options import by_option, filters, json_option, note_option, open_ledger
from cli.terminal import complain_of, paragraph, progress, say, say_json, table
from cli.views.formats import counted, dollars, outcome, span
from ledger.admin.recover import (
    OpenTool,
    OpenWork,
    RecoveredRun,
    recover_runs,
)
from ledger.context import LedgerContext
from ledger.queries.selection import RunFilter


@click.command("recover")
@click.argument("runs", metavar="[RUN]...", nargs=-1)
@filters
@click.option("--dry-run", is_flag=True, help="List what would be closed, and change nothing.")
@by_option
@note_option
@json_option
def command(
    runs: tuple[str, ...],
    selection: RunFilter,
    dry_run: bool,
    by: str,
    note: str | None,
    as_json: bool,
) -> int:
    """Close what dead processes left open.

    A model call with no outcome is charged its hold, and an open tool is recorded as
    interrupted. A driven run can then be resumed, a keyed run is idle, and any other ends as
    failed. A run whose process has renewed its lease in the last 30 seconds is left alone.
    """
    context = LedgerContext(open_ledger("read" if dry_run else "write"))
    result, failures = recover_runs(
        context,
        runs,
        selection,
        by=by,
        note=note,
        dry_run=dry_run,
        progress=partial(progress, "Recovering"),
    )
    if as_json:
        say_json(result)
    elif result["runs"] or not failures:
        say_recovery(result["runs"], dry_run=dry_run, filtered=not selection.is_everything)
    return complain_of(failures)


def say_recovery(runs: list[RecoveredRun], *, dry_run: bool, filtered: bool) -> None:
    for run in runs:
        paragraph(f"Run {run['id']} ({run['name']}) {_fate(run, dry_run)}.")
        rows = [
            [f"call {hold['call']}", _age(hold), dollars(hold["cost_micros"]), hold["model"]]
            for hold in run["holds"]
        ] + [
            [f"tool {tool['call']}", _age(tool), "outcome unknown", _tool(tool)]
            for tool in run["tools"]
        ]
        if rows:
            table(rows, right={1}, indent="  ", header=False)
    if runs:
        say()
    paragraph(_summary(runs, dry_run, filtered))
    if resumable := sum(run["resumable"] for run in runs):
        paragraph(f"Your application can resume {counted(resumable, 'run')}: driver.resume(RUN)")
    if dry_run:
        say("This was a dry run. Nothing changed.")


def _fate(run: RecoveredRun, dry_run: bool) -> str:
    if run["ended"]:
        return f"{'would end' if dry_run else 'has now ended'} as {outcome(run)}"
    if run["ended_turn"]:
        return f"{'would be' if dry_run else 'is now'} idle, and its next turn can begin"
    if run["resumable"]:
        return "can be resumed"
    return "is alive, and is left alone" if run["status"] == "running" else f"stays {run['status']}"


def _summary(runs: list[RecoveredRun], dry_run: bool, filtered: bool) -> str:
    costs = [hold["cost_micros"] for run in runs for hold in run["holds"]]
    tools, ended = sum(len(run["tools"]) for run in runs), sum(run["ended"] for run in runs)
    if not (costs or tools or ended or any(run["ended_turn"] for run in runs)):
        return (
            f"Nothing to recover{' in the runs that match' if filtered else ''}. "
            "A killed process counts as alive for up to 30 seconds."
        )
    close, end = ("Would close", "end") if dry_run else ("Closed", "ended")
    words = (
        f"{close} {counted(len(costs), 'model call')} and {counted(tools, 'tool')}, "
        f"and {end} {counted(ended, 'run')}."
    )
    costs += [t["price_micros"] for run in runs for t in run["tools"] if t["price_micros"]]
    if not costs:
        return words
    priced = [cost for cost in costs if cost is not None]
    charges = [dollars(sum(priced))] if priced else []
    if unpriced := len(costs) - len(priced):
        charges.append(f"an unknown amount for {counted(unpriced, 'unpriced call')}")
    return f"{words} What was held stays charged, as an estimate: {', and '.join(charges)}."


def _age(item: OpenWork) -> str:
    return f"{span(item['age_ms'] // 1_000 * 1_000)} old"


def _tool(tool: OpenTool) -> str:
    return f"{tool['name']} ({tool['effect']})" if tool["effect"] else tool["name"]
