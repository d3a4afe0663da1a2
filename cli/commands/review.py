import click

from cli.options import by_option, json_option, open_ledger
from cli.terminal import paragraph, say_json
from cli.views.formats import outcome
from ledger.admin.reviews import review_run
from ledger.context import LedgerContext
from ledger.queries.run_ids import resolve_run


@click.command("review")
@click.argument("run")
@by_option
@click.option("--note", metavar="TEXT", help="What you found. It is content, erased with the run.")
@json_option
def command(run: str, by: str, note: str | None, as_json: bool) -> None:
    """Record that a person looked at a halt.

    A run that was cancelled or failed can be reviewed too, and each review is kept.
    """
    store = open_ledger("write")
    review = review_run(LedgerContext(store), resolve_run(store, run), by, note)
    if as_json:
        say_json(review)
        return
    paragraph(f"Recorded that {review['by']} reviewed run {review['id']}: {outcome(review)}.")
    if note and not review["note_kept"]:
        paragraph("The note was not kept, because the run was erased.", colour="yellow")
