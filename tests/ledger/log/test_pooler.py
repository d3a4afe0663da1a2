"""Through a real PgBouncer in transaction mode."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest

from cli.main import main
from ledger import Budget, Ledger, LedgerError, Usage
from ledger.log.connect import open_store
from ledger.log.statements import Statement
from tests.conftest import PRICES
from tests.support import postgres
from tests.support.ledger_reader import findings, rows
from tests.support.processes import run_children

SESSION = """
    SELECT name, setting FROM pg_settings WHERE name NOT LIKE 'plpgsql.%'
    UNION ALL SELECT 'prepared', name FROM pg_prepared_statements
    UNION ALL SELECT 'cursor', name FROM pg_cursors WHERE name <> ''
    UNION ALL SELECT 'lock', mode FROM pg_locks
    WHERE locktype = 'advisory' AND pid = pg_backend_pid()
"""


@pytest.fixture
def pooler(postgres_url, request):
    if not postgres.find_pgbouncer():
        stop = pytest.fail if os.environ.get("HALTLEDGER_REQUIRE_POSTGRES") else pytest.skip
        stop("PgBouncer was NOT tested: install it")
    with postgres.pgbouncer(postgres_url, getattr(request, "param", 3)) as url:
        yield url


@pytest.fixture
def pooled(pooler, postgres_db):
    return f"{pooler}?options={postgres_db.partition('options=')[2]}"


@pytest.fixture
def neighbour(pooler):
    """Another application behind the same pooler."""
    with psycopg.connect(pooler, autocommit=True, prepare_threshold=None) as connection:
        yield connection


def spend(book):
    with book.run("r", user="u-1") as run:
        for _ in range(4):
            with run.model_call("house", "hi", max_output_tokens=5) as call:
                call.record("yo", Usage(input=3, output=2))
    return run.id


def opened(url):
    book = Ledger(url, prices=PRICES)
    book.set_budget(Budget("all", max_cost="1", window="1d"))
    return book


def test_processes_create_one_ledger_at_once_and_share_a_budget(pooled, postgres_db):
    def work():
        with opened(pooled) as book, ThreadPoolExecutor(3) as threads:
            list(threads.map(spend, [book] * 3))

    assert run_children(work, 3) == [0, 0, 0]
    assert rows(postgres_db, "SELECT COUNT(*), SUM(cost_micros) FROM runs") == [(9, 9 * 4 * 23)]
    assert findings(postgres_db) == []


@pytest.mark.parametrize("pooler", [1], indirect=True)
def test_no_command_leaves_anything_in_the_shared_session(pooled, neighbour):
    before = neighbour.execute(SESSION).fetchall()
    with opened(pooled) as book:
        run_id = spend(book)
        book._context.heartbeat.renew()
        for command in (
            ["runs"],
            ["show", run_id],
            ["cost"],
            ["stats"],
            ["audit"],
            ["rebuild"],
            ["sql", "SELECT set_config('work_mem', '77MB', false), started_at FROM runs"],
            ["hold", run_id, "--by", "me", "--reason", "why"],
        ):
            assert main(["--db", pooled, *command]) == 0, command
            assert neighbour.execute(SESSION).fetchall() == before, command


@pytest.mark.parametrize("pooler", [1], indirect=True)
def test_our_settings_hold_whatever_a_neighbour_left_in_the_session(pooled, neighbour):
    neighbour.execute(
        "SET synchronous_commit = off; SET default_transaction_isolation = serializable; "
        "SET search_path = pg_catalog; SET idle_in_transaction_session_timeout = 0"
    )
    wanted = {
        "synchronous_commit": "on",
        "transaction_isolation": "read committed",
        "idle_in_transaction_session_timeout": "30s",
        "TimeZone": "UTC",
    }
    with closing(open_store(pooled, "create")) as store:
        assert {name: store.select(f"SHOW {name}")[0][0] for name in wanted} == wanted
        with store.locked("a"):
            assert {name: store.select(f"SHOW {name}")[0][0] for name in wanted} == wanted
    with closing(open_store(pooled, "read")) as store:
        with pytest.raises(LedgerError, match="read-only") as refusal:
            store.execute([Statement("DELETE FROM leases")])
        assert refusal.type is LedgerError


def test_two_ledgers_behind_one_pooler_stay_apart(pooled, postgres_db, neighbour):
    schema = postgres_db.rpartition("%3D")[2] + "_2"
    neighbour.execute(f"CREATE SCHEMA {schema}")
    try:
        with opened(pooled) as one, opened(f"{pooled}_2") as two:
            ids = [spend(one), spend(two)]
        assert [rows(db, "SELECT id FROM runs") for db in (postgres_db, f"{postgres_db}_2")] == [
            [(run_id,)] for run_id in ids
        ]
    finally:
        neighbour.execute(f"DROP SCHEMA {schema} CASCADE")


def test_a_database_that_the_pooler_does_not_know_is_a_mistake(pooler):
    with pytest.raises(LedgerError, match="no such database") as refusal:
        Ledger(f"{pooler}_not")
    assert refusal.type is LedgerError
