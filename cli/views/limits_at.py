"""The limits of a past time, as `limits --at` prints them."""

from cli.terminal import heading, paragraph, say
from cli.views.breaker import breaker_terms
from cli.views.budgets import budget_terms, say_overrides
from cli.views.formats import counted, moment
from cli.views.limit_pairs import limit_pairs
from ledger.queries.budgets import SetBy
from ledger.report.limit_periods import LimitPeriod
from ledger.report.limits_at import LimitsAt


def say_limits_at(then: LimitsAt) -> None:
    say(f"In force at {moment(then['at'])}, in {then['ledger']}")
    heading("Limits of each run, as runs last recorded them")
    for period in then["run_limits"]:
        _say_period(period)
    if not then["run_limits"]:
        which = "" if then["route"] is None else f" with the route or name {then['route']}"
        paragraph(f"No run{which} had started by then, so the log holds no limits for it.", "  ")
    if uncounted := then["uncounted_runs"]:
        paragraph(f"{counted(uncounted, 'run')} had still others; give a route or a name.", "  ")

    heading("Across runs")
    for budget in then["budgets"]:
        paragraph(f"budget {budget['name']}: {budget_terms(budget)}; {_set_by(budget)}", "  ")
        say_overrides(budget, "    ")
    if not then["budgets"]:
        say("  no budget")
    if (breaker := then["breaker"]) is None:
        say("  no breaker")
    else:
        state, colour = ("OPEN", "red") if breaker["state"] == "open" else ("closed", None)
        paragraph(f"breaker, {state}: {breaker_terms(breaker)}; {_set_by(breaker)}", "  ", colour)
    if damaged := then["damaged_runs"]:
        say()
        paragraph(f"This leaves out {counted(damaged, 'damaged run')}; run `audit`.", colour="red")


def _say_period(period: LimitPeriod) -> None:
    names = ", ".join(period["names"]) + (" and others" if period["has_more_names"] else "")
    whose = f"route {period['route']}" if period["route"] else f"runs named {names}"
    paragraph(whose + (", side by side with other limits" if period["side_by_side"] else ""), "  ")
    paragraph(", ".join(f"{name}={value}" for name, value in limit_pairs(period["limits"])), "    ")
    first, last = moment(period["first_at"]), moment(period["last_at"])
    paragraph(f"{counted(period['runs'], 'run')}, from {first} to {last}", "    ")


def _set_by(defined: SetBy) -> str:
    return f"set by {defined['set_by']} at {moment(defined['set_at'])}"
