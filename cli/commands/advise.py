import re
import textwrap
from contextlib import suppress
from datetime import timedelta
from decimal import Decimal
from functools import partial

import click

from cli.options import filters, json_option, open_ledger
from cli.terminal import complain_of, progress, say, say_json
from cli.views.formats import counted, moment
from cli.views.whatif import had_succeeded, savings
from ledger.queries.advice import Advice, advise_limits
from ledger.queries.selection import RunFilter
from projections.advice import LEAST_RUNS, Targets
from projections.durations import parse_duration
from projections.whatif.totals import WhatIfSummary

# Even with the longest names, this many stay within the size that haltledger.toml may have.
_MOST_ROUTES, _MOST_NAMES = 250, 5
_FLAGS = {
    "limit_steps": "--latency",
    "limit_active_time": "--latency",
    "limit_cost": "--cost-multiple",
}


def _latency(context: click.Context, option: click.Parameter, text: str | None) -> timedelta | None:
    if text is None:
        return None
    with suppress(ValueError):
        if latency := parse_duration(text):
            return latency
    raise click.BadParameter(
        f"{text!r} is no length of time above zero; give one such as 30s or 5m"
    )


def _multiple(context: click.Context, option: click.Parameter, text: str) -> Decimal:
    with suppress(ArithmeticError):
        if 1 <= (multiple := Decimal(text)) <= 1_000:
            return round(multiple, 3).normalize()
    raise click.BadParameter(f"{text!r} is not allowed; give a number from 1 to 1000, such as 3")


@click.command("advise")
@click.option(
    "--latency",
    metavar="DURATION",
    callback=_latency,
    help="How long a run may work, such as 30s. Without it, no time limit is advised.",
)
@click.option(
    "--cost-multiple",
    metavar="N",
    default=str(Targets().cost_multiple),
    show_default=True,
    callback=_multiple,
    help="How many times the median good run's cost a run may spend.",
)
@filters
@json_option
def command(
    latency: timedelta | None, cost_multiple: Decimal, selection: RunFilter, as_json: bool
) -> int:
    """Propose limits for each route, from its history.

    Prints TOML for haltledger.toml, with the reason for each number and the result of trying the
    limits on the same runs. Runs with no route are grouped by name.
    """
    store, targets = open_ledger("read"), Targets(latency, cost_multiple)
    advice = advise_limits(store, selection, targets, partial(progress, "Advising"))
    if as_json:
        say_json(advice.result())
    else:
        say_toml(advice.routes, selection)
    return complain_of(advice.damaged)


def say_toml(advice: list[Advice], selection: RunFilter) -> None:
    if not advice:
        _comment("There is no run to advise from. To see what there is: haltledger runs")
        return
    _comment(f"Advice for haltledger.toml, from {counted(sum(a.runs for a in advice), 'run')}.")
    for words, at in ("at or after", selection.since), ("before", selection.until):
        if at is not None:
            _comment(f"Only runs started {words} {moment(at)}.")
    # Once the file has a route, asking for one that it lacks is an error. So each gets a table.
    routes = [each for each in advice if each.proposals or each.is_route]
    if routes and not selection.is_everything:
        _comment("Filters can hide a route. The file must list all that your code asks for.")
    for each in routes[:_MOST_ROUTES]:
        _say_route(each)
    if (more := len(routes) - _MOST_ROUTES) > 0:
        say()
        _comment(f"Left out: {counted(more, 'quieter route')}. Use --route, --name or --json.")
    if thin := [each for each in advice if not (each.proposals or each.is_route)]:
        say()
        _comment(f"Too little history for these; advice needs {LEAST_RUNS} runs that succeeded:")
        for each in thin[:_MOST_NAMES]:
            say(f"#   {_key(each.name)} ({counted(each.runs, 'run')} in all)")
        if len(thin) > _MOST_NAMES:
            say(f"#   and {len(thin) - _MOST_NAMES:,} more")


def _say_route(advice: Advice) -> None:
    say()
    say(f"[routes.{_key(advice.name)}]", bold=True)
    say(f'why = "{advice.why}"')
    for limit, value, reason in advice.proposals:
        if value is None:
            _comment(f"No {limit}: {reason}.")
        else:
            _comment(
                reason, f'{limit} = "{value}"  ' if type(value) is str else f"{limit} = {value}  "
            )
    if advice.proposals:
        _comment(_trial(advice.trial.summary()))


def _trial(totals: WhatIfSummary) -> str:
    runs = counted(totals["runs"], "run")
    words = f"Tried on its {runs}: no new halt."
    if totals["halts"]:
        reasons = ", ".join(f"{n['halts']:,} {reason}" for reason, n in totals["reasons"].items())
        words = (
            f"Tried on its {runs}: {totals['halts']:,} would halt ({reasons}). "
            f"{had_succeeded(totals)} That saves {savings(totals)}."
        )
    stopping_good = (reason for reason, n in totals["reasons"].items() if n["succeeded"])
    if flags := sorted({_FLAGS[reason] for reason in stopping_good if reason in _FLAGS}):
        words += f" To stop fewer good runs, raise {' or '.join(flags)}."
    if totals["unknown"]:
        good = f"{totals['unknown_succeeded']:,} had succeeded"
        words += f" The record cannot tell for {totals['unknown']:,} ({good})."
    if late := totals["notes"].get("out_of_time"):
        words += f" Another {late:,} ended past the time limit, and may be cut short."
    if totals["notes"].get("actual_usage"):
        words += " Imported runs were tried by actual usage; the live gate can halt sooner."
    return words


def _comment(text: str, lead: str = "") -> None:
    for line in textwrap.wrap(
        text, 80, initial_indent=f"{lead}# ", subsequent_indent=f"{' ' * len(lead)}# "
    ):
        say(line)


def _key(name: str) -> str:
    if re.fullmatch(r"[A-Za-z0-9_-]+", name):
        return name
    # The file's reader refuses a long row of dotted names, even within quotes.
    unsafe = r'[^ -~]|["\\]'
    if name.count(".") > 8:
        unsafe += r"|\."
    return '"' + re.sub(unsafe, lambda match: _escaped(ord(match[0])), name) + '"'


def _escaped(code: int) -> str:
    return f"\\u{code:04X}" if code <= 0xFFFF else f"\\U{code:08X}"
