import sys
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from shutil import get_terminal_size
from time import sleep

import click

from cli.options import filters, open_ledger
from cli.tables import Form, say_table, table_options
from cli.terminal import paragraph, say, table, to_json
from cli.views.formats import FLOOR_NOTE, STATUS_COLOURS, at_least, moment, part, span
from cli.views.runs import marked_name, say_window
from ledger.queries.live import LIVE_COLUMNS, LastMinute, Live, LiveRun, live_runs
from ledger.queries.selection import RunFilter

_REFRESH_SECONDS = 2
_LINES_BESIDES_THE_RUNS = 12


@click.command("top")
@filters
@click.option("--watch", is_flag=True, help=f"Refresh every {_REFRESH_SECONDS} s, until Ctrl-C.")
@table_options
def command(selection: RunFilter, watch: bool, form: Form) -> None:
    """Show what is spending right now.

    Lists the running, waiting and interrupted runs, the fastest spender first. An idle run is
    listed for a minute after its turn, or while it holds money.
    """
    if watch and form == "csv":
        raise click.UsageError("--csv is one table; with --watch use --json, a line per refresh")
    store = open_ledger("read")
    if not watch:
        live = live_runs(store, selection, datetime.now(UTC))
        say_text = partial(say_live, live, selection)
        say_table(form, LIVE_COLUMNS, live["runs"], say_text, document=live)
        return
    with suppress(KeyboardInterrupt):
        while True:
            live = live_runs(store, selection, datetime.now(UTC))
            if form == "json":
                print(to_json(live))
            else:
                click.clear()
                room = max(1, get_terminal_size().lines - _LINES_BESIDES_THE_RUNS)
                say_live(live, selection, room if sys.stdout.isatty() else None)
            sys.stdout.flush()
            sleep(_REFRESH_SECONDS)


def say_live(live: Live, selection: RunFilter, most: int | None = None) -> None:
    runs, shown = live["runs"], live["runs"][:most]
    statuses = Counter(run["status"] for run in runs)
    states = ", ".join(f"{count:,} {status}" for status, count in statuses.items())
    paragraph(f"{moment(live['at'])}: {states or 'no run is live'}.")
    paragraph(f"Settled in the last minute, ended runs included: {_last_minute(live)}")
    say_window(selection)
    if runs:
        say()
        header = ["RUN", "STATUS", "PER MIN", "SETTLED", "HELD", "IDLE", "NAME"]
        colours = [None, *(STATUS_COLOURS.get(run["status"]) for run in shown)]
        table([header, *map(_row, shown)], right={2, 3, 4, 5}, colours=colours)
        if len(shown) < len(runs):
            say(f"... and {len(runs) - len(shown):,} more, which `top` lists without --watch")
        say("PER MIN is what settled in the last 60 s. IDLE is the age of the last event.")
    if live["last_minute_unpriced_calls"] or any(run["unpriced_calls"] for run in shown):
        paragraph(FLOOR_NOTE)


def _row(run: LiveRun) -> list[str]:
    is_priced = not run["unpriced_calls"]
    return [
        run["id"],
        run["status"],
        _last_minute(run),
        at_least(run["reported_micros"] + run["estimated_micros"], is_whole=is_priced),
        part(run["held_micros"]) if is_priced else at_least(run["held_micros"], is_whole=False),
        span(run["idle_ms"] // 1_000 * 1_000),
        marked_name(run["name"], run["parent_id"]),
    ]


def _last_minute(spent: LastMinute) -> str:
    return at_least(spent["last_minute_micros"], is_whole=not spent["last_minute_unpriced_calls"])
