"""Each wait here would last for minutes or for ever if it were not bounded."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import pytest

from cli.main import main
from ledger import Halted, Ledger, LedgerError, Limits, StoreUnavailable
from ledger.log import deadline
from ledger.log.connect import open_store
from ledger.log.leases import Heartbeat, take_lease
from ledger.log.rebuild import rebuild
from ledger.log.statements import Statement
from ledger.log.store import VersionTaken
from projections.chain import Record
from tests.support import postgres, raw_sql
from tests.support.eventually import eventually
from tests.support.ledger_reader import findings, rows, types_of
from tests.support.processes import PATIENCE_SECONDS
from tests.support.relay import relay_to
from tests.support.waits import skip_retry_pauses


def opened(db, **settings):
    return closing(open_store(db, "create", **{"timeout_seconds": 600} | settings))


def append(store, stream="a", version=1):
    store.append([Record(stream, version, "x", b"{}", "hash")], [])


def lock(store, stream="a"):
    with store.locked(stream):
        pass


@pytest.fixture
def relay(postgres_db):
    with relay_to(postgres_db) as relay:
        yield relay


@pytest.mark.parametrize("request_", [append, lock])
def test_a_wait_for_a_lock_ends_at_the_deadline_or_the_timeout(db, request_):
    def with_deadline(store):
        with deadline.within(0.1):
            request_(store)

    with opened(db) as holder, opened(db) as other, ThreadPoolExecutor(1) as thread:
        with holder.locked("a"):
            for store in holder, other:
                with pytest.raises(StoreUnavailable):
                    thread.submit(with_deadline, store).result(PATIENCE_SECONDS)
            other.timeout_seconds = 0.1
            with pytest.raises(StoreUnavailable):
                request_(other)
        other.timeout_seconds = 600
        request_(other)


def test_closing_does_not_wait_for_a_transaction_past_the_deadline(db):
    def close():
        with deadline.within(0.1):
            store.close()

    with opened(db) as store, ThreadPoolExecutor(1) as thread:
        with store.locked("a"):
            thread.submit(close).result(PATIENCE_SECONDS)
            append(store)
        with pytest.raises(LedgerError, match="closed"):
            append(store, "b")
    assert rows(db, "SELECT originator_id FROM events") == [("a",)]


def test_a_long_read_ends_at_the_deadline(db):
    endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT MAX(i) FROM n"
    with opened(db) as store:
        with pytest.raises(StoreUnavailable), deadline.within(0.1):
            store.select(endless)
        assert store.select("SELECT 1") == [(1,)]


def test_a_silent_server_holds_up_no_read_write_commit_or_opening(relay, postgres_db):
    with opened(relay.url, pool_size=1) as store, opened(postgres_db) as other:
        for request_ in append, lock, lambda store: store.select("SELECT 1"):
            lock(store)
            with relay.silence(), pytest.raises(StoreUnavailable), deadline.within(0.1):
                request_(store)
        with pytest.raises(StoreUnavailable), ExitStack() as at_commit, store.locked("b"):
            append(store, "b")
            relay.is_silent = True
            at_commit.enter_context(deadline.within(0.1))
        with pytest.raises(StoreUnavailable):
            open_store(relay.url, "write", timeout_seconds=0.1)
        with deadline.within(PATIENCE_SECONDS):
            append(other, "b")  # so the lock was given up, and nothing was committed


def test_an_append_is_one_round_trip_and_is_prepared(relay):
    with opened(relay.url, pool_size=1) as store:
        before = relay.round_trips
        for version in range(1, 6):
            append(store, version=version)
        assert relay.round_trips - before == 5
        prepared = store.select("SELECT statement FROM pg_prepared_statements")
        assert any("INSERT INTO events" in sql for (sql,) in prepared)


def test_an_outage_is_ridden_out_except_inside_a_transaction(relay):
    with opened(relay.url) as store:
        for request_ in append, lock:
            relay.cut()
            request_(store)
        relay.answers_to_lose = 1
        with pytest.raises(VersionTaken):
            append(store, "b")
        with pytest.raises(StoreUnavailable), store.locked("c"):
            append(store, "c")
            relay.cut()
        assert store.select("SELECT originator_id FROM events ORDER BY 1") == [("a",), ("b",)]


def test_a_transaction_that_failed_unnoticed_does_not_seem_committed(postgres_db):
    with opened(postgres_db) as store, pytest.raises(StoreUnavailable), store.locked("a"):
        append(store)
        with suppress(LedgerError):
            store.select("SELECT 1 / 0")


def test_a_mistake_is_no_outage(db):
    with opened(db) as store, pytest.raises(LedgerError) as wrong_table:
        store.select("SELECT * FROM nothing_here")
    with pytest.raises(LedgerError, match="closed") as closed:
        append(store)
    assert (wrong_table.type, closed.type) == (LedgerError, LedgerError)


def test_opening_tells_a_mistake_from_an_outage(postgres_db):
    for wrong in "dbname=not_there", "user=not_there", "sslmode=sometimes":
        with pytest.raises(LedgerError) as refusal:
            opened(f"{postgres_db}&{wrong}")
        assert refusal.type is LedgerError
    with pytest.raises(StoreUnavailable):
        opened(f"postgresql://127.0.0.1:{postgres.free_port()}/x")


def test_a_full_file_is_an_outage(sqlite_db, monkeypatch):
    skip_retry_pauses(monkeypatch)
    with opened(sqlite_db) as store:
        store.select("PRAGMA max_page_count = 1")
        with pytest.raises(StoreUnavailable, match="full"), deadline.within(PATIENCE_SECONDS):
            store.append([Record("a", 1, "x", bytes(10**6), "hash")], [])


def test_opening_a_file_that_stays_locked_ends_at_the_timeout(sqlite_db):
    with closing(sqlite3.connect(sqlite_db)) as holder:
        holder.execute("BEGIN EXCLUSIVE")
        with pytest.raises(StoreUnavailable, match="locked"):
            opened(sqlite_db, timeout_seconds=0.1)


def test_waiters_for_many_stuck_streams_leave_the_pool_to_others(postgres_db):
    stuck = [f"stuck-{number}" for number in range(12)]
    with opened(postgres_db) as holder, opened(postgres_db, pool_size=2) as store:
        with ThreadPoolExecutor(len(stuck)) as threads, holder.locked(*stuck):
            waiters = [threads.submit(append, store, stream) for stream in stuck]
            with deadline.within(PATIENCE_SECONDS):
                for version in range(1, 21):
                    append(store, "free", version)
            assert not any(waiter.done() for waiter in waiters)
        assert [waiter.result() for waiter in waiters] == [None] * len(stuck)


def test_leases_are_renewed_in_one_round_trip_past_one_that_is_locked(relay, postgres_db):
    with opened(relay.url) as store, raw_sql.connect(postgres_db) as holder:
        heartbeat = Heartbeat(store, before_renewal=lambda: None)
        for number in range(50):
            store.execute([take_lease(store, f"run-{number}", f"owner-{number}")])
            heartbeat.add(f"run-{number}", f"owner-{number}")
        heartbeat.stop()
        store.execute([take_lease(store, "run-1", "a new owner")])
        store.execute([Statement("UPDATE leases SET expires_ms = 0")])
        holder.execute("BEGIN; SELECT FROM leases WHERE run_id = 'run-0' FOR UPDATE")
        before = relay.round_trips
        heartbeat.renew()
        assert relay.round_trips - before == 1
        lapsed = store.select("SELECT run_id FROM leases WHERE expires_ms = 0 ORDER BY 1")
        assert lapsed == [("run-0",), ("run-1",)]


def test_rebuild_takes_no_round_trip_for_each_row_and_locks_no_other_run(relay, postgres_db):
    with Ledger(postgres_db) as book, book.run("long", Limits(max_steps=100)) as run:
        for _ in range(100):
            with run.step():
                pass
    with opened(relay.url) as store, opened(postgres_db) as other, other.locked("other"):
        append(other, "other")
        before = relay.round_trips
        assert rebuild(store) == (1, {})
        assert relay.round_trips - before < 15


def test_custody_is_recorded_and_reported_once_after_a_lost_answer(relay, postgres_db, capsys):
    with Ledger(postgres_db) as book, suppress(Halted), book.run("r", Limits(max_steps=1)) as run:
        for _ in range(2):
            with run.step():
                pass
    signed = [run.id, "--by", "me", "--json"]
    for command, *rest in (
        ["review"],
        ["hold", "--reason", "why"],
        ["hold", "--release", "--reason", "why"],
        ["erase", "--reason", "why", "--yes"],
    ):
        relay.answers_to_lose = 1
        assert main(["--db", relay.url, command, *signed, *rest]) == 0
        said = "".join(capsys.readouterr().out.split())
        assert relay.answers_to_lose == 0
        assert not any(word in said for word in ("already_held", "not_held", 'already_erased":["'))
    assert len(types_of(postgres_db, f"custody:{run.id}")) == 4
    assert findings(postgres_db) == []


def test_an_import_whose_answer_was_lost_is_written_once(relay, postgres_db, tmp_path, capsys):
    Ledger(postgres_db).close()
    chat = tmp_path / "chat.json"
    chat.write_text('[{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yo"}]')
    relay.answers_to_lose = 1
    assert main(["--db", relay.url, "import", str(chat)]) == 0
    assert relay.answers_to_lose == 0
    assert "1 new" in capsys.readouterr().out
    assert rows(postgres_db, "SELECT steps FROM runs") == [(1,)]


def test_a_connection_that_is_made_too_late_is_closed(postgres_db):
    with relay_to(postgres_db) as relay, opened(relay.url) as store:
        relay.cut()
        with relay.silence(), deadline.within(0.3), pytest.raises(StoreUnavailable) as raised:
            store.select("SELECT 1")

        eventually(lambda: len(relay.clients), 0)
        assert "in time" in str(raised.value)  # which still refers to the connection


def test_a_silent_first_host_does_not_keep_a_short_timeout_from_the_second(postgres_db, relay):
    with relay_to(postgres_db) as second:
        ports = f"{relay.server_address[1]},{second.server_address[1]}"
        url = f"{relay.url}&host=127.0.0.1,127.0.0.1&port={ports}&connect_timeout=2"

        def is_back():
            with suppress(StoreUnavailable), deadline.within(0.5):
                return store.select("SELECT 1") == [(1,)]

        with opened(url) as store, relay.silence():
            eventually(is_back, True)
            assert second.round_trips > 0
