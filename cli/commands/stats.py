import click

from cli.options import filters, open_ledger
from cli.tables import Form, say_table, table_options
from cli.terminal import paragraph, say, table
from cli.time_options import chosen_zone, local
from cli.views.formats import (
    FLOOR_NOTE,
    MEASURE_NAMES,
    STATUS_COLOURS,
    counted,
    dollars,
    measured,
    outcome,
    percent,
    spend,
    tally,
)
from cli.views.observed_limits import say_observed_limits
from cli.views.runs import CAUSE_WORDS, say_none_selected, say_window, warn_none_selected
from ledger.queries.selection import RunFilter
from ledger.queries.stats import (
    FIGURES,
    PERCENTILES,
    Outcome,
    Period,
    RunTotals,
    Spread,
    Stats,
    run_stats,
)
from projections.durations import format_duration

_COLUMNS = ("status", "reason", *FIGURES, "share_of_runs", "share_of_spend", "causes")
_BAR_CHARS = 24
_DAY_MS = 86_400_000


@click.command("stats")
@filters
@table_options
def command(selection: RunFilter, form: Form) -> None:
    """Show what halts runs, and what those runs cost.

    Also percentiles of steps, time and cost, and a chart over time. --csv has the first table.
    """
    store = open_ledger("read")
    stats = run_stats(store, selection, zone=chosen_zone())
    if not stats["outcomes"]:
        warn_none_selected(selection, form)

    def say_text() -> None:
        if stats["outcomes"]:
            say_stats(stats)
            say_window(selection)
        else:
            say_none_selected(selection, store)

    say_table(form, _COLUMNS, stats["outcomes"], say_text, document=stats)


def say_stats(stats: Stats) -> None:
    _say_outcomes(stats["outcomes"], stats["total"])
    if lifted := ", ".join(f"{n:,} {reason}" for reason, n in stats["lifted_halts"].items()):
        paragraph(f"Halts that were lifted by reopening, and are not above: {lifted}.")
    say_observed_limits(stats["observed"])
    say()
    if halted := stats["halted_turns"]:
        rows = [[reason, tally(count)] for reason, count in halted.items()]
        table([["HALTS OF ONE TURN", "TURNS"], *rows], right={1})
        say()
    _say_percentiles(stats["percentiles"])
    if stats["periods"]:
        say()
        _say_chart(stats["periods"], stats["period_ms"])
    if untimed := stats["total"]["runs"] - sum(period["runs"] for period in stats["periods"]):
        say(f"Not in the chart: {counted(untimed, 'run')} with no known start.")


def _say_outcomes(outcomes: list[Outcome], total: RunTotals) -> None:
    rows = [["OUTCOME", "RUNS", "SHARE", "COST", "SHARE"]]
    colours: list[str | None] = [None]
    for row in outcomes:
        runs = tally(row["runs"]), percent(row["share_of_runs"])
        rows.append([outcome(row), *runs, spend(row), percent(row["share_of_spend"])])
        for cause, count in row["causes"].items():
            rows.append([f"  of which {CAUSE_WORDS[cause]}", tally(count), "", "", ""])
        colours += [STATUS_COLOURS.get(row["status"])] * (1 + len(row["causes"]))
    rows.append(["(total)", tally(total["runs"]), "", spend(total), ""])
    table(rows, right={1, 2, 3, 4}, colours=[*colours, None])
    if any(row["causes"] for row in outcomes):
        paragraph(
            "Those with no cap, price or usage did not reach a limit: a call was refused because "
            "its worst case could not be known. `why` gives the fix."
        )
    if total["estimated_micros"] or total["held_micros"]:
        estimated, held = dollars(total["estimated_micros"]), dollars(total["held_micros"])
        paragraph(f"The total includes {estimated} estimated and {held} held.")
    if total["unpriced_runs"]:
        runs_with = counted(total["unpriced_runs"], "run")
        paragraph(f"{FLOOR_NOTE} They are in {runs_with}. Shares are of the known cost.")


def _say_percentiles(percentiles: dict[str, Spread]) -> None:
    rows = [["PER ENDED RUN", *map(str.upper, PERCENTILES), "RUNS", "UNKNOWN"]]
    for measure, spread in percentiles.items():
        values = (measured(measure, spread[name]) for name in PERCENTILES)
        counts = tally(spread["runs"]), tally(spread["unknown_runs"])
        rows.append([MEASURE_NAMES[measure], *values, *counts])
    table(rows, right=range(1, len(rows[0])))
    say("Percentiles are by nearest rank, among the runs where the figure is known.")


def _say_chart(periods: list[Period], period_ms: int) -> None:
    most = max(period["runs"] for period in periods)
    layout = "%Y-%m-%d" if period_ms >= _DAY_MS else "%Y-%m-%d %H:%M"
    rows = [[f"START ({chosen_zone()})", "RUNS", "HALTED", "COST", "# halted, = other"]]
    for period in periods:
        runs, halted = period["runs"], period["halted"]
        # Rounded up, so that a single run still shows.
        marked, plain = (-(-count * _BAR_CHARS // most) for count in (halted, runs - halted))
        cells = tally(runs), tally(halted), spend(period) if runs else "-"
        rows.append([local(period["start"]).strftime(layout), *cells, "#" * marked + "=" * plain])
    table(rows, right={1, 2, 3})
    say(f"Each row has the runs that started within {format_duration(period_ms)}.")
