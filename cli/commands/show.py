from datetime import UTC, datetime

import click

from cli.options import json_option, open_ledger
from cli.terminal import EXIT_FINDING, say
from cli.views.custody import say_with_custody
from cli.views.imported import say_import_steps
from cli.views.show import say_timeline
from ledger.queries.custody import describe_custody, read_custody
from ledger.queries.run.history import read_history
from ledger.queries.run.imported import describe_import
from ledger.queries.run.show import describe_run
from ledger.queries.run_ids import resolve_run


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
    store = open_ledger("read")
    history = read_history(store, resolve_run(store, run))
    if source := history.state.started.source:
        facts, say_facts = describe_import(history, source), say_import_steps
    else:
        facts, say_facts = describe_run(history, datetime.now(UTC)), say_timeline
    facts |= describe_custody(store, read_custody(store, history.run_id))
    if html is None:
        say_with_custody(facts, say_facts, as_json)
    else:
        from cli.pages.run_page import write_run_page

        write_run_page(html, history, facts)
        say(f"Wrote {html}." + " This run fails its audit." * bool(facts["findings"]))
    return EXIT_FINDING if facts["findings"] else 0
