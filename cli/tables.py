"""One table in three forms: text for people, and --json or --csv for programs."""

import csv
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from functools import wraps
from itertools import chain
from typing import Any, Literal

import click

from cli.options import json_option
from cli.terminal import as_text, safe, say_json, to_json

Form = Literal["text", "json", "csv"]


def table_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Give a command --json and --csv, as its one argument `form`."""

    @json_option
    @click.option("--csv", "as_csv", is_flag=True, help="Print CSV, with exact integers.")
    @wraps(command)
    def with_form(as_json: bool, as_csv: bool, **given: Any) -> Any:
        if as_json and as_csv:
            raise click.UsageError("give --json or --csv, not both")
        return command(form="json" if as_json else "csv" if as_csv else "text", **given)

    return with_form


def say_table(
    form: Form,
    columns: Sequence[str],
    rows: Sequence[Mapping[str, object]],
    say_text: Callable[[], None],
    *,
    document: object = None,
) -> None:
    """Print in the chosen form. CSV has the `columns`; JSON is the `document`, or the rows."""
    if form == "text":
        say_text()
    elif form == "json":
        say_json(rows if document is None else document)
    else:
        say_csv(columns, ([row[column] for column in columns] for row in rows))


def say_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerows(map(_csv_cell, row) for row in chain([header], rows))


def _csv_cell(value: object) -> object:
    if isinstance(value, bool | dict | list):
        return to_json(value)
    if isinstance(value, str | bytes | datetime):
        text = safe(as_text(value))  # which spells out a tab or a CR too
        # A spreadsheet would run it as a formula.
        return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text
    return value
