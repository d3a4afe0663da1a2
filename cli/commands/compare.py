from collections.abc import Iterator
from typing import Any

import click

from cli.options import filters, open_ledger, tag_filter
from cli.tables import Form, say_table, table_options
from cli.terminal import paragraph, say, table
from cli.views.formats import FLOOR_NOTE, MEASURE_NAMES, counted, measured, outcome, percent, spend
from cli.views.runs import say_window
from ledger.queries.comparison import compare
from ledger.queries.rows import JsonRow
from ledger.queries.selection import RunFilter
from ledger.queries.stats import FIGURES
from ledger.queries.tool_use import RESULTS

_KINDS = ("tag", "route", "name", "model", "user")


@click.command("compare")
@click.argument("a")
@click.argument("b")
@filters
@table_options
def command(a: str, b: str, selection: RunFilter, form: Form) -> None:
    """Show what differs between two sets of runs.

    A and B are each tag:KEY=VALUE, route:ROUTE, name:NAME, model:MODEL or user:ID. The filters
    apply to both. For example: haltledger compare tag:deploy=v11 tag:deploy=v12
    """
    sides = _narrowed(selection, a), _narrowed(selection, b)
    facts = compare(open_ledger("read"), *sides)
    say_table(
        form,
        ("section", "item", "measure", "a", "b"),
        comparison_rows(facts),
        lambda: say_comparison(facts, a, b, selection),
        document=facts,
    )


def _narrowed(selection: RunFilter, side: str) -> RunFilter:
    kind, _, value = side.partition(":")
    if kind not in _KINDS or not value:
        raise click.UsageError(
            f"{side!r} names no runs; write {':..., '.join(_KINDS)}:..., such as tag:deploy=v12"
        )
    if kind == "tag":
        return selection._replace(tag=(*selection.tag, tag_filter(value)))
    if getattr(selection, kind):
        raise click.UsageError(f"{side!r} already chooses the {kind}; leave out --{kind}")
    chosen: dict[str, Any] = {kind: (value,)}
    return selection._replace(**chosen)


_SECTIONS = {"outcomes": ("runs",), "tools": ("calls", *RESULTS)}
_MOST_VALUES = 3


def comparison_rows(facts: JsonRow) -> list[JsonRow]:
    """Every figure as one flat row."""
    a, b = facts["a"], facts["b"]
    rows = [("total", "", name, a["total"][name], b["total"][name]) for name in FIGURES]
    for section, measures in _SECTIONS.items():
        for item, (of_a, of_b) in _paired(facts, section).items():
            rows += [(section, item, name, of_a[name], of_b[name]) for name in measures]
    for item, of_a in a["percentiles"].items():
        of_b = b["percentiles"][item]
        rows += [("percentiles", item, name, of_a[name], of_b[name]) for name in of_a]
    rows += [("limits", one["limit"], "values", one["a"], one["b"]) for one in facts["limits"]]
    return [dict(zip(("section", "item", "measure", "a", "b"), row, strict=True)) for row in rows]


def say_comparison(facts: JsonRow, a: str, b: str, selection: RunFilter) -> None:
    totals = facts["a"]["total"], facts["b"]["total"]
    runs = [total["runs"] for total in totals]
    if all(runs):
        rows = [["", a, b, "CHANGE"], ["runs", *(f"{count:,}" for count in runs), ""]]
        rows.append(["total cost", *map(spend, totals), ""])
        for title, section in (
            ("SHARE OF RUNS", _outcomes(facts, runs)),
            ("PER ENDED RUN", _percentiles(facts)),
            ("TOOLS", _tools(facts, runs)),
            ("LIMITS THAT DIFFER", _limits(facts)),
        ):
            if lines := list(section):
                rows += [[""] * 4, [title, "", "", ""], *lines]
        table(rows, right={1, 2, 3})
        say()
        say("Percentiles are by nearest rank, among the runs where the figure is known.")
    for side, count in zip((a, b), runs, strict=True):
        if not count:
            paragraph(f"No run matches {side}, so there is nothing to compare.")
    if all(runs) and any(total["unpriced_runs"] for total in totals):
        paragraph(FLOOR_NOTE)
    if facts["runs_in_both"]:
        say(f"On both sides: {counted(facts['runs_in_both'], 'run')}.")
    say_window(selection)


def _paired(facts: JsonRow, section: str) -> dict[str, list[JsonRow]]:
    """Each item on both sides. Where a side lacks it, its counts are zero."""
    absent = dict.fromkeys(_SECTIONS[section], 0)
    a, b = (
        {row["name"] if "name" in row else outcome(row): row for row in facts[side][section]}
        for side in "ab"
    )
    return {item: [a.get(item, absent), b.get(item, absent)] for item in a | b}


def _outcomes(facts: JsonRow, runs: list[int]) -> Iterator[list[str]]:
    for item, pair in _paired(facts, "outcomes").items():
        yield _shares(item, *(row["runs"] / total for row, total in zip(pair, runs, strict=True)))


def _percentiles(facts: JsonRow) -> Iterator[list[str]]:
    for measure, name in MEASURE_NAMES.items():
        for rank in "p50", "p90":
            a, b = (facts[side]["percentiles"][measure][rank] for side in "ab")
            yield [f"{name}, {rank}", measured(measure, a), measured(measure, b), _change(a, b)]


def _tools(facts: JsonRow, runs: list[int]) -> Iterator[list[str]]:
    for name, pair in _paired(facts, "tools").items():
        a, b = (tool["calls"] / total for tool, total in zip(pair, runs, strict=True))
        rates = ("<0.01" if 0 < rate < 0.01 else f"{rate:,.2f}" for rate in (a, b))
        yield [f"{name}, calls a run", *rates, _change(a, b)]
        for result in "failed", "refused", "unknown":
            if not any(tool[result] for tool in pair):
                continue
            shares = (tool[result] / tool["calls"] if tool["calls"] else None for tool in pair)
            row = _shares(f"  {result}", *shares)
            for place, tool in enumerate(pair, start=1):
                if result == "failed" and tool["unmarked"]:  # any of those may have failed too
                    row[place], row[-1] = "unknown", ""
            yield row


def _limits(facts: JsonRow) -> Iterator[list[str]]:
    def listed(values: list[object]) -> str:
        words = ["off" if value is None else str(value) for value in values[:_MOST_VALUES]]
        return ", ".join(words + ["..."] * (len(values) > _MOST_VALUES))

    return ([one["limit"], listed(one["a"]), listed(one["b"]), ""] for one in facts["limits"])


def _shares(name: str, a: float | None, b: float | None) -> list[str]:
    change = "" if a is None or b is None or a == b else f"{(b - a) * 100:+.1f} pts"
    return [name, percent(a), percent(b), change]


def _change(a: float | None, b: float | None) -> str:
    if not a or b is None or round(b / a, 2) == 1:
        return ""
    return f"{b / a - 1:+,.0%}"
