import shlex
from datetime import UTC, datetime
from pathlib import Path

from tests.cli.scenes import loop, play

COUNT_TO_2500 = (
    "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 2500) SELECT i FROM n"
)


def test_a_query_is_answered_in_plain_values(book, db, cli):
    play(book, loop, name="50%?")

    query = "SELECT name, SUM(cost_micros) AS cost, NULL AS none FROM runs WHERE name LIKE '%?' "
    query += "GROUP BY name; "
    assert cli("sql", query, "--json").json == [{"name": "50%?", "cost": 600, "none": None}]
    assert cli("sql", query).words == "name cost none 50%? 600 NULL (1 row)"
    assert cli("sql", "SELECT id FROM runs LIMIT 0", "--json").json == []
    assert cli("sql", COUNT_TO_2500, "--csv").out.split() == ["i", *map(str, range(1, 2501))]
    assert len(cli("sql", "SELECT * FROM json_each('{\"a\": 1}')", "--json").json) == 1
    assert "with AS" in cli("sql", "SELECT id, id FROM runs", "--json").err
    assert "nope" in cli("sql", "SELECT nope FROM runs").err
    assert "run_tags run_id, key, value" in cli("sql").words


def test_the_suggested_query_compares_times_as_times(book, clock, cli):
    for hour in 9, 10:
        clock.now = datetime(2026, 11, 2, hour, tzinfo=UTC)
        play(book, name=f"at {hour}")

    query = shlex.split(cli("sql").out.splitlines()[-1])[-1]

    assert cli("sql", query, "--json").json == [{"name": "at 10", "steps": 1}]


def test_nothing_is_changed_and_no_secret_is_read(book, db, cli):
    play(book, loop)
    before = cli("runs", "--json").out
    refused = [
        "",
        "DELETE FROM run_rows",
        "SELECT 1; DELETE FROM run_rows",
        "SELECT 1; COMMIT; SET default_transaction_read_only = off; DELETE FROM run_rows",
        "WITH gone AS (DELETE FROM run_rows RETURNING id) SELECT * FROM gone",
        "SELECT * INTO copied FROM runs",
        "SELECT * FROM run_rows FOR UPDATE",
        "CREATE TEMP TABLE mine (a INTEGER)",
        "SET TRANSACTION READ WRITE",
        "SELECT set_config('transaction_read_only', 'off', true)",
        "PRAGMA query_only = OFF",
        "ATTACH 'other.db' AS other",
        "VACUUM INTO 'other.db'",
    ]
    private = ["SELECT * FROM secrets", "SELECT (SELECT COUNT(*) FROM CONTENT)"]
    if db.startswith("postgres"):
        private.append("SELECT query_to_xml('SELECT * FROM secrets', true, true, '')")

    for query in refused + private:
        result = cli("sql", query, "--json")
        assert (result.code, result.out, result.err.count("\n")) == (2, "", 1), query
        assert ("are closed to it" in result.err) == (query in private), result.err
    assert cli("runs", "--json").out == before and not Path("other.db").exists()
