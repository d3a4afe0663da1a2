import click

from cli.options import by_option, filters, json_option, open_ledger
from cli.terminal import complain_of, paragraph, say_json
from cli.views.formats import outcome
from ledger.admin.reviews import review_matching, review_run
from ledger.context import LedgerContext
from ledger.queries.run_ids import resolve_run
from ledger.queries.selection import RunFilter


@click.command("review")
@click.argument("run", required=False)
@filters
@click.option("--again", is_flag=True, help="With filters, also take runs that have a review.")
@by_option
@click.option("--note", metavar="TEXT", help="What you found. It is content, erased with the run.")
@json_option
def command(
    run: str | None, selection: RunFilter, again: bool, by: str, note: str | None, as_json: bool
) -> int:
    """Record that a person looked at a halt.

    Name a RUN, or give filters to review each run that matches and has no review yet. A run that
    was cancelled or failed can be reviewed too, and each review is kept.
    """
    if (run is None) == selection.is_everything:
        raise click.UsageError("name one RUN, or else give filters such as --reason limit_steps")
    context, failures = LedgerContext(open_ledger("write")), dict[str, str]()
    if run is None:
        reviews, failures = review_matching(context, selection, by, note, again=again)
    else:
        reviews = [review_run(context, resolve_run(context.store, run), by, note)]
    if as_json:
        say_json(reviews if run is None else reviews[0])
        return complain_of(failures)
    if not reviews and not failures:
        paragraph("No run that awaits a review matches. Nothing changed.")
    for review in reviews:
        paragraph(f"Recorded that {review['by']} reviewed run {review['id']}: {outcome(review)}.")
        if note and not review["note_kept"]:
            paragraph("The note was not kept, because the run was erased.", colour="yellow")
    return complain_of(failures)
