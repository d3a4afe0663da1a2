import click

from cli.limit_options import read_amendment, set_option
from cli.options import by_option, json_option, note_option, open_ledger
from cli.terminal import paragraph, say_json
from cli.views.amendments import change_words, say_capped_sub_runs
from ledger.admin.amend import amend_run
from ledger.context import LedgerContext
from ledger.queries.run_ids import resolve_run


@click.command("amend")
@click.argument("run")
@set_option
@by_option
@note_option
@json_option
def command(run: str, settings: tuple[str, ...], by: str, note: str | None, as_json: bool) -> None:
    """Change the limits of one run.

    Only the fields that you set change. They bind the run and its sub-runs at their next request,
    in whichever process they are. A halted run stays halted until it is reopened.
    """
    if (limits := read_amendment(settings)) is None:
        raise click.UsageError("give a limit to change, such as --set max_cost=8")
    context = LedgerContext(open_ledger("write"))
    amended = amend_run(context, resolve_run(context.store, run), limits, by, note)
    if as_json:
        say_json(amended)
        return
    if amended["changes"]:
        paragraph(f"Amended run {amended['id']}: {change_words(amended['changes'])}.")
    else:
        paragraph(f"Run {amended['id']} has those limits already, so it is unchanged.")
    say_capped_sub_runs(amended)
    if amended["status"] == "halted":
        paragraph("It stays halted until you `reopen` it.")
