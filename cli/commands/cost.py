import click

from cli.options import filters, open_ledger
from cli.tables import Form, say_table, table_options
from cli.terminal import paragraph, say, table
from cli.time_options import chosen_zone
from cli.views.formats import FLOOR_NOTE, counted, part, spend, tally
from cli.views.runs import say_window, warn_none_selected
from ledger.queries.cost import FIGURES, GROUPINGS, Cost, CostFigures, CostGroup, cost_by
from ledger.queries.rows import SPEND_PARTS
from ledger.queries.selection import RunFilter
from ledger.queries.time_groups import TIME_GROUPINGS
from projections.values import suggest


def _groupings(context: click.Context, option: click.Parameter, given: list[str]) -> list[str]:
    keys = [key.strip() for text in given for key in text.split(",")]
    for key in keys:
        if key not in GROUPINGS and not (key.startswith("tag:") and key != "tag:"):
            advice = suggest(key, (*GROUPINGS, "tag:KEY"))
            raise click.BadParameter(f"cannot group by {key!r}; {advice}")
    return list(dict.fromkeys(keys))


@click.command("cost")
@click.option(
    "--group-by",
    "--by",
    "by",
    metavar="KEY[,KEY...]",
    multiple=True,
    default=["name"],
    show_default=True,
    callback=_groupings,
    help=f"Any of {', '.join(GROUPINGS)} and tag:KEY.",
)
@filters
@table_options
def command(by: list[str], selection: RunFilter, form: Form) -> None:
    """Add up what model calls and paid tools cost, and how sure that is.

    Here --since, --until and --model select calls, whenever their run started. The other filters
    select runs. A call is in the hour, day, week or month in which it was sent, in UTC or in
    --timezone ZONE. By model, a paid tool is tool:NAME. CALLS counts model calls only.
    """
    cost = cost_by(open_ledger("read"), selection, by, chosen_zone())
    if not cost["groups"]:
        warn_none_selected(selection, form, "model call")
    columns = [*by, "user_key", *FIGURES] if "user" in by else [*by, *FIGURES]
    rows = [group.flat() for group in cost["groups"]]
    document = {**cost, "groups": rows}
    say_table(form, columns, rows, lambda: say_cost(cost, by, selection), document=document)


def say_cost(cost: Cost, by: list[str], selection: RunFilter) -> None:
    if cost["groups"]:
        _say_groups(cost["groups"], cost["total"], by)
    else:
        say("No model call is recorded." if selection.is_everything else "No model call matches.")
    say_window(selection, "calls sent")
    if selection.model:
        paragraph(f"Only calls to {' or '.join(selection.model)}, not the rest of their runs.")
    if cost["untimed_calls"]:
        paragraph(f"Left out: {counted(cost['untimed_calls'], 'imported call')} of unknown time.")


def _say_groups(groups: list[CostGroup], total: CostFigures, by: list[str]) -> None:
    keys = [
        f"{key.upper()} ({chosen_zone()})"
        if key in TIME_GROUPINGS
        else key.removeprefix("tag:").upper()
        for key in by
    ]
    # The keys come last, so that a long one moves no figure.
    figures = ["COST", "REPORTED", "ESTIMATED", "HELD", "CALLS", "UNPRICED"]
    rows = [[*_figures(group.figures), *(_key(group, key) for key in by)] for group in groups]
    if len(groups) > 1:
        rows.append([*_figures(total), "(total)", *[""] * (len(by) - 1)])
    table([[*figures, *keys], *rows], right=range(len(figures)))
    if total["reported_micros"]:
        say("REPORTED: the cost that the provider stated, or else its usage at the model's price.")
    if total["estimated_micros"]:
        paragraph(
            "ESTIMATED: calls that reported no usage, or only a part; the rest is their "
            "projection. Also paid tools that did not succeed, at their price."
        )
    if total["held_micros"]:
        say("HELD: calls with no outcome yet, counted at their projection.")
    if total["unpriced_calls"]:
        paragraph(FLOOR_NOTE)


def _key(group: CostGroup, key: str) -> str:
    if (value := group.keys[key]) is not None:
        return value
    if key == "user" and group.user_key:
        return f"(id not kept: {group.user_key[:8]})"
    return "(unknown)" if key in (*TIME_GROUPINGS, "model", "provider") else "(none)"


def _figures(group: CostFigures) -> list[str]:
    parts = (part(group[name]) for name in SPEND_PARTS)
    return [spend(group), *parts, tally(group["calls"]), tally(group["unpriced_calls"])]
