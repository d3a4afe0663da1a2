import click

from cli.options import json_option, open_ledger
from cli.terminal import EXIT_FINDING, say_json
from cli.views.diff import say_diff
from ledger.queries.content.diff import diff_runs
from ledger.queries.run.history import read_history
from ledger.queries.run_ids import resolve_run


@click.command("diff")
@click.argument("run_a")
@click.argument("run_b")
@json_option
def command(run_a: str, run_b: str, as_json: bool) -> int:
    """Show where two runs part.

    It compares limits, prompts, models, replies, tools, results and endings, and leaves out ids
    and times. Exits 0 if the runs are the same, and 1 if they differ or it cannot tell.
    """
    store = open_ledger("read")
    diff = diff_runs(*(read_history(store, resolve_run(store, run)) for run in (run_a, run_b)))
    if as_json:
        say_json(diff)
    else:
        say_diff(diff)
    return 0 if diff["verdict"] == "same" else EXIT_FINDING
