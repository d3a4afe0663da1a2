import click

from cli.limit_options import read_amendment, set_option
from cli.options import by_option, json_option, note_option, open_ledger
from cli.terminal import paragraph, say, say_json
from cli.views.amendments import change_words, say_capped_sub_runs
from ledger.admin.reopen import reopen_run
from ledger.context import LedgerContext
from ledger.queries.run_ids import resolve_run


@click.command("reopen")
@click.argument("run")
@set_option
@by_option
@note_option
@json_option
def command(run: str, settings: tuple[str, ...], by: str, note: str | None, as_json: bool) -> None:
    """Lift a halt, so that the run can go on.

    What it has spent stays, and its streaks start again. Raise the limit that halted it with
    --set, or it will halt again. An erased run cannot be reopened.
    """
    limits, context = read_amendment(settings), LedgerContext(open_ledger("write"))
    reopened = reopen_run(context, resolve_run(context.store, run), limits, by, note)
    if as_json:
        say_json(reopened)
        return
    paragraph(f"Reopened run {reopened['id']}, which was halted for {reopened['lifted_reason']}.")
    changes = reopened["changes"]
    paragraph(f"Changed {change_words(changes)}." if changes else "Its limits are as they were.")
    say_capped_sub_runs(reopened)
    say("Nothing runs until your program takes it up:")
    say(f"  {reopened['go_on_with']}")
