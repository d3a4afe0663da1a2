from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

import click

from cli.options import filters, open_ledger, tag_filter
from cli.tables import Form, say_table, table_options
from cli.terminal import paragraph, say, table
from cli.time_options import named_period
from cli.views.formats import FLOOR_NOTE, MEASURE_NAMES, counted, measured, outcome, percent, spend
from cli.views.runs import say_window, warn_none_selected, window
from ledger.queries.comparison import Comparison, LimitValue, compare
from ledger.queries.selection import RunFilter
from ledger.queries.stats import FIGURES
from ledger.queries.tool_use import RESULTS, ToolUse

_KINDS = ("tag", "route", "name", "model", "user", "tool", "before", "after")
_COLUMNS = ("section", "item", "measure", "a", "b")
_MOST_VALUES = 3
_RANKS: tuple[Literal["p50", "p90"], ...] = ("p50", "p90")
_BAD_RESULTS: tuple[Literal["failed", "refused", "unknown"], ...] = ("failed", "refused", "unknown")


@click.command("compare")
@click.argument("a")
@click.argument("b")
@filters
@table_options
def command(a: str, b: str, selection: RunFilter, form: Form) -> None:
    """Show what differs between two sets of runs.

    A and B are each tag:KEY=VALUE, route:ROUTE, name:NAME, model:MODEL, user:ID, tool:NAME,
    before:WHEN or after:WHEN. Both times mean the start of a day or period. The filters apply to
    both sides. For example: haltledger compare before:2026-11-02 after:2026-11-02
    """
    sides = _narrowed(selection, a), _narrowed(selection, b)
    comparison = compare(open_ledger("read"), *sides)
    for name, side, found in zip((a, b), sides, (comparison["a"], comparison["b"]), strict=True):
        if not found["total"]["runs"]:
            warn_none_selected(side, form, f"run of {name}")
    say_table(
        form,
        _COLUMNS,
        [dict(zip(_COLUMNS, row, strict=True)) for row in _flat_rows(comparison)],
        lambda: say_comparison(comparison, a, b, sides),
        document=comparison,
    )


def _narrowed(selection: RunFilter, side: str) -> RunFilter:
    kind, _, value = side.partition(":")
    if kind not in _KINDS or not value:
        raise click.UsageError(
            f"{side!r} names no runs; write {':..., '.join(_KINDS)}:..., such as tag:deploy=v12"
        )
    if kind in ("before", "after"):
        at = named_period(value).start
        if kind == "before":
            selection = selection._replace(until=min(at, selection.until or at))
        else:
            selection = selection._replace(since=max(at, selection.since or at))
        if selection.since and selection.until and selection.since >= selection.until:
            raise click.UsageError(f"{side!r} lies outside --since and --until; widen those")
        return selection
    if kind == "tag":
        return selection._replace(tag=(*selection.tag, tag_filter(value)))
    if getattr(selection, kind):
        raise click.UsageError(f"{side!r} already chooses the {kind}; leave out --{kind}")
    chosen: dict[str, Any] = {kind: (value,)}
    return selection._replace(**chosen)


def _flat_rows(comparison: Comparison) -> Iterator[tuple[object, ...]]:
    """Every figure as one row of `_COLUMNS`."""

    def side_by_side(
        section: str,
        item: str,
        names: Iterable[str],
        a: Mapping[str, object],
        b: Mapping[str, object],
    ) -> Iterator[tuple[object, ...]]:
        return ((section, item, name, a[name], b[name]) for name in names)

    a, b = comparison["a"], comparison["b"]
    yield from side_by_side("total", "", FIGURES, a["total"], b["total"])
    for item, runs in _paired_outcomes(comparison).items():
        yield "outcomes", item, "runs", *runs
    for item, tools in _paired_tools(comparison).items():
        yield from side_by_side("tools", item, ("calls", *RESULTS), *tools)
    for item, spread in a["percentiles"].items():
        yield from side_by_side("percentiles", item, spread, spread, b["percentiles"][item])
    for limit in comparison["limits"]:
        yield "limits", limit["limit"], "values", limit["a"], limit["b"]


def say_comparison(
    comparison: Comparison, a: str, b: str, sides: tuple[RunFilter, RunFilter]
) -> None:
    totals = comparison["a"]["total"], comparison["b"]["total"]
    runs = [total["runs"] for total in totals]
    if all(runs):
        rows = [["", a, b, "CHANGE"], ["runs", *(f"{count:,}" for count in runs), ""]]
        rows.append(["total cost", *map(spend, totals), ""])
        for title, section in (
            ("SHARE OF RUNS", _outcomes(comparison, runs)),
            ("PER ENDED RUN", _percentiles(comparison)),
            ("TOOLS", _tools(comparison, runs)),
            ("LIMITS THAT DIFFER", _limits(comparison)),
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
    if comparison["runs_in_both"]:
        say(f"On both sides: {counted(comparison['runs_in_both'], 'run')}.")
    if window(sides[0]) == window(sides[1]):
        say_window(sides[0])
    else:
        for side, selection in zip((a, b), sides, strict=True):
            if words := window(selection):
                paragraph(f"{side} is the runs started {words}.")


def _paired_outcomes(comparison: Comparison) -> dict[str, tuple[int, int]]:
    """How many runs had each outcome, on both sides."""
    a, b = (
        {outcome(row): row["runs"] for row in side["outcomes"]}
        for side in (comparison["a"], comparison["b"])
    )
    return {item: (a.get(item, 0), b.get(item, 0)) for item in a | b}


def _paired_tools(comparison: Comparison) -> dict[str, tuple[ToolUse, ToolUse]]:
    """Each tool on both sides. Where a side lacks it, its counts are zero."""
    unused = ToolUse(
        name="",
        effect=None,
        calls=0,
        done=0,
        failed=0,
        refused=0,
        unknown=0,
        unmarked=0,
        paused=0,
        observed=0,
        cost_micros=0,
    )
    a, b = (
        {tool["name"]: tool for tool in side["tools"]}
        for side in (comparison["a"], comparison["b"])
    )
    return {name: (a.get(name, unused), b.get(name, unused)) for name in a | b}


def _outcomes(comparison: Comparison, runs: list[int]) -> Iterator[list[str]]:
    for item, (a, b) in _paired_outcomes(comparison).items():
        yield _shares(item, a / runs[0], b / runs[1])


def _percentiles(comparison: Comparison) -> Iterator[list[str]]:
    for measure, name in MEASURE_NAMES.items():
        for rank in _RANKS:
            a, b = (
                comparison["a"]["percentiles"][measure][rank],
                comparison["b"]["percentiles"][measure][rank],
            )
            yield [f"{name}, {rank}", measured(measure, a), measured(measure, b), _change(a, b)]


def _tools(comparison: Comparison, runs: list[int]) -> Iterator[list[str]]:
    for name, pair in _paired_tools(comparison).items():
        a, b = (tool["calls"] / total for tool, total in zip(pair, runs, strict=True))
        rates = ("<0.01" if 0 < rate < 0.01 else f"{rate:,.2f}" for rate in (a, b))
        yield [f"{name}, calls a run", *rates, _change(a, b)]
        for result in _BAD_RESULTS:
            if not any(tool[result] for tool in pair):
                continue
            shares = (tool[result] / tool["calls"] if tool["calls"] else None for tool in pair)
            row = _shares(f"  {result}", *shares)
            for place, tool in enumerate(pair, start=1):
                if result == "failed" and tool["unmarked"]:  # any of those may have failed too
                    row[place], row[-1] = "unknown", ""
            yield row


def _limits(comparison: Comparison) -> Iterator[list[str]]:
    def listed(values: list[LimitValue]) -> str:
        words = ["off" if value is None else str(value) for value in values[:_MOST_VALUES]]
        return ", ".join([*words, "..."] if len(values) > _MOST_VALUES else words)

    return ([one["limit"], listed(one["a"]), listed(one["b"]), ""] for one in comparison["limits"])


def _shares(name: str, a: float | None, b: float | None) -> list[str]:
    change = "" if a is None or b is None or a == b else f"{(b - a) * 100:+.1f} pts"
    return [name, percent(a), percent(b), change]


def _change(a: float | None, b: float | None) -> str:
    if not a or b is None or round(b / a, 2) == 1:
        return ""
    return f"{b / a - 1:+,.0%}"
