"""A ledger of each released format still opens whole, and audits and reads the same.

Each folder holds one ledger on both stores, and what the commands said of it when it was made.
These files are never made again: a release that cannot read them needs a migration.
"""

import gzip
import json
from pathlib import Path

import psycopg
import pytest

from cli.main import main
from ledger import Call, Complete, Driver, Ledger, tool
from tests.support.ledger_reader import rows

HERE = Path(__file__).parent
VERSIONS = [1]


@pytest.fixture(params=VERSIONS)
def kept(request, db):
    """Restore the ledger into `db`, and return what is known of it."""
    folder = HERE / f"format-{request.param}"
    if db.startswith("postgres"):
        with psycopg.connect(db, autocommit=True) as connection:
            connection.execute(gzip.decompress((folder / "postgres.sql.gz").read_bytes()))
    else:
        Path(db).write_bytes(gzip.decompress((folder / "sqlite.db.gz").read_bytes()))
    return {"folder": folder, **json.loads((folder / "known.json").read_text())}


@pytest.fixture
def ask(db, capsys):
    def run(*words):
        assert main(["--db", db, *map(str, words), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def only(keys, facts):
    return {key: facts[key] for key in keys}


def test_it_audits_verifies_and_reads_the_same_before_and_after_a_rebuild(kept, ask, db):
    events = rows(db, "SELECT * FROM events ORDER BY 1, 2")
    for _ in range(2):
        assert only(kept["audit"], ask("audit")) == kept["audit"]
        listed = ask("runs", "--limit", 0)
        assert [only(kept["runs"][0], run) for run in listed] == kept["runs"]
        assert {run: ask("why", run)["halt"]["detail"] for run in kept["halts"]} == kept["halts"]
        ask(
            "verify",
            "--checkpoint",
            kept["folder"] / "checkpoint",
            "--key",
            kept["folder"] / "key.pub",
        )
        ask("rebuild")
    assert rows(db, "SELECT * FROM events ORDER BY 1, 2") == events


def test_its_waiting_run_can_be_approved_and_resumed(kept, ask, db):
    @tool(effect="remote_mutation")
    def refund(order: str) -> str:
        return f"refunded {order}"

    def agent(turn):
        return Complete(turn.steps[0].result) if turn.steps else Call("refund")

    with Ledger(db) as book:
        book.approve(kept["waiting"], by="ops")
        assert Driver(book, agent, [refund]).resume(kept["waiting"]).result == "refunded A1"
    assert ask("audit")["findings"] == []
