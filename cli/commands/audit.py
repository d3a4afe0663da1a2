from collections.abc import Iterator

import click

from cli.options import filters, json_option, open_ledger
from cli.terminal import EXIT_FINDING, progress, say
from cli.views.audit import say_audit_json, say_finding, say_not_checked, say_verdict
from cli.views.runs import say_none_selected, say_window
from ledger.queries.audit import AuditTotals, audit_runs
from ledger.queries.rows import JsonRow
from ledger.queries.run_ids import count_streams, newest_run
from ledger.queries.selection import RunFilter


@click.command("audit")
@click.argument("runs", metavar="[RUN]...", nargs=-1)
@filters
@json_option
def command(runs: tuple[str, ...], selection: RunFilter, as_json: bool) -> int:
    """Replay runs and check every decision, charge and hash.

    With no RUN and no filter, it audits the whole log, with the streams of budgets and the
    breaker, and reads nothing else. Exits 1 if there is a finding.
    """
    store = open_ledger("read")
    audits = audit_runs(store, runs, selection)
    tally = AuditTotals(filtered=not selection.is_everything, named=bool(runs))

    def total() -> int | None:
        return None if tally.filtered else len(runs) or count_streams(store)

    with progress("Auditing", total) as advance:

        def findings() -> Iterator[JsonRow]:
            for audit in audits:
                tally.count(audit)
                advance(1)
                yield from (finding._asdict() for finding in audit.findings)

        if as_json:
            say_audit_json(findings(), tally)
        else:
            for finding in findings():
                say_finding(finding)
                say()

    if not as_json and (tally.runs or tally.shared_streams):
        say_verdict(tally)
        say_window(selection)
        say_not_checked(tally)
    elif not as_json:
        say_none_selected(selection, store.location, log_is_empty=newest_run(store) is None)
    return 0 if tally.is_clean else EXIT_FINDING
