from datetime import UTC, datetime

import click

from cli.options import json_option, open_ledger
from cli.terminal import EXIT_FINDING, say, say_json
from cli.views.amendments import say_amendments
from cli.views.corrections import say_corrections
from cli.views.custody import say_custody
from cli.views.imported import say_import_steps
from cli.views.request import say_request
from cli.views.show import say_timeline
from ledger.queries.content.requests import run_content, whole_request
from ledger.queries.run.history import read_history
from ledger.queries.run.show import ShownImport, ShownRun, show_history
from ledger.queries.run_ids import resolve_run
from ledger.report.run_page import run_page


@click.command("show")
@click.argument("run")
@click.option("--html", metavar="FILE", help="Draw it as a page, with a chart for each limit.")
@click.option(
    "--call",
    type=int,
    metavar="N",
    help="Show the whole request of this model call, and its reply.",
)
@click.option("--refused", is_flag=True, help="Show the whole request that a halt refused.")
@click.option(
    "--no-content",
    is_flag=True,
    help="Leave prompts, arguments, results, notes, tags and the user out of the page.",
)
@json_option
def command(
    run: str, html: str | None, no_content: bool, call: int | None, refused: bool, as_json: bool
) -> int:
    """Show what a run did, step by step.

    Repeats and cycles are folded. Sub-runs, open holds, tools with an unknown outcome and
    overruns are listed at the end. Exits 1 if the run fails its audit.
    """
    if html is not None and as_json:
        raise click.UsageError("give --html or --json, not both")
    if (html is not None) + (call is not None) + refused > 1:
        raise click.UsageError("give only one of --html, --call and --refused")
    if no_content and html is None:
        raise click.UsageError("--no-content is for a page; give --html FILE too")
    store, now = open_ledger("read"), datetime.now(UTC)
    if call is not None or refused:
        request = whole_request(read_history(store, resolve_run(store, run)), call)
        (say_json if as_json else say_request)(request)
        return EXIT_FINDING if request["findings"] else 0
    if html is not None:
        from cli.pages.run_page import write_run_page

        page = run_page(store, run, now, with_content=not no_content)
        write_run_page(html, store, page)
        shown = page["run"]
        say(f"Wrote {html}. This run fails its audit." if shown["findings"] else f"Wrote {html}.")
    else:
        history = read_history(store, resolve_run(store, run))
        shown = show_history(history, now)
        if as_json:
            say_json({**shown, **run_content(history)})
        else:
            _say_run(shown)
    tree = None if "format" in shown else shown["tree"]
    has_lost_a_run = tree and any(each["status"] == "unreadable" for each in tree["runs"])
    return EXIT_FINDING if shown["findings"] or has_lost_a_run else 0


def _say_run(run: ShownRun | ShownImport) -> None:
    if "format" in run:
        say_import_steps(run)
    else:
        say_timeline(run)
        say_amendments(run["amendments"])
    say_corrections(run["corrections"])
    say_custody(run)
