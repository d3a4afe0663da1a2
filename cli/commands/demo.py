import logging
from datetime import UTC, datetime
from functools import partial

import click

from cli.options import command_line, given_db, json_option, open_ledger
from cli.terminal import EXIT_FINDING, heading, paragraph, progress, say, say_json
from cli.views.audit import say_finding, say_verdict
from cli.views.runs import say_runs
from cli.views.why import say_explanation
from ledger.demo.first_runs import MODEL, run_demo
from ledger.demo.month import DAYS, write_history
from ledger.queries.audit import AuditTotals, audit_ledger, audit_runs
from ledger.queries.run.history import read_history
from ledger.queries.run.why import explain_history
from ledger.queries.runs import runs_by_id
from ledger.queries.selection import RunFilter


@click.command("demo")
@click.option(
    "--history",
    is_flag=True,
    help="Instead, fill the new ledger that --db names with a made-up month, for the console.",
)
@json_option
def command(history: bool, as_json: bool) -> int:
    """Run four scripted agents, then explain and audit them.

    It needs no key and no network. The runs are added to the ledger, which is created if it is
    not there, with the tag demo=scripted.
    """
    if history:
        return _write_month(as_json)
    run_ids = run_demo(given_db())
    store, now = open_ledger("read"), datetime.now(UTC)
    runs = [explain_history(read_history(store, run_id), now) for run_id in run_ids]
    tally = AuditTotals()
    for audit in audit_runs(store, run_ids, RunFilter()):
        tally.count(audit)
    findings = [finding for run in runs for finding in run["findings"]]
    if as_json:
        say_json({"model": MODEL, "runs": runs, "confirmed": tally.confirmed})
        return EXIT_FINDING if findings else 0

    _, looping, costly, failing = runs
    paragraph(
        f"Four agents just ran through the real gate, into {store.location}. Their model is "
        "scripted and its price is made up: nothing was sent, and nothing was spent."
    )
    heading("1. One completed. Three were stopped, each by a different limit.")
    say()
    say_runs(runs_by_id(store, run_ids))
    heading(f"2. Why did {costly['name']!r} stop? The log alone has the answer.")
    say()
    say_explanation(costly)
    heading("3. The audit decides every step again, and compares.")
    say()
    for finding in findings:
        say_finding(finding)
    say_verdict(tally)
    heading("4. Try these next.")
    say()
    for words in "runs", f"show {looping['id']}", f"why {failing['id']}", "events last", "audit":
        say(f"  {command_line(words)}")
    return EXIT_FINDING if findings else 0


def _write_month(as_json: bool) -> int:
    if given_db() is None:  # the usual ledger may be empty today, and get real runs tomorrow
        raise click.UsageError(
            "made-up history needs a ledger of its own: haltledger --db month.db demo --history"
        )
    log = logging.getLogger("haltledger")
    level = log.level
    log.setLevel(logging.ERROR)  # the month's halts and warnings are no news
    try:
        write_history(given_db(), datetime.now(UTC))
    finally:
        log.setLevel(level)
    store = open_ledger("read")
    found, totals = audit_ledger(store, [], RunFilter(), partial(progress, "Auditing"))
    findings = list(found)
    if as_json:
        say_json({"findings": findings, **totals.summary()})
    else:
        paragraph(
            f"Wrote {DAYS} days of made-up history into {store.location}, through the real gate. "
            "Nothing was sent or spent. Each run has the tag demo=history. The ledger also has a "
            "made-up breaker, so keep real runs out of it."
        )
        say()
        for finding in findings:
            say_finding(finding)
        say_verdict(totals)
        heading("Try these next.")
        for words in "serve", "stats", "approvals", "cost --by day":
            say(f"  {command_line(words)}")
    return 0 if totals.is_clean else EXIT_FINDING
