"""Migration from format 1, with a few parts added to the schema that only these tests have."""

import os
import re
import secrets
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from cli.main import main
from ledger import Halted, Ledger, LedgerError, Limits, StoreUnavailable
from ledger.log import migration, outbox, schema
from ledger.log.connect import open_store, open_unmigrated
from ledger.log.schema_parts import Column, Index, Table
from ledger.log.streams import read_stream
from projections.chain import Record, link_hash
from tests.formats import releases, scenario
from tests.formats.releases import restore
from tests.support import postgres
from tests.support.ledger_reader import findings, rows
from tests.support.processes import forking, run_children
from tests.support.raw_sql import connect, execute, is_postgres, writers_held

ADDED = (
    Column("run_rows", "test_calls", "BIGINT", 2, old_rows="model_calls + tool_calls"),
    Column("tool_calls", "test_micros", "BIGINT", 2, default="0"),
    Index("test_by_micros", "tool_calls (test_micros)", 2),
    Table(
        "test_halts",
        {"run_id": "{id} NOT NULL", "at": "{time}"},
        key="run_id",
        since_format=2,
        rights_like="steps",
        old_rows="SELECT id, finished_at FROM run_rows WHERE status = 'halted'",
    ),
    Table("test_empty", {"n": "BIGINT"}, key="n", since_format=2, rights_like="events"),
)
FORMAT = "SELECT format FROM haltledger"
EVENTS = "SELECT * FROM events ORDER BY 1, 2"


@pytest.fixture(autouse=True)
def _with_added_parts(monkeypatch):
    monkeypatch.setattr(schema, "SCHEMA", (*schema.SCHEMA, *ADDED))


def definitions(db):
    """The schema, as the database itself describes it."""
    if is_postgres(db):
        here = "= current_schema()"
        queries = [
            "SELECT table_name, ordinal_position, column_name, data_type, is_nullable, "
            "column_default, collation_name "
            f"FROM information_schema.columns WHERE table_schema {here}",
            f"SELECT replace(indexdef, schemaname, '') FROM pg_indexes WHERE schemaname {here}",
            f"SELECT definition FROM pg_views WHERE schemaname {here}",
            "SELECT trigger_name, event_manipulation, action_statement "
            f"FROM information_schema.triggers WHERE trigger_schema {here}",
        ]
    else:
        queries = [
            "SELECT m.name, c.* FROM sqlite_master AS m, pragma_table_info(m.name) AS c",
            "SELECT name, sql FROM sqlite_master WHERE type <> 'table'",
            "SELECT name, wr FROM pragma_table_list",
        ]
    with connect(db) as connection:
        return sorted(repr(row) for sql in queries for row in connection.execute(sql))


def contents(db):
    names = ["runs", *(part.name for part in schema.SCHEMA if isinstance(part, Table))]
    names.remove("haltledger")
    return {name: sorted(rows(db, f"SELECT * FROM {name}"), key=repr) for name in names}


def test_a_migrated_ledger_has_the_schema_of_a_new_one(db):
    restore(1, db)
    old = definitions(db)
    Ledger(db).close()
    migrated = definitions(db)
    if is_postgres(db):
        [(name,)] = rows(db, "SELECT current_schema()")
        execute(db, f"DROP SCHEMA {name} CASCADE", f"CREATE SCHEMA {name}")
    else:
        db += ".new"

    Ledger(db).close()

    assert old != migrated == definitions(db)


def test_every_addition_says_what_the_migration_needs():
    tables = {part.name: part for part in schema.SCHEMA if isinstance(part, Table)}
    for part in schema.added_after(1):
        if isinstance(part, Column):
            assert tables[part.table].is_read_model or tables[part.table].since_format > 1
        elif isinstance(part, Table):
            assert part.rights_like in tables


def test_an_unmigrated_ledger_reads_as_it_will_after_the_migration(db):
    restore(1, db)
    before = contents(db)
    assert rows(db, FORMAT) == [(1,)]

    Ledger(db).close()

    assert contents(db) == before
    assert rows(db, "SELECT test_calls FROM runs WHERE name = 'completed'") == [(4,)]
    assert rows(db, "SELECT DISTINCT test_micros FROM tool_calls") == [(0,)]
    assert (len(before["test_halts"]) > 3, before["test_empty"]) == (True, [])


@pytest.mark.parametrize(
    "query",
    [
        "select test_calls from RUNS where name = 'completed';",
        "-- mine\n/* too */ WITH r AS (SELECT * FROM runs) "
        "SELECT test_calls FROM r WHERE name = 'completed'",
        "WITH RECURSIVE runs(n) AS (SELECT 4) SELECT n FROM runs",
        "SELECT 4 + COUNT(*) FROM test_empty JOIN tool_calls ON n = test_micros",
    ],
)
def test_a_users_own_query_sees_the_new_parts(db, query, capsys):
    restore(1, db)

    assert main(["--db", db, "sql", "--csv", "--", query]) == 0
    assert capsys.readouterr().out.splitlines()[1:] == ["4"]


@pytest.mark.skipif(not postgres.find_pgbouncer(), reason="PgBouncer is not installed")
def test_it_is_read_and_migrated_through_a_pooler(postgres_db):
    restore(1, postgres_db)
    expected = contents(postgres_db)
    with postgres.pgbouncer(postgres_db, 2) as url:
        pooled = f"{url}?options={postgres_db.rpartition('options=')[2]}"
        assert contents(pooled) == expected
        Ledger(pooled).close()
        assert (contents(pooled), rows(pooled, FORMAT)) == (expected, [(2,)])


def test_a_reader_that_stays_open_sees_what_is_written_after_the_migration(db):
    restore(1, db)
    with closing(open_store(db, "read")) as reader:
        assert reader.select("SELECT n FROM test_empty") == []
        Ledger(db).close()
        execute(db, "INSERT INTO test_empty VALUES (7)")
        assert reader.select("SELECT n FROM test_empty") == [(7,)]


@pytest.mark.parametrize("done", [0, 4, 8, None])
def test_a_kill_leaves_format_1_whole_and_the_next_open_migrates(db, done):
    restore(1, db)
    before, events = definitions(db), rows(db, EVENTS)
    statements = migration._statements

    def die_on_the_way(store, old_format):
        for sql in list(statements(store, old_format))[:done]:
            store.execute([migration.Statement(sql)])
        os.kill(os.getpid(), signal.SIGKILL)

    def open_and_die():
        migration._statements = die_on_the_way
        Ledger(db)

    assert run_children(open_and_die) == [-signal.SIGKILL]
    assert (rows(db, FORMAT), definitions(db)) == ([(1,)], before)
    Ledger(db).close()
    assert (rows(db, FORMAT), rows(db, EVENTS)) == ([(2,)], events)


def test_of_several_migrations_at_once_one_does_the_work(db):
    restore(1, db)
    all_have_seen_format_1 = forking.Barrier(4)

    def migrate():
        store = open_unmigrated(db, "write")
        all_have_seen_format_1.wait()
        os._exit(10 + migration.migrate(store).from_format)

    assert sorted(run_children(migrate, 4)) == [11, 12, 12, 12]
    assert findings(db) == []


def test_it_gives_up_behind_a_long_transaction(db, monkeypatch):
    def migrate_in_a_hurry(store):
        store.timeout_seconds = 0.3  # only now, because opening has to succeed
        return migration.migrate(store)

    monkeypatch.setattr("ledger.log.connect.migrate", migrate_in_a_hurry)
    restore(1, db)
    with writers_held(db), connect(db) as other:
        if is_postgres(db):
            other.execute("BEGIN; LOCK tool_calls IN ROW EXCLUSIVE MODE")
        with pytest.raises(StoreUnavailable, match="haltledger migrate"):
            Ledger(db)

    assert rows(db, FORMAT) == [(1,)]


@pytest.mark.parametrize(
    "orders",
    [
        ["tool_calls, run_rows"],
        ["events, tool_calls, run_rows"] * 3 + ["runs"] * 2,
        ["events, content, run_rows", "content, run_rows, events", "secrets, events"] * 2,
    ],
)
def test_busy_writers_neither_starve_it_nor_lose_a_deadlock_to_it(postgres_db, orders):
    restore(1, postgres_db)
    stop, all_are_busy = threading.Event(), threading.Barrier(len(orders) + 1)

    def keep_locking(tables):
        with connect(postgres_db) as writer:
            all_are_busy.wait()
            while not stop.is_set():
                writer.execute(f"LOCK {tables} IN ROW EXCLUSIVE MODE; SELECT pg_sleep(0.002)")

    with ThreadPoolExecutor(len(orders)) as threads:
        writers = threads.map(keep_locking, orders)
        try:
            all_are_busy.wait()
            Ledger(postgres_db).close()
        finally:
            stop.set()
        list(writers)

    assert rows(postgres_db, FORMAT) == [(2,)]


@pytest.mark.parametrize(("held", "wanted"), [("events", "content"), ("secrets", "events")])
def test_it_gives_way_to_a_writer_that_holds_one_table_and_then_needs_another(
    postgres_db, held, wanted
):
    restore(1, postgres_db)
    is_awaited = f"SELECT 1 FROM pg_locks WHERE relation = '{held}'::regclass AND NOT granted"

    with ThreadPoolExecutor() as threads, connect(postgres_db) as writer:
        writer.execute(f"BEGIN; SELECT FROM {held}")
        migrating = threads.submit(lambda: Ledger(postgres_db).close())
        while not (writer.execute(is_awaited).fetchall() or migrating.done()):
            pass
        # The migration's own look for a deadlock must not be what saves the writer.
        writer.execute("SELECT pg_sleep(1.05)")
        writer.execute(f"LOCK {wanted} IN ROW EXCLUSIVE MODE; COMMIT")
        migrating.result()

    assert rows(postgres_db, FORMAT) == [(2,)]


@pytest.fixture
def roles(postgres_db):
    """The owner of a format 1 ledger, and agents with the grants that its release documented."""
    [owner, agents] = names = [f"{name}_{secrets.token_hex(6)}" for name in ("owner", "agents")]
    place = postgres_db.rpartition("%3D")[2]
    execute(
        postgres_db,
        *(f"CREATE ROLE {name} LOGIN PASSWORD '{name}'" for name in names),
        f"GRANT USAGE, CREATE ON SCHEMA {place} TO {owner}",
        f"GRANT USAGE ON SCHEMA {place} TO {agents}",
    )
    urls = [f"{postgres_db}&user={name}&password={name}" for name in names]
    restore(1, urls[0])
    execute(
        urls[0],
        f"GRANT SELECT ON haltledger, runs TO {agents}",
        f"GRANT SELECT, INSERT ON events, content, secrets, run_tags, tool_refusals TO {agents}",
        f"GRANT SELECT, INSERT, UPDATE ON run_rows, steps, model_calls, tool_calls TO {agents}",
        f"GRANT SELECT, INSERT, UPDATE, DELETE ON leases TO {agents}",
    )
    yield urls
    execute(postgres_db, f"DROP OWNED BY {owner}, {agents}", f"DROP ROLE {owner}, {agents}")


@pytest.mark.parametrize("by_owner", [True, False])
def test_a_role_without_the_rights_is_told_what_to_run(postgres_db, roles, by_owner):
    owner, agents = roles
    with pytest.raises(LedgerError, match="as the ledger's owner, run: haltledger migrate"):
        Ledger(agents)
    assert rows(agents, "SELECT test_calls FROM runs WHERE name = 'completed'") == [(4,)]

    assert scenario.ask(owner if by_owner else postgres_db, "migrate")["json"]["from_format"] == 1

    with Ledger(agents, prices=scenario.PRICES) as book, book.run("later", user="u-3") as run:
        scenario.step(run, "a")
    assert rows(agents, "SELECT status FROM runs WHERE name = 'later'") == [("completed",)]
    execute(agents, "UPDATE test_halts SET at = NULL", "INSERT INTO test_empty VALUES (1)")
    with pytest.raises(Exception, match="permission denied"):
        execute(agents, "UPDATE test_empty SET n = 2")
    execute(owner, "DROP TABLE test_empty")


def test_a_role_from_before_keys_takes_turns_and_finishes_with_no_new_grant(roles):
    owner, agents = roles
    open_store(owner, "write").close()

    with Ledger(agents, prices=scenario.PRICES) as book:
        for text in "ab":
            with book.run("chat", key="c-1") as run:
                scenario.step(run, text)
        book.finish(run.id)

    assert rows(owner, "SELECT status, steps FROM runs WHERE name = 'chat'") == [("completed", 2)]


def test_a_role_from_before_webhooks_halts_and_queues_with_no_new_grant(roles):
    owner, agents = roles
    with closing(open_store(owner, "write")) as store:
        outbox.subscribe(store, "pager", ["run.halted"])

    with Ledger(agents, prices=scenario.PRICES) as book:
        with pytest.raises(Halted), book.run("later", Limits(max_steps=1), user="u-3") as run:
            scenario.step(run, "a")
            scenario.step(run, "b")

    assert rows(owner, "SELECT stream FROM webhook_outbox") == [(run.id,)]


@pytest.fixture(scope="module")
def first_release(tmp_path_factory):
    if not releases.is_in_clone(releases.FIRST_RELEASE):
        pytest.skip("the first release's commit is not in this clone")
    folder = tmp_path_factory.mktemp("release")
    releases.unpack(releases.FIRST_RELEASE, folder)
    return folder


OLD_AGENT = """
import sys
from ledger import Budget, Halted, Ledger, LedgerError, Limits, Price, Usage

book = Ledger(sys.argv[1], prices={"house": Price(input=1, output=10)})
book.set_budget(Budget("all", max_cost="50", window="1h"))
try:
    with book.run("old", Limits(max_steps=10**6)) as run:
        print(run.id, flush=True)
        for number, _ in enumerate(sys.stdin):
            with run.step():
                with run.model_call("house", "hi", input_tokens=1, max_output_tokens=1) as call:
                    with open("calls", "a") as calls:
                        calls.write("x")
                    call.record("hello", Usage(input=1, output=1))
                with run.tool_call("search", {"page": number}) as call:
                    call.record("found")
            print("stepped", flush=True)
except (LedgerError, Halted) as error:
    print("stopped:", error)
"""


@pytest.fixture
def old_agent(first_release, db):
    """A process of the first release, inside a run. It takes a step for each line that it gets."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 1}
    with releases.start_python(first_release, "-c", OLD_AGENT, db, **pipes) as process:
        process.run_id = process.stdout.readline().strip()
        process.stdin.write("\n")
        assert process.stdout.readline() == "stepped\n"
        yield process
        process.kill()


def test_a_busy_process_of_the_first_release_writes_on_through_a_migration(db, old_agent):
    old_agent.stdin.write("\n" * 40)
    assert old_agent.stdout.readline() == "stepped\n"

    with Ledger(db, prices=scenario.PRICES) as book, book.run("new") as run:
        scenario.step(run, "in the same budget")
    old_agent.stdin.write("\n" * 5)
    old_agent.stdin.close()

    assert old_agent.stdout.read().split() == ["stepped"] * 44
    assert old_agent.wait() == 0
    assert rows(db, "SELECT status, model_calls FROM runs WHERE name = 'old'") == [
        ("completed", 46)
    ]
    assert rows(db, "SELECT COUNT(*) FROM tool_calls WHERE test_micros = 0") == [(47,)]
    assert findings(db) == []


@pytest.mark.parametrize("where", ["budget", "run"])
@pytest.mark.parametrize("news", ["type", "field"])
def test_a_process_of_the_first_release_stops_at_an_event_it_cannot_read(
    db, old_agent, where, news
):
    [(budget,)] = rows(db, "SELECT MAX(originator_id) FROM events WHERE topic = 'meter.held'")
    stream = budget if where == "budget" else old_agent.run_id
    with closing(open_store(db, "write")) as store:
        *_, last = read_stream(store, stream)
        kind = "later.event" if news == "type" else last.type
        link = (stream, last.version + 1, kind, last.data[:-1] + b',"later":true}')
        store.append([Record(*link, link_hash(last.hash, *link))], [])

    output, _ = old_agent.communicate("\n\n")

    assert re.match(r"stopped: .*later", output)
    assert (old_agent.returncode, Path("calls").read_text()) == (0, "x")
    assert rows(
        db, "SELECT MAX(originator_version) FROM events WHERE originator_id = ?", stream
    ) == [(last.version + 1,)]


def test_the_first_release_refuses_a_new_ledger_and_bundle_without_calling_them_forged(
    first_release, sqlite_db
):
    scenario.fill(sqlite_db)
    verify = ["verify", "--bundle", "bundle"]
    for words, said in (["runs"], "has format 2"), (verify, "another format"):
        command = ["-m", "cli", "--db", sqlite_db, *words]
        with releases.start_python(first_release, *command, stderr=subprocess.PIPE) as process:
            assert said in process.stderr.read()
        assert process.returncode == 2
