"""What lay behind a halt outside its run: a budget, the breaker, or the rest of its family."""

from cli.options import command_line
from cli.terminal import heading, paragraph, say, table
from cli.views.actor import actor_words
from cli.views.formats import (
    amount_cell,
    counted,
    dollars,
    dollars_cell,
    moment,
    recorded,
    run_name,
)
from ledger.queries.run.shared_refusal import BreakerCause, BudgetCause, SharedCauses
from projections.halts import Halt

# These only put `projections.rules` into words. The figures come from the replay.
_RULES = {
    "limit_shared_cost": "A model call is refused if its worst case, with what all runs have "
    "settled and held in a budget's window, would pass that budget.",
    "limit_shared_runs": "A run is refused once as many have started in a budget's window as "
    "that budget allows.",
    "breaker_open": "No run starts while the breaker is open.",
}
SHARERS = {
    "ancestor": "the ancestor itself",
    "run": "this run",
    "descendants": "its sub-runs",
    "other_descendants": "the other sub-runs",
}


def shared_rule(halt: Halt) -> str | None:
    if halt.cause == "ancestor_ended":
        return "A sub-run starts nothing more once a run above it is halted or cancelled."
    if halt.scope.startswith("ancestor:"):
        return "A sub-run spends the time, calls, tokens and money of its ancestors."
    if halt.cause == "blocked":
        return "A budget allows nothing to a user, route or tag value that is blocked."
    if halt.cause == "no_key":
        return "A budget with require_key allows nothing to a run that lacks its key."
    return _RULES.get(halt.reason)


def say_shared_causes(event: SharedCauses, halt: Halt) -> None:
    if event["budget"]:
        _say_budget(event["budget"], halt)
    if event["breaker"]:
        _say_breaker(event["breaker"], halt)
    if event["shares"]:
        heading("Who used it")
        rows = [
            [
                SHARERS[share["who"]],
                amount_cell(share["settled"], halt.unit),
                amount_cell(share["held"], halt.unit),
            ]
            for share in event["shares"]
        ]
        table([["", "SETTLED", "HELD"], *rows], right={1, 2}, indent="  ")
    kind, _, ancestor = halt.scope.partition(":")
    if kind == "ancestor":
        say()
        say(f"For the ancestor: {command_line('why ' + ancestor)}")


def _say_budget(budget: BudgetCause, halt: Halt) -> None:
    heading(f"Budget {budget['name']}, as this run saw it")
    whose = recorded(budget["user"]) if budget["user"] else budget["key"]
    per = (halt.per or "").replace(":", " ", 1)
    scope = f"the runs of {per} {whose or '(not named here)'}" if per else "all runs"
    paragraph(scope, "  counts  ")
    say(f"  window  {moment(budget['since'])} to {moment(budget['until'])}")
    say(f"  stream  {budget['stream']}, up to event {budget['stream_version']:,}")
    if budget["opening_micros"]:
        say(f"  before  {dollars(budget['opening_micros'])} was spent before the budget was set")
    if not budget["spenders"]:
        return
    heading("The runs that spent most in that window, holds included")
    rows = [
        [run["id"], dollars_cell(run["cost_micros"]), run["name"] or ""]
        for run in budget["spenders"]
    ]
    if budget["other_runs"]:
        others = counted(budget["other_runs"], "other run")
        rows.append([others, dollars_cell(budget["other_micros"]), ""])
    table([["RUN", "COST", "NAME"], *rows], right={1}, indent="  ")


def _say_breaker(breaker: BreakerCause, halt: Halt) -> None:
    heading("How the breaker opened")
    say(f"  when    {moment(breaker['opened_at'])}")
    if window := breaker["window"]:
        by_cost = halt.unit == "micros"
        used = dollars(window["settled_micros"]) if by_cost else counted(window["steps"], "step")
        say(f"  window  {counted(window['runs'], 'run')}, {used}")
    if breaker["tripped_by"]:
        paragraph(f"run {run_name(breaker['tripped_by'])}, which tipped it over", "  by      ")
    else:
        paragraph(breaker["by"] or "an operator who gave no name", "  by      ")
        paragraph(breaker["note"] or "", "  note    ")
        if breaker["actor"]:
            paragraph(actor_words(breaker["actor"]), "  from    ")
    say(f"  stream  {breaker['stream']}, event {breaker['stream_version']:,}")
