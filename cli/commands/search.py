from collections.abc import Iterator
from functools import partial

import click

from cli.options import filters, json_option, open_ledger
from cli.terminal import EXIT_FINDING, complain, paragraph, progress, say, say_json_array
from cli.views.runs import say_none_selected, say_window
from cli.views.search import search_summary
from ledger.queries.content.search import Hit, search
from ledger.queries.selection import RunFilter


@click.command("search")
@click.argument("text")
@filters
@json_option
def command(text: str, selection: RunFilter, as_json: bool) -> int:
    """Find the runs that hold a text.

    It looks in prompts, replies, arguments, results and errors. TEXT is literal, and case does not
    matter. Put -- before a TEXT that begins with a dash. Exits 1 if it meets a damaged run.
    """
    store = open_ledger("read")
    hits, totals = search(store, text, selection, partial(progress, "Searching"))
    if as_json:
        say_json_array(hits)
        for sentence in search_summary(totals):
            complain(sentence)
    else:
        _say_hits(hits)
        if totals.runs:
            for sentence in search_summary(totals):
                paragraph(sentence)
            say_window(selection)
        else:
            say_none_selected(selection, store)
    return EXIT_FINDING if totals.gaps["damaged"] else 0


def _say_hits(hits: Iterator[Hit]) -> None:
    run_id = None
    for hit in hits:
        if hit["run_id"] != run_id:
            run_id = hit["run_id"]
            say(f"{run_id}  {hit['name']}", bold=True)
        say(f"  event {hit['version']:<4} {hit['kind']:<9}  {hit['excerpt']}")
    if run_id:
        say()
