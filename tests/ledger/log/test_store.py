import os
import sqlite3
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from pathlib import Path

import psycopg
import pytest

from ledger import Ledger, LedgerError
from ledger.log.connect import open_store
from ledger.log.statements import Statement
from ledger.log.store import VersionTaken
from ledger.log.streams import read_stream, read_streams
from projections.chain import Record
from tests.support import raw_sql
from tests.support.ledger_reader import findings, rows
from tests.support.processes import PATIENCE_SECONDS, forking, run_children


@pytest.fixture
def store(db):
    with closing(open_store(db, "create")) as opened:
        yield opened


def record(stream, version=1):
    return Record(stream, version, "test", b"{}", "hash")


def beside(count):
    content = "INSERT INTO content VALUES ('a', ?, 'exact', ?)"
    return [
        Statement("INSERT INTO steps (run_id, step) VALUES ('a', 1)"),
        *(Statement(content, (str(number), b"1")) for number in range(count)),
    ]


def one_step(book):
    with book.run("work", user="u-1") as run, run.step(), run.tool_call("look") as call:
        call.record("seen")


def test_many_processes_create_and_write_one_new_ledger_at_once(db):
    together = forking.Barrier(8)

    def work():
        together.wait()
        with Ledger(db) as book:
            for _ in range(3):
                one_step(book)

    assert run_children(work, 8) == [0] * 8
    totals = "SELECT status, count(*), count(DISTINCT user_key) FROM runs GROUP BY status"
    assert rows(db, totals) == [("completed", 24, 1)]
    assert findings(db) == []


def test_a_ledger_opened_before_a_fork_serves_both_sides(book, db):
    with book.run("parent") as run:
        assert run_children(lambda: (one_step(book), book.close()), 3) == [0] * 3
        with run.step():
            pass

    assert rows(db, "SELECT status, count(*) FROM runs GROUP BY status") == [("completed", 4)]
    assert findings(db) == []


def test_events_cannot_be_changed_or_removed(store, db):
    store.append([record("a")], [])
    copy = "INTO events SELECT originator_id, originator_version, 'x', state, hash FROM events"
    upsert = "ON CONFLICT (originator_id, originator_version) DO UPDATE SET topic = 'x'"
    for change in (
        "UPDATE events SET topic = 'x'",
        "DELETE FROM events",
        f"INSERT {copy} WHERE true {upsert}",
        "TRUNCATE events" if raw_sql.is_postgres(db) else f"INSERT OR REPLACE {copy}",
    ):
        with pytest.raises((sqlite3.Error, psycopg.Error), match="append-only"):
            raw_sql.execute(db, change)

    assert list(read_stream(store, "a")) == [record("a")]


def test_the_file_and_its_companions_are_private_whatever_the_umask(sqlite_db):
    umask = os.umask(0)
    try:
        with Ledger(sqlite_db) as book:
            one_step(book)
            modes = {file.name: stat.S_IMODE(file.stat().st_mode) for file in Path().iterdir()}
    finally:
        os.umask(umask)

    assert modes == {"runs.db": 0o600, "runs.db-wal": 0o600, "runs.db-shm": 0o600}


def test_sqlite_syncs_every_commit(sqlite_db):
    with closing(open_store(sqlite_db, "create")) as store:
        assert store.select("PRAGMA synchronous") == [(2,)]
        assert store.select("PRAGMA journal_mode") == [("wal",)]


@pytest.mark.parametrize(("content_rows", "locked"), [(1, False), (40, False), (1, True)])
def test_an_append_over_several_streams_is_all_or_nothing(store, content_rows, locked):
    def counts():
        tables = ("events", "content", "steps")
        return [store.select(f"SELECT count(*) FROM {table}")[0][0] for table in tables]

    store.append([record("b")], [])
    with store.locked("a", "b") if locked else nullcontext():
        with pytest.raises(VersionTaken):
            store.append([record("a"), record("b")], beside(content_rows))
        assert counts() == [1, 0, 0]
        store.append([record("b", 2), record("a")], beside(content_rows))

    assert counts() == [3, content_rows, 1]


def test_an_error_inside_a_lock_undoes_all_of_it(store):
    with pytest.raises(LedgerError, match="cannot read"), store.locked("a"):
        store.append([record("a")], [])
        store.select("SELECT nothing FROM nowhere")

    assert list(read_stream(store, "a")) == []


def test_of_writers_that_race_for_the_same_versions_one_wins(store):
    def append(streams):
        try:
            store.append([record(stream) for stream in streams], [])
        except VersionTaken:
            return False
        return True

    with ThreadPoolExecutor(6) as pool:
        assert sum(pool.map(append, ["abc", "cba", "bca"] * 2)) == 1


def test_streams_are_read_whole_across_pages(store, monkeypatch):
    monkeypatch.setattr("ledger.log.streams.PAGE_RECORDS", 2)
    written = {"a": [record("a", n) for n in (1, 2, 3)], "b": [record("b", n) for n in (1, 2)]}
    store.append([*written["a"], *written["b"]], [])

    assert {name: list(records) for name, records in read_streams(store)} == written
    assert {name: list(read_stream(store, name)) for name in written} == written


def test_a_reader_neither_waits_for_a_writer_nor_holds_one_up(book, db):
    one_step(book)
    with ThreadPoolExecutor(1) as pool:
        with raw_sql.writers_held(db):
            reading = pool.submit(rows, db, "SELECT count(*) FROM runs")
            assert reading.result(PATIENCE_SECONDS) == [(1,)]
        with closing(open_store(db, "read")) as reader:
            _, half_read = next(read_streams(reader))
            next(half_read)
            pool.submit(one_step, book).result(PATIENCE_SECONDS)
            assert reader.select("SELECT count(*) FROM runs") == [(2,)]


def test_a_reader_cannot_write(store, db):
    with closing(open_store(db, "read")) as reader, pytest.raises(LedgerError, match=r"read.?only"):
        reader.append([record("a")], [])
