from datetime import UTC, datetime
from pathlib import Path

import click

from cli.options import by_option, filters, note_option, open_ledger
from cli.price_options import provider_option
from cli.tables import Form, say_table, table_options
from cli.terminal import EXIT_FINDING, complain
from cli.views.reconciliation import notes, say_reconciliation, verdict_words
from ledger.queries.selection import RunFilter
from ledger.reconcile.bill_files import read_bill
from ledger.reconcile.csv_cells import DateOrder, DecimalMark
from ledger.reconcile.csv_export import Spelling
from ledger.reconcile.reconciliation import reconcile, record_reconciliation
from projections.reconciliation.comparison import Figures, Tolerance

_COLUMNS = ("day", "model", *Figures.__annotations__, "calls", "unpriced_calls", "result")
_MARKS: dict[str | None, DecimalMark] = {"point": ".", "comma": ","}


def _tolerance(context: click.Context, option: click.Parameter, text: str) -> Tolerance:
    try:
        return Tolerance.parse(text)
    except ValueError:
        advice = "give a percentage such as 2%, or dollars such as 0.50"
        raise click.BadParameter(f"{text!r} is no tolerance; {advice}") from None


@click.command("reconcile")
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=Path)
@click.option(
    "--tolerance",
    metavar="GAP",
    default=str(Tolerance()),
    show_default=True,
    callback=_tolerance,
    help="The gap that a day and model may have: a percentage of the bill, or dollars (0.50).",
)
@click.option("--date-order", type=click.Choice(["dmy", "mdy"]), help="How a CSV means 01/02/2026.")
@click.option("--decimal", type=click.Choice(["point", "comma"]), help="A CSV's decimal mark.")
@provider_option("Whose bill it is, such as azure. Calls to other providers are left out.")
@click.option("--dry-run", is_flag=True, help="Compare, and record nothing.")
@by_option
@note_option
@filters
@table_options
def command(
    files: tuple[Path, ...],
    tolerance: Tolerance,
    date_order: DateOrder | None,
    decimal: str | None,
    provider: str | None,
    dry_run: bool,
    by: str,
    note: str | None,
    selection: RunFilter,
    form: Form,
) -> int:
    """Compare the ledger with a provider's bill.

    A FILE is the JSON of OpenAI's or Anthropic's usage or cost API, or a CSV with date, model,
    tokens and cost. --since, --until and --model narrow both sides, and the other filters only the
    ledger's. Exits 1 unless the two agree.
    """
    bill = read_bill(files, Spelling(date_order, _MARKS.get(decimal)))
    store = open_ledger("read" if dry_run else "write")
    result = reconcile(store, bill, selection, tolerance, provider)
    if not dry_run:
        record_reconciliation(store, result, by, note, datetime.now(UTC))
    document = {**result, "recorded": not dry_run}
    say_table(form, _COLUMNS, result["rows"], lambda: say_reconciliation(result), document=document)
    agrees = result["verdict"] == "agrees"
    if form == "csv":  # whose rows cannot say these
        for remark in [*notes(result), *([] if agrees else [verdict_words(result)])]:
            complain(remark)
    return 0 if agrees else EXIT_FINDING
