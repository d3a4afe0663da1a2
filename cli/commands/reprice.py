from collections.abc import Mapping
from functools import partial

import click

from cli.options import by_option, filters, from_flags, json_option, open_ledger
from cli.terminal import complain_of, heading, paragraph, progress, say, say_json, table
from cli.views.corrections import price_terms
from cli.views.formats import counted, dollars
from ledger.admin.reprice import Repriced, RepricedRun, reprice
from ledger.context import LedgerContext
from ledger.gate.paid_tools import micros_of
from ledger.queries.selection import RunFilter
from projections.corrections import Obstacle
from projections.money import Price
from projections.tool_charges import TOOL_PREFIX

MOST_RUNS = 10
_OBSTACLES: dict[Obstacle, str] = {
    "stated_cost": "with a cost that the provider, your code or the imported log stated",
    "no_outcome": "with no outcome yet; reprice again when they end, or after `haltledger recover`",
    "no_usage": "whose tokens nobody knows",
    "several_models": "that several models served, each at its own price",
    "other_model": "that another model served; to correct those, give its name as --model",
}


@click.command("reprice")
@click.option("--model", "name_of_model", metavar="MODEL", help="Whose calls to correct.")
@click.option("--input", metavar="DOLLARS", help="Per million input tokens.")
@click.option("--output", metavar="DOLLARS", help="Per million output tokens.")
@click.option("--cached-input", metavar="DOLLARS", help="Per million read. Default: --input.")
@click.option("--cache-write", metavar="DOLLARS", help="Per million written. Default: --input.")
@click.option(
    "--cache-write-1h",
    metavar="DOLLARS",
    help="The same for the one-hour cache. Default: its premium stays as it was.",
)
@click.option("--tool", metavar="NAME", help="A paid tool, in place of --model.")
@click.option("--price", metavar="DOLLARS", help="For each call of that tool.")
@partial(filters, by_model=False)
@by_option
@click.option("--note", metavar="TEXT", help="Why. It stays in the log, less the user's id.")
@click.option("--yes", is_flag=True, help="Write the corrections. It needs --note.")
@json_option
def command(
    name_of_model: str | None,
    tool: str | None,
    price: str | None,
    selection: RunFilter,
    by: str,
    note: str | None,
    yes: bool,
    as_json: bool,
    **rates: str | None,
) -> int:
    """Correct the price of calls that were already made.

    Without --yes it is a preview. Totals and budgets follow a correction, and earlier verdicts
    stand. A cost that the provider stated is left alone. As in `cost`, --since and --until
    select calls, and the other filters select runs.
    """
    name, new_price = _name_and_price(name_of_model, rates, tool, price)
    if yes and not (note or "").strip():
        raise click.UsageError("say why the price changes: add --note TEXT")
    result = reprice(
        LedgerContext(open_ledger("write" if yes else "read")),
        name,
        new_price,
        selection,
        by=by,
        note=note,
        preview=not yes,
        progress=partial(progress, "Correcting" if yes else "Checking"),
    )
    if as_json:
        say_json(result)
    else:
        _say_repriced(result)
    return complain_of(result["failures"])


def _name_and_price(
    model: str | None, rates: Mapping[str, str | None], tool: str | None, price: str | None
) -> tuple[str, Price | int]:
    if tool and price and not model and not any(rates.values()):
        try:
            return TOOL_PREFIX + tool.removeprefix(TOOL_PREFIX), micros_of("--price", price)
        except ValueError as error:
            raise click.UsageError(str(error)) from None
    is_of_a_model = not (tool or price or (model or "").startswith(TOOL_PREFIX))
    if model and rates["input"] and rates["output"] and is_of_a_model:
        return model, from_flags(Price, **rates)
    raise click.UsageError("give --model with --input and --output, or --tool with --price")


def _say_repriced(result: Repriced) -> None:
    if result["calls"]:
        _say_changes(result)
    elif result["unchanged_calls"] or result["left_alone"] or result["failures"]:
        say("No call would change." if result["preview"] else "No call changed.")
    else:
        paragraph(
            f"No call of {result['model']} matches. For the names: haltledger cost --by model"
        )
    if result["unchanged_calls"]:
        say(f"Already right: {counted(result['unchanged_calls'], 'call')}.")
    if result["left_alone"]:
        heading("Left alone")
    for cause, count in result["left_alone"].items():
        names = f": {', '.join(result['other_models'])}" if cause == "other_model" else ""
        paragraph(f"{counted(count, 'call')} {_OBSTACLES[cause]}{names}", "  ")
    if result["calls"]:
        say()
        if result["preview"]:
            say("Nothing changed. To write the corrections, add --yes and --note TEXT.")
        else:
            paragraph(f"Recorded as by {result['by']}: {result['note']}")
            say("New calls still use the price that your program has, so mend that too.")


def _say_changes(result: Repriced) -> None:
    runs = result["runs"]
    paragraph(
        f"{'Would correct' if result['preview'] else 'Corrected'} "
        f"{counted(result['calls'], 'call')} of {result['model']} in {counted(len(runs), 'run')}, "
        f"from {dollars(result['was_micros'])} to {dollars(result['cost_micros'])}, "
        f"at {price_terms(result['price'])}."
    )
    rows = [["RUN", "CALLS", "BEFORE", "AFTER", "NAME"], *map(_cells, runs[:MOST_RUNS])]
    table(rows, right=(1, 2, 3), indent="  ")
    if len(runs) > MOST_RUNS:
        say(f"  and {len(runs) - MOST_RUNS:,} more; --json has all")
    if result["unpriced_calls"]:
        say(f"Of these, {counted(result['unpriced_calls'], 'call')} had no price.")


def _cells(run: RepricedRun) -> list[str]:
    costs = dollars(run["was_micros"]), dollars(run["cost_micros"])
    return [run["id"], f"{run['calls']:,}", *costs, run["name"]]
