from datetime import UTC, datetime

import click

from cli.options import json_option, open_ledger
from cli.terminal import EXIT_FINDING, say_json
from cli.views.amendments import say_amendments
from cli.views.corrections import say_corrections
from cli.views.custody import say_custody
from cli.views.imported import say_import_explanation
from cli.views.why import say_explanation
from ledger.queries.run.why import explain_run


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
    explained = explain_run(open_ledger("read"), run, datetime.now(UTC))
    if as_json:
        say_json(explained)
    else:
        if "format" in explained:
            say_import_explanation(explained)
        else:
            say_explanation(explained)
            say_amendments(explained["amendments"])
        say_corrections(explained["corrections"])
        say_custody(explained)
    return 0 if explained["confirmed"] else EXIT_FINDING
