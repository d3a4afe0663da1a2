"""What a schema is made of: tables, columns and indexes, each with the format that brought it.

SQL here can hold `{id}`, `{blob}` and `{time}`, which each store's `SqlDialect` fills in.
"""

from collections.abc import Mapping
from typing import NamedTuple


class SqlDialect(NamedTuple):
    """The words that differ between the stores."""

    id: str  # text that sorts by its bytes
    blob: str
    time: str
    clustered: str  # ends a table whose small rows are found by their key
    now_ms: str  # the database's wall clock, which all hosts share

    def fill(self, sql: str) -> str:
        return sql.format(**self._asdict())


class Table(NamedTuple):
    """A table, with the columns that it had at first."""

    name: str
    columns: Mapping[str, str]  # the type, then any constraint or default
    key: str | None = None
    is_clustered: bool = True  # for small rows; it needs a key
    is_read_model: bool = False  # derived from the log, with a column run_id
    since_format: int = 1
    # For a table after format 1: whose owner and grants it gets in PostgreSQL, and a SELECT over
    # the columns of format 1 that gives its rows in an older ledger. Without one it starts empty.
    rights_like: str | None = None
    old_rows: str | None = None

    def create_statement(self, dialect: SqlDialect) -> str:
        lines = [f"{name} {kind}" for name, kind in self.columns.items()]
        if self.key:
            lines.append(f"PRIMARY KEY ({self.key})")
        ending = dialect.clustered if self.is_clustered else ""
        return dialect.fill(f"CREATE TABLE {self.name} ({', '.join(lines)}) {ending}")


class Column(NamedTuple):
    """A column that a later format added to a read model.

    Only read models can take one: older releases fill the other tables by position.
    """

    table: str
    name: str
    type: str  # without constraints, since an older release still inserts rows without it
    since_format: int
    default: str = "NULL"  # a constant, for each row that is written without this column
    old_rows: str | None = None  # for rows from before it, an expression over their other columns

    def create_statement(self, dialect: SqlDialect) -> str:
        return dialect.fill(
            f"ALTER TABLE {self.table} ADD COLUMN {self.name} {self.type} DEFAULT {self.default}"
        )


class Index(NamedTuple):
    name: str
    on: str  # the table, its columns and any WHERE
    since_format: int = 1

    def create_statement(self, dialect: SqlDialect) -> str:
        return dialect.fill(f"CREATE INDEX {self.name} ON {self.on}")


Part = Table | Column | Index
