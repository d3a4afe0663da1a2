from datetime import datetime

import click

from cli.options import open_ledger
from cli.tables import Form, say_table, table_options
from cli.terminal import say, table
from cli.time_options import period_start
from cli.views.actor import actor_words
from cli.views.formats import counted, moment
from ledger.queries.access import ReadRow, list_reads
from ledger.queries.run_ids import resolve_run


@click.command("reads")
@click.argument("run", required=False)
@click.option("--by", metavar="NAME", help="Only what this person read.")
@click.option("--since", metavar="WHEN", callback=period_start, help="Such as 7d or 2026-08.")
@table_options
def command(run: str | None, by: str | None, since: datetime | None, form: Form) -> None:
    """List who read content in the console."""
    store = open_ledger("read")
    reads = list(list_reads(store, None if run is None else resolve_run(store, run), by, since))

    def say_text() -> None:
        if reads:
            table([["AT", "BY", "PAGE", "READ", "FROM"], *map(_cells, reads)])
        else:
            say("No such read is recorded.")

    say_table(form, list(ReadRow.__annotations__), reads, say_text)


def _cells(read: ReadRow) -> list[str]:
    ids = read["run_ids"]
    what = ids[0] if len(ids) == 1 else counted(len(ids), "run")
    if read["searched_runs"]:
        what += f" of {read['searched_runs']:,} searched"
    return [moment(read["at"]), read["by"], read["page"], what, actor_words(read["actor"])]
