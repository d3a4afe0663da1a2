"""A ledger of each released format opens whole, and gives the answers that its release gave.

Each folder format-N was written once, by write_fixture.py, and is never written again.
"""

import os
import shutil
import tempfile
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import pytest

from ledger import Driver, Ledger, Limits
from ledger.evidence.keys import read_public_key
from ledger.evidence.verify_bundle import verify_bundle
from ledger.log.connect import open_store, open_unmigrated
from ledger.log.schema import FORMAT_VERSION
from ledger.log.streams import read_streams
from projections.chain import Head, decode, encode
from projections.events import RunStarted
from tests.formats import scenario
from tests.formats.releases import HERE, restore
from tests.support.ledger_reader import events_of, findings, rows
from tests.support.processes import run_children
from tests.support.raw_sql import connect

VERSIONS = sorted(int(folder.name.removeprefix("format-")) for folder in HERE.glob("format-*"))
EVENTS = "SELECT * FROM events ORDER BY 1, 2"


@pytest.fixture(params=VERSIONS)
def version(request):
    return request.param


def differences(then, now, place=""):
    """Where `now` does not say what `then` did. It may have more keys."""
    if isinstance(then, dict) and isinstance(now, dict):
        for key in then:
            yield from differences(then[key], now.get(key, "no such key"), f"{place}.{key}")
    elif isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        for index, pair in enumerate(zip(then, now, strict=True)):
            yield from differences(*pair, f"{place}[{index}]")
    elif then != now:
        yield place, then, now


def assert_same_answers(db, kept):
    assert list(differences(kept["lasting"], scenario.read(db, kept["ids"]))) == []


def test_every_earlier_format_has_a_fixture():
    assert set(range(1, FORMAT_VERSION)) <= set(VERSIONS)


def test_reading_gives_the_same_answers_and_migrates_nothing(version, db):
    kept = restore(version, db)

    assert_same_answers(db, kept)
    scenario.read_the_rest(db, kept["ids"])

    assert rows(db, "SELECT format FROM haltledger") == [(version,)]


def test_the_answers_and_events_are_the_same_after_a_migration_and_a_rebuild(version, db):
    kept = restore(version, db)
    events = rows(db, EVENTS)

    migration = scenario.ask(db, "migrate")["json"]
    assert migration == {"from_format": version, "to_format": FORMAT_VERSION}
    assert_same_answers(db, kept)
    scenario.ask(db, "rebuild")
    assert_same_answers(db, kept)

    assert scenario.ask(db, "migrate")["json"]["from_format"] == FORMAT_VERSION
    assert rows(db, EVENTS) == events


def test_each_event_would_be_written_with_the_same_bytes_today(version, sqlite_db):
    """This fails if a new field is written while it is off, or if a default has changed."""
    restore(version, sqlite_db)
    with closing(open_store(sqlite_db, "read")) as store:
        records = [record for _, stream in read_streams(store) for record in stream]

    again = [decode(record).model_dump_json(exclude_defaults=True).encode() for record in records]

    assert len(records) > 200
    assert again == [record.data for record in records]


def test_a_waiting_run_is_approved_and_resumed_under_its_own_rules(version, db):
    ids = restore(version, db)["ids"]

    with Ledger(db) as book:
        book.approve(ids["waiting"], by="ops")
        driver = Driver(book, scenario.refunding_agent, [scenario.refund])
        results = [driver.resume(ids[name]).result for name in ("waiting", "approved")]

    assert results == ["refunded A1"] * 2
    assert events_of(db, ids["waiting"])[0].rules == version
    assert findings(db) == []
    assert scenario.ask(db, "verify --checkpoint checkpoint --key key.pub")["exit"] == 0


@pytest.fixture
def folder():
    """One that another account can reach, unlike pytest's own."""
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


@pytest.mark.parametrize("suffixes", [[""], ["", "-wal"], ["", "-wal", "-shm"]])
def test_it_is_read_from_a_read_only_folder(version, sqlite_db, folder, suffixes):
    kept = restore(version, sqlite_db)
    assert_same_answers(sqlite_db, kept)  # this also imports all that the child will need
    for name in "first-checkpoint", "checkpoint", "key.pub", "bundle":
        shutil.copy(name, folder)
    with connect(sqlite_db) as writer:
        writer.execute("INSERT INTO leases VALUES ('only in the WAL', '', 0)")
        for suffix in suffixes:
            shutil.copy(sqlite_db + suffix, folder / f"runs.db{suffix}")
    for path in *folder.iterdir(), folder:
        path.chmod(0o555)

    def read():
        os.chdir(folder)
        if os.geteuid() == 0:  # root may write anywhere
            os.setuid(65534)
        assert_same_answers("runs.db", kept)
        assert len(rows("runs.db", "SELECT 1 FROM leases WHERE owner = ''")) == ("-wal" in suffixes)

    assert run_children(read) == [0]


def test_a_reader_of_a_read_only_folder_sees_a_writer_that_comes_later(sqlite_db, monkeypatch):
    restore(1, sqlite_db)
    monkeypatch.setattr(os, "access", lambda path, mode: False)
    count = "SELECT COUNT(*) FROM runs"

    with closing(open_store(sqlite_db, "read")) as reader:
        [(before,)] = reader.select(count)
        for more in 1, 2:
            with Ledger(sqlite_db) as book, book.run("later"):
                pass
            assert reader.select(count) == [(before + more,)]


def test_a_seal_migrates_only_if_it_has_something_to_add(version, db):
    restore(version, db)
    scenario.ask(db, "keygen other")

    def format_after_a_seal():
        assert scenario.ask(db, "seal --key other --out again")["exit"] == 0
        return rows(db, "SELECT format FROM haltledger")[0][0]

    assert format_after_a_seal() == version
    record = encode(
        "later",
        Head(),
        RunStarted(at=datetime.now(UTC), name="n", limits=Limits(), rules=1, owner="o"),
    )
    with closing(open_unmigrated(db, "write")) as store:
        store.append([record], [])
    assert format_after_a_seal() == FORMAT_VERSION


def test_a_new_seal_extends_the_old_tree_and_only_then_proves_a_period(db):
    restore(1, db)

    def completeness(key):
        assert scenario.ask(db, "export --out all --checkpoint checkpoint --content")["exit"] == 0
        checked = verify_bundle(Path("all"), read_public_key(Path(key)))
        assert checked.is_proven
        return checked.completeness

    assert completeness("key.pub") == "old_seal"
    for words in "keygen new", "migrate", "seal --key new --out checkpoint":
        assert scenario.ask(db, words)["exit"] == 0
    assert completeness("new.pub") == "up_to_seal"
    assert scenario.ask(db, "verify --checkpoint first-checkpoint --key key.pub")["exit"] == 0
