import socket
from pathlib import Path

import pytest

from ledger import Ledger, LedgerError
from ledger.context import LedgerContext
from ledger.gate.writer import RunWriter
from ledger.log.connect import open_store
from projections.chain import Record, link_hash
from tests.support import raw_sql
from tests.support.ledger_reader import events_of, rows

PASSWORD = "hunter2"


def chain_of(error):
    """All that an error tracker would collect, even what a traceback leaves out."""
    if error is None:
        return ""
    return repr(error) + chain_of(error.__cause__) + chain_of(error.__context__)


def truncated(size):
    def make(path):
        Ledger(path).close()
        path.write_bytes(path.read_bytes()[:size])

    return make


FOREIGN = {
    "text": lambda path: path.write_text("my notes\n" * 100),
    "short text": lambda path: path.write_text("notes\n"),
    "one byte": lambda path: path.write_text("\n"),
    "sqlite": lambda path: raw_sql.execute(str(path), "CREATE TABLE events (id)"),
    "sqlite in WAL mode": lambda path: raw_sql.execute(
        str(path), "PRAGMA journal_mode = WAL", "CREATE TABLE mine (id)"
    ),
    "cut in its header": truncated(50),
    "cut after some pages": truncated(3 * 4096),
}


@pytest.mark.parametrize("mode", ["read", "create"])
@pytest.mark.parametrize("kind", FOREIGN)
def test_a_file_that_is_no_whole_ledger_is_refused_and_left_alone(kind, mode):
    path = Path("theirs.db")
    FOREIGN[kind](path)
    path.chmod(0o644)
    before = path.read_bytes(), path.stat().st_mode

    with pytest.raises(LedgerError, match=r"theirs\.db.*; (name|check)"):
        open_store(path, mode)

    assert (path.read_bytes(), path.stat().st_mode) == before


def test_a_schema_with_its_own_events_is_refused_and_left_alone(postgres_db):
    raw_sql.execute(postgres_db, "CREATE TABLE events (id int)")

    with pytest.raises(LedgerError, match=r'"events" already exists.*empty schema'):
        Ledger(postgres_db)

    with raw_sql.connect(postgres_db) as connection:
        tables = "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()"
        assert connection.execute(tables).fetchall() == [("events",)]


@pytest.mark.parametrize("mode", ["read", "write"])
def test_only_a_ledger_object_creates_a_ledger(db, mode):
    for _ in range(2):
        with pytest.raises(LedgerError, match="there is no ledger"):
            open_store(db, mode)
    assert list(Path().iterdir()) == []


def test_an_empty_file_is_no_ledger_to_a_reader_and_becomes_one_for_a_writer():
    path = Path("empty.db")
    path.touch(0o644)
    with pytest.raises(LedgerError, match="there is no ledger"):
        open_store(path, "read")
    assert path.read_bytes() == b""

    Ledger(path).close()

    assert rows(path, "SELECT format FROM haltledger") == [(2,)]
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("name", ["50% off?.db", "a#b.db", "file:x.db", "träce.db"])
def test_any_file_name_means_that_file(name):
    Ledger(name).close()
    assert [path.name for path in Path().iterdir()] == [name]


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        (".", "is a folder"),
        ("nowhere/runs.db", "check that its folder exists"),
        ("~nobody-at-all/runs.db", "check that its folder exists"),
        ("x" * 300, "name too long"),
    ],
)
def test_an_unusable_path_is_explained(path, cause):
    with pytest.raises(LedgerError, match=cause):
        Ledger(path)


@pytest.mark.parametrize("mode", ["read", "create"])
def test_a_newer_format_is_refused(book, db, mode):
    raw_sql.execute(db, "UPDATE haltledger SET format = 3")
    with pytest.raises(LedgerError, match=r"has format 3.*upgrade haltledger"):
        open_store(db, mode)


@pytest.mark.parametrize(
    ("chained", "cause"), [(True, "'from.future' is unknown"), (False, "the log was altered")]
)
def test_an_event_that_cannot_be_trusted_stops_the_run_and_its_readers(book, db, chained, cause):
    with pytest.raises(LedgerError, match=cause), book.run("r") as run:
        ((previous,),) = rows(db, "SELECT hash FROM events")
        fields = (run.id, 2, "from.future", b"{}")
        book._context.store.append([Record(*fields, link_hash(previous * chained, *fields))], [])
        with run.model_call("house", "hi"):
            pytest.fail("the call was dispatched")

    with pytest.raises(LedgerError, match=cause):
        events_of(db, run.id)
    with pytest.raises(LedgerError, match=cause):
        RunWriter.load(LedgerContext(book._context.store), run.id)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("postgresql://me:{password}@127.0.0.1:{port}/db", "cannot open the ledger at"),
        ("postgresql://127.0.0.1:{port}/db?password={password}", "cannot open the ledger at"),
        ("postgresql://me:{password}%zz@127.0.0.1:{port}/db", "malformed"),
        ("postgresql://me:a@{password}@127.0.0.1:{port}/db", "malformed"),
        ("postgresql://127.0.0.1:{password}/a@127.0.0.1:{port}/db", "malformed"),
        ("postgresql://127.0.0.1:{password}/db", "malformed"),
        ("postgresql://me:{password}@[::1:{port}/db", "malformed"),
        ("postgresql://me:{password}@127.0.0.1:{port}/db?colour=red", "malformed"),
        ("postgresql+psycopg://me:{password}@127.0.0.1:{port}/db", "path or a postgresql://"),
        ("jdbc:postgresql://me:{password}@127.0.0.1:{port}/db", "path or a postgresql://"),
        ("host=127.0.0.1 port={port} password={password}", "path or a postgresql://"),
    ],
)
def test_a_bad_url_is_explained_without_its_password(url, cause):
    with socket.socket() as never_listening:
        never_listening.bind(("127.0.0.1", 0))
        with pytest.raises(LedgerError, match=cause) as raised:
            Ledger(url.format(password=PASSWORD, port=never_listening.getsockname()[1]))

    assert PASSWORD not in chain_of(raised.value)
    assert "\n" not in str(raised.value)
    assert list(Path().iterdir()) == []


def test_a_failed_write_is_one_error_and_nothing_is_dispatched(book, db):
    outage = raw_sql.writes_failing(db)
    with pytest.raises(LedgerError, match="cannot write to the ledger") as raised:
        with book.run("r") as run, run.step():
            outage.__enter__()
            with run.model_call("house", "hi"):
                pytest.fail("the call was dispatched")

    assert chain_of(raised.value).count("LedgerError") == 1
    assert [event.type for event in events_of(db, run.id)] == ["run.started", "step.started"]
    assert rows(db, "SELECT * FROM content") == rows(db, "SELECT * FROM model_calls") == []
    outage.__exit__(None, None, None)  # only now, since the run's end is then written after all
