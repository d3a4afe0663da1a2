from itertools import chain

import click

from cli.options import command_line, open_ledger
from cli.tables import Form, say_csv, say_table, table_options
from cli.terminal import as_text, paragraph, say, table, to_json
from cli.views.formats import counted
from ledger.queries.sql.query import Table, ask, list_tables
from ledger.queries.sql.result import QueryResult


@click.command("sql")
@click.argument("query", required=False)
@table_options
def command(query: str | None, form: Form) -> None:
    """Run one read-only SELECT, or list the tables.

    The dialect is the store's own. SUM skips an unknown cost, so look at unpriced_calls too.
    SQLite compares times as text, so write them in UTC and with a space: '2026-11-02 09:30'.
    """
    store = open_ledger("read")
    if query is None:
        tables = list_tables(store)
        say_table(form, ("table", "columns"), tables, lambda: say_tables(tables))
        return
    with ask(store, query) as answer:
        if form == "text":
            say_rows(answer)
        elif form == "csv":
            say_csv(answer.columns, chain.from_iterable(answer.pages))
        elif len(set(answer.columns)) < len(answer.columns):
            raise click.UsageError("two columns have the same name; give each its own with AS")
        else:
            say_json_rows(answer)


def say_tables(tables: list[Table]) -> None:
    for entry in tables:
        say(entry["table"], bold=True)
        paragraph(", ".join(entry["columns"]), "  ")
    say()
    paragraph("Times are in UTC, and money is in millionths of a dollar. For example:")
    query = "SELECT name, steps FROM runs WHERE started_at > '2026-11-02 09:30'"
    say("  " + command_line(f'sql "{query}"'))


def say_rows(answer: QueryResult) -> None:
    rows = 0
    for page in answer.pages:
        numeric = {n for row in page for n, cell in enumerate(row) if isinstance(cell, int | float)}
        cells = [["NULL" if cell is None else as_text(cell) for cell in row] for row in page]
        table([answer.columns, *cells], right=numeric)
        rows += len(page)
    say(f"({counted(rows, 'row')})")


def say_json_rows(answer: QueryResult) -> None:
    print("[", end="")
    for number, row in enumerate(chain.from_iterable(answer.pages)):
        item = to_json(dict(zip(answer.columns, row, strict=True)))
        print(f"{',' if number else ''}\n  {item}", end="")
    print("\n]")
