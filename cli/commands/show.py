from datetime import UTC, datetime

import click

from cli.options import json_option, open_ledger
from cli.terminal import EXIT_FINDING, say, say_json
from cli.views.corrections import say_corrections
from cli.views.custody import say_custody
from cli.views.imported import say_import_steps
from cli.views.show import say_timeline
from ledger.queries.run.show import ShownImport, ShownRun, show_run
from ledger.report.run_page import run_page


@click.command("show")
@click.argument("run")
@click.option("--html", metavar="FILE", help="Draw it as a page, with a chart for each limit.")
@json_option
def command(run: str, html: str | None, as_json: bool) -> int:
    """Show what a run did, step by step.

    Repeats and cycles are folded. Sub-runs, open holds, tools with an unknown outcome and
    overruns are listed at the end. Exits 1 if the run fails its audit.
    """
    if html is not None and as_json:
        raise click.UsageError("give --html or --json, not both")
    store, now = open_ledger("read"), datetime.now(UTC)
    if html is not None:
        from cli.pages.run_page import write_run_page

        page = run_page(store, run, now)
        write_run_page(html, store, page)
        shown = page["run"]
        say(f"Wrote {html}. This run fails its audit." if shown["findings"] else f"Wrote {html}.")
    else:
        shown = show_run(store, run, now)
        if as_json:
            say_json(shown)
        else:
            _say_run(shown)
    return EXIT_FINDING if shown["findings"] else 0


def _say_run(run: ShownRun | ShownImport) -> None:
    if "format" in run:
        say_import_steps(run)
    else:
        say_timeline(run)
    say_corrections(run["corrections"])
    say_custody(run)
