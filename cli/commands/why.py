from datetime import UTC, datetime

import click

from cli.options import json_option, open_ledger
from cli.terminal import EXIT_FINDING
from cli.views.custody import say_with_custody
from cli.views.imported import say_import_explanation
from cli.views.why import say_explanation
from ledger.queries.custody import describe_custody, read_custody
from ledger.queries.run.history import read_history
from ledger.queries.run.imported import explain_import
from ledger.queries.run.why import explain_run
from ledger.queries.run_ids import resolve_run


@click.command("why")
@click.argument("run")
@json_option
def command(run: str, as_json: bool) -> int:
    """Explain why a run stopped.

    For a halt: the rule, its arithmetic as replayed from the log, and the events behind it. For
    any other run: how it ended or what it waits for, and how near each limit came. For an
    imported run: its source's stop reason, and its longest streaks. Exits 1 if replay
    disagrees with the log.
    """
    store = open_ledger("read")
    history = read_history(store, resolve_run(store, run))
    if source := history.state.started.source:
        facts, say_facts = explain_import(history, source), say_import_explanation
    else:
        facts, say_facts = explain_run(history, datetime.now(UTC)), say_explanation
    facts |= describe_custody(store, read_custody(store, history.run_id))
    say_with_custody(facts, say_facts, as_json)
    return 0 if facts["confirmed"] else EXIT_FINDING
