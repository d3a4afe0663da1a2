"""Read a ledger of an older format as if it had been migrated, without writing to it.

A query gets a WITH clause that stands in for each table that the ledger lacks, or has with fewer
columns. That needs no temporary table and no session, so it works through a pooler too.
"""

import re

from ledger.log.schema import added_after, column_names
from ledger.log.schema_parts import Column, SqlDialect, Table

_QUERY_START = re.compile(
    r"(?:\s|--[^\n]*\n|/\*.*?\*/)*+"
    r"(?:(?P<with>WITH\b(?:\s+RECURSIVE\b)?)|(?=SELECT\b|VALUES\b|TABLE\b|\())",
    re.IGNORECASE | re.DOTALL,
)
_DEFINITION = r"\s*(\([^()]*\))?\s*AS\s*(NOT\s+)?(MATERIALIZED\s*)?\("
_CONSTRAINTS = re.compile(r" (NOT NULL|DEFAULT|UNIQUE|CHECK|PRIMARY KEY|REFERENCES)\b.*")


def with_stand_ins(sql: str, old_format: int, dialect: SqlDialect, schema_name: str) -> str:
    """The query to send in place of `sql`, which is written for the current format."""
    needed = ", ".join(
        f"{name} AS NOT MATERIALIZED ({dialect.fill(select)})"
        for name, select in _stand_ins(old_format, schema_name).items()
        if re.search(rf"\b{name}\b", sql, re.IGNORECASE)
        and not re.search(rf"\b{name}{_DEFINITION}", sql, re.IGNORECASE)  # the query's own
    )
    start = _QUERY_START.match(sql)
    if not needed or start is None:
        return sql
    before, after = sql[: start.end()], sql[start.end() :]
    return f"{before} {needed}, {after}" if start["with"] else f"{before}WITH {needed} {after}"


def _stand_ins(old_format: int, schema_name: str) -> dict[str, str]:
    """A SELECT for each table or view that has changed since `old_format`."""
    sources: dict[str, str] = {}
    new_columns: dict[str, list[str]] = {}
    for part in added_after(old_format):
        if isinstance(part, Table):
            sources[part.name] = f"({_rows_of_new_table(part)})"
            new_columns[part.name] = []
        elif isinstance(part, Column):
            value = f"CAST({part.old_rows or part.default} AS {_bare(part.type)}) AS {part.name}"
            new_columns.setdefault(part.table, []).append(value)

    # The name of the schema tells the real table from its stand-in.
    schema = schema_name.replace("{", "{{").replace("}", "}}")

    def select(name: str, table: str) -> str:
        columns = ", ".join([*column_names(table, old_format), *new_columns[table]])
        return f"SELECT {columns} FROM {sources.get(name, f'{schema}.{name}')} AS {table}"

    stand_ins = {table: select(table, table) for table in new_columns}
    if "run_rows" in stand_ins:
        stand_ins["runs"] = select("runs", "run_rows")
    return stand_ins


def _rows_of_new_table(table: Table) -> str:
    """The first SELECT has no rows. It gives the columns their names and types."""
    columns = (f"CAST(NULL AS {_bare(kind)}) AS {name}" for name, kind in table.columns.items())
    empty = f"SELECT {', '.join(columns)} WHERE 1 = 0"
    return f"{empty} UNION ALL {table.old_rows}" if table.old_rows else empty


def _bare(column_type: str) -> str:
    """The type as CAST takes it: without constraints, and without the collation of `{id}`."""
    return _CONSTRAINTS.sub("", column_type).replace("{id}", "TEXT")
