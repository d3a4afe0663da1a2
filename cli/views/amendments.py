"""Amendments and reopenings, as the commands and the pages word them."""

from collections.abc import Sequence

from cli.terminal import heading, paragraph
from cli.views.actor import beside
from cli.views.formats import counted, dollars, moment
from ledger.admin.amend import AmendedRun
from ledger.queries.run.amendments import AmendmentRow, LimitChange
from projections.money import parse_dollars, to_micros


def change_words(changes: Sequence[LimitChange]) -> str:
    return ", ".join(
        f"{c['field']} from {_value(c['field'], c['was'])} to {_value(c['field'], c['value'])}"
        for c in changes
    )


def _value(field: str, value: object) -> str:
    if value is None:
        return "off"
    if isinstance(value, bool):
        return str(value).lower()
    if field.endswith("_cost") and str(value)[:1].isdigit():
        return dollars(to_micros(parse_dollars(value)))
    return f"{value:,}" if type(value) is int else str(value)


def amendment_words(row: AmendmentRow) -> str:
    why = f": {row['note']}" if row["note"] else ""
    words = f"{row['act'].capitalize()} by {row['by']} at {moment(row['at'])}{why}"
    words += f"{beside(row['actor'])}."
    if lifted := row["lifted"]:
        detail = f": {lifted['detail']}" if lifted["detail"] else ""
        words = f"Halted for {lifted['reason']} at {moment(lifted['at'])}{detail}. {words}"
    return f"{words} Changed {change_words(row['changes'])}." if row["changes"] else words


def say_amendments(rows: Sequence[AmendmentRow]) -> None:
    if rows:
        heading("Amendments and reopenings")
    for row in rows:
        paragraph(amendment_words(row), "  ")


def say_capped_sub_runs(run: AmendedRun) -> None:
    if capped := run["capped_sub_runs"]:
        paragraph(f"The output cap was lowered in {counted(len(capped), 'sub-run')} too.")
