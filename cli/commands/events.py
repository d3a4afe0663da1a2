from contextlib import suppress
from time import sleep

import click

from cli.options import open_ledger
from cli.terminal import say_json_lines, to_json
from ledger.queries.events import follow_runs, follow_stream, list_events
from ledger.queries.run_ids import resolve_stream

_POLL_SECONDS = 0.5


@click.command("events")
@click.argument("run", required=False)
@click.option(
    "--follow",
    "-f",
    is_flag=True,
    help="Go on until the run has ended. Without a RUN, print all runs' events from now on.",
)
@click.option("--json", is_flag=True, expose_value=False, help="The same: it is always JSON Lines.")
def command(run: str | None, follow: bool) -> None:
    """Print a run's events as JSON Lines.

    Each line has the event's version, type, time and hash, and all of its fields. Events are
    printed as they are stored; `audit` checks them. RUN can also be the id of a stream that runs
    share, such as admin:limits or a budget's meter.
    """
    if run is None and not follow:
        raise click.UsageError("give a RUN, such as last, or --follow for all runs from now on")
    store = open_ledger("read")
    stream = None if run is None else resolve_stream(store, run)
    if stream and not follow:
        say_json_lines(list_events(store, stream))
        return
    with suppress(KeyboardInterrupt):  # the ordinary way to stop following
        for event in follow_stream(store, stream, _wait) if stream else follow_runs(store, _wait):
            print(to_json(event), flush=True)


def _wait() -> None:
    sleep(_POLL_SECONDS)
