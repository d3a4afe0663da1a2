from functools import partial

import click

from cli.embedded import current_host
from cli.options import filters, given_db, json_option, open_ledger
from cli.terminal import EXIT_ERROR, EXIT_FINDING, progress, say, say_streamed_json
from cli.views.audit import say_finding, say_not_checked, say_verdict
from cli.views.runs import say_none_selected, say_window
from ledger.log.connect import find_location
from ledger.queries.audit import audit_ledger
from ledger.queries.run_ids import newest_run
from ledger.queries.selection import RunFilter


@click.command("audit")
@click.argument("runs", metavar="[RUN]...", nargs=-1)
@filters
@json_option
def command(runs: tuple[str, ...], selection: RunFilter, as_json: bool) -> int:
    """Replay runs and check every decision, charge and hash.

    With no RUN and no filter, it audits the whole log, with the streams of budgets and the
    breaker. It compares content and the read models with the log. Exits 1 if there is a finding,
    and 2 if the ledger has runs and the filters match none.
    """
    store = open_ledger("read")
    # A server's cores are for its requests, and its store may not be the one that --db names.
    db = None if current_host() else find_location(given_db())
    bar = partial(progress, "Auditing")
    findings, totals = audit_ledger(store, runs, selection, bar, for_workers=db)
    if as_json:
        say_streamed_json("findings", findings, totals.summary)
    else:
        for finding in findings:
            say_finding(finding)
            say()
        if totals.runs or totals.shared_streams or not totals.is_clean:
            say_verdict(totals)
            say_window(selection)
            say_not_checked(totals)
        else:
            say_none_selected(selection, store)
    if not totals.is_clean:
        return EXIT_FINDING
    return 0 if totals.runs or newest_run(store) is None else EXIT_ERROR
