"""SQL that both stores run. Every statement marks its parameters with `?`."""

from collections.abc import Collection, Mapping, Sequence
from datetime import UTC, datetime
from functools import cache, lru_cache
from typing import Any, NamedTuple

from projections.chain import Head


class Statement(NamedTuple):
    sql: str
    parameters: Sequence[Any] = ()


class RowChanges:
    """The rows that one commit writes beside its events.

    Changes to one row are merged, because PostgreSQL gets a commit as a single statement, which can
    touch each row only once.
    """

    def __init__(self) -> None:
        self._inserts: dict[tuple[Any, ...], dict[str, Any]] = {}
        self._updates: dict[tuple[Any, ...], tuple[Mapping[str, Any], dict[str, Any]]] = {}
        self._others: list[Statement] = []
        self.digests: list[str] = []  # of the content among them
        # By digest, how content that is not exact was kept. The next event takes these.
        self.inexact: dict[str, str] = {}

    def insert(self, table: str, key: Mapping[str, Any], **values: Any) -> None:
        """Add a row, unless one with this key is there."""
        self._inserts.setdefault((table, *key.values()), {**key, **values})

    def update(self, table: str, key: Mapping[str, Any], **values: Any) -> None:
        row = (table, *key.values())
        if row in self._inserts:
            self._inserts[row].update(values)
        else:
            self._updates.setdefault(row, (key, {}))[1].update(values)

    def also(self, statement: Statement) -> None:
        self._others.append(statement)

    def inserted(self) -> list[tuple[str, dict[str, Any]]]:
        """Each new row, with its table."""
        return [(row[0], values) for row, values in self._inserts.items()]

    def statements(self) -> list[Statement]:
        inserts = [
            Statement(_insert_sql(row[0], tuple(values)), tuple(values.values()))
            for row, values in self._inserts.items()
        ]
        updates = [
            Statement(
                _update_sql(row[0], tuple(values), tuple(key)), (*values.values(), *key.values())
            )
            for row, (key, values) in self._updates.items()
        ]
        return inserts + updates + self._others


def fail_if_changed(stream: str, version: int) -> Statement:
    """Fails its commit if a stream has gone past a version: copying an event breaks the key."""
    sql = (
        "INSERT INTO events SELECT * FROM events WHERE originator_id = ? AND originator_version = ?"
    )
    return Statement(sql, (stream, version + 1))


def fail_if_lost(heads: Collection[tuple[str, Head]]) -> list[Statement]:
    """Fails its commit unless the log still has these events: an empty row breaks NOT NULL.

    A log can lose its last events to a failover or a restore, while a process remembers them.
    """
    known = [(stream, *head) for stream, head in heads if head.version]
    parameters = [value for each in known for value in each]
    return [Statement(_fail_if_lost_sql(len(known)), parameters)] if known else []


def placeholders(count: int) -> str:
    return ", ".join("?" * count)


@lru_cache(maxsize=8)  # the rows of one commit share their time
def sql_time(moment: datetime) -> str:
    """A time as PostgreSQL parses it, and as SQLite compares it with its own, as text."""
    return moment.astimezone(UTC).isoformat(" ", "microseconds")


def read_time(stored: datetime | str) -> datetime:
    return datetime.fromisoformat(str(stored)).astimezone(UTC)


@cache
def _fail_if_lost_sql(events: int) -> str:
    event = "SELECT 1 FROM events WHERE originator_id = ? AND originator_version = ? AND hash = ?"
    is_any_lost = " OR ".join([f"NOT EXISTS ({event})"] * events)
    return f"INSERT INTO events (originator_id) SELECT NULL WHERE {is_any_lost}"


@cache
def _insert_sql(table: str, columns: tuple[str, ...]) -> str:
    names, marks = ", ".join(columns), placeholders(len(columns))
    return f"INSERT INTO {table} ({names}) VALUES ({marks}) ON CONFLICT DO NOTHING"


@cache
def _update_sql(table: str, columns: tuple[str, ...], key: tuple[str, ...]) -> str:
    changes = ", ".join(f"{column} = ?" for column in columns)
    return f"UPDATE {table} SET {changes} WHERE {' AND '.join(f'{part} = ?' for part in key)}"
