"""Several holds, expired approvals, who acted, and a user's request for their data."""

import json
import os
import pwd
import socket
from pathlib import Path

import pytest

from ledger import Ledger, Limits
from ledger.log.postgres.statistics import STILL_SAMPLED
from tests.cli.commands.test_erase import PLANTED, USER, halted, only_sqlite, traces
from tests.cli.operating import ago, refunder
from tests.formats.releases import restore
from tests.support.ledger_reader import rows
from tests.support.raw_sql import execute, is_postgres


def matters(cli):
    return [hold["matter"] for hold in cli("hold", "--list", "--json").json]


def test_releasing_one_matter_leaves_the_other_even_when_repeated(cli, book):
    run = halted(book, tags={"tenant": "t"})
    cli("hold", "--user", USER, "--reason", "claim 88")
    cli("hold", "--tag", "tenant=t", "--matter", "inquiry 99")
    unclear = cli("hold", "--release", run, "--note", "closed")
    assert unclear.code == 2 and "'claim 88', 'inquiry 99'" in unclear.err

    for _ in range(2):
        assert cli("hold", "--release", "--user", USER, "--reason", "claim 88").code == 0
        assert matters(cli) == ["inquiry 99"]
    assert cli("erase", run, "--yes").code == 2 and PLANTED in cli("show", run).out
    cli("hold", "--release", "--matter", "inquiry 99")
    assert (cli("erase", run, "--yes").code, cli("audit").code) == (0, 0)


@only_sqlite
def test_holds_with_no_note_or_with_users_ids_for_notes_stay_apart(cli, book):
    halted(book), halted(book, "bob")
    for words in ("--by", "kim"), ("--by", "lee"), ("--note", f"of {USER}"), ("--note", "of bob"):
        cli("hold", "--name", "chat", *words)
    assert len(set(matters(cli))) == 4 and "bob" not in str(matters(cli))
    assert "user's id" in cli("hold", "--name", "chat", "--matter", "of bob").err


def test_an_expired_approval_is_expired_everywhere_and_retention_takes_it(cli, book, clock, db):
    ago(clock, days=40)
    late, held, patient = (
        refunder(book, PLANTED).run("r", "goal", Limits(approval_ttl=ttl)).run_id
        for ttl in ("2d", "2d", "90d")
    )
    expected = {late: "expired", held: "expired", patient: "waiting"}
    listed = cli("runs", "--json").json, cli("approvals", "--json").json
    shown = ([cli(name, run, "--json").json for run in expected] for name in ("show", "why"))
    for runs in (*listed, cli("top", "--json").json["runs"], *shown):
        assert {run["id"]: run["status"] for run in runs} == expected
    outcomes = cli("stats", "--json").json["outcomes"]
    assert {row["status"]: row["runs"] for row in outcomes} == {"expired": 2, "waiting": 1}
    assert [run["id"] for run in cli("runs", "--status", "waiting", "--json").json] == [patient]
    assert len(cli("cancel", "--status", "waiting", "--dry-run", "--json").json) == 3
    assert "It has expired" in cli("why", late).out

    cli("hold", held)
    for confirmation in (), ("--yes",):
        assert cli("erase", "--older-than", "30d", "--json", *confirmation).json["erased"] == [late]
    assert cli("show", late, "--json").json["reason"] == "approval_expired"
    assert not rows(db, f"SELECT 1 FROM content WHERE run_id = '{late}'")
    assert cli("audit").code == 0


def test_each_act_records_and_shows_where_it_came_from(cli, book, clock, db, monkeypatch):
    monkeypatch.setenv("LOGNAME", "somebody-else")
    ago(clock, seconds=1)
    actor = {"login": pwd.getpwuid(os.getuid()).pw_name, "host": socket.gethostname()}
    if is_postgres(db):
        actor["database_role"] = rows(db, "SELECT current_user")[0][0]
    approved, rejected, cancelled = (refunder(book).run("r", "goal").run_id for _ in range(3))
    run, dead = halted(book), book.run("dead").__enter__().id
    execute(db, "DELETE FROM leases")
    book.approve(approved, by="kim", note="why")
    for act in (
        f"reject {rejected}", f"cancel {cancelled}", f"recover {dead}", f"review {run}",
        f"hold {run}", f"hold --release {run}",
        "reprice --model house --input 3 --output 3 --yes",
        f"erase {run} --yes", "budget set b --window 1h --max-runs 5", "breaker open",
        "breaker close", "breaker set --max-average-steps 9",
    ):  # fmt: skip
        assert cli(*act.split(), "--by", "kim", "--note", "why").code == 0, act

    events = [json.loads(bytes(data)) for (data,) in rows(db, "SELECT state FROM events")]
    acts = [event for event in events if "by" in event]
    assert len(acts) >= 14 and all(act["actor"] == actor for act in acts)
    assert all(act.get("note") or act.get("reason") for act in acts)
    views = [("show", each) for each in (approved, rejected, cancelled, dead, run)]
    for view in (*views, ("budget", "list"), ("breaker", "status")):
        assert f"login {actor['login']} on {actor['host']}" in cli(*view).words, view
    assert cli("audit").code == 0


@only_sqlite
def test_review_by_filter_takes_the_halts_that_have_no_review(cli, book):
    first, second = halted(book), halted(book)
    with book.run("chat"):
        pass
    cli("review", first)
    assert [run["id"] for run in cli("review", "--name", "chat", "--json").json] == [second]
    assert len(cli("review", "--name", "chat", "--again", "--json").json) == 2
    assert cli("review").code == 2


def test_retention_can_keep_review_notes_until_their_user_is_erased(cli, book, clock, db):
    ago(clock, days=40)
    run = halted(book)
    cli("review", run, "--note", "a fair halt")
    for _ in range(2):
        assert cli("erase", "--older-than", "30d", "--keep-review-notes", "--yes").code == 0
    assert traces(db, USER, PLANTED, "a fair halt") == ["a fair halt"]
    assert "note: a fair halt" in cli("show", run).words and cli("audit").code == 0

    assert cli("erase", "--user", USER, "--yes", "--json").json["erased"] == [run]
    assert traces(db, "a fair halt") == rows(db, "SELECT * FROM secrets") == []
    assert "review notes were erased" in cli("show", run).words and cli("audit").code == 0


@only_sqlite
def test_erasing_a_user_lists_other_runs_that_mention_them(cli, book):
    halted(book, "u-17")
    halted(book, "bob", "only u-170 ")
    said, tagged = halted(book, "bob", "u-170 and U-17 "), halted(book, "bob", tags={"a": "u-17"})
    found = cli("erase", "--user", "u-17", "--json").json["mentioned_in"]
    assert [run["id"] for run in found] == [said, tagged] and found[1]["places"] == ["label"]


@pytest.mark.parametrize("name", ["data.txt", "data.json"])
def test_a_users_file_has_their_data_and_nobody_elses(cli, book, clock, name):
    ago(clock, seconds=1)
    with book.run("parent", user=USER) as parent:
        inherited = halted(book, None, "said below", parent=parent)
        with parent.tool_call("ask", {"about": "my order"}) as call:
            foreign = halted(book, "bob-2", "bobs illness", parent=parent)
            call.record("bob-2 says: bobs illness")
    halted(book, "eve", "eves words")
    waiting = refunder(book, "my refund").run("r", "my goal", user=USER).run_id
    book.reject(waiting, by="kimberly", note="private opinion")
    cli("review", inherited, "--by", "kimberly", "--note", "private opinion")

    result = cli("disclose", "--user", USER, "--out", name, "--json")
    text = Path(name).read_text()
    assert (result.code, result.json["other_users_sub_runs"]) == (0, [foreign])
    for own in "said below", "my order", "my refund", "my goal", "A person rejected it", inherited:
        assert own in text
    for other in "bob", "eves", "kimberly", "private", foreign:
        assert other not in text
    assert Path(name).stat().st_mode & 0o777 == 0o600
    assert cli("disclose", "--user", "nobody", "--out", "none.txt").code == 2


@only_sqlite
def test_a_users_file_leaves_out_altered_content(cli, book, db):
    halted(book)
    execute(db, """UPDATE content SET data = CAST('"forged"' AS BLOB) WHERE form = 'exact'""")
    assert cli("disclose", "--user", USER, "--out", "data.txt").code == 1
    assert "forged" not in Path("data.txt").read_text()


@pytest.mark.parametrize("is_migrated", [False, True])
def test_the_planners_statistics_hold_no_personal_data(postgres_db, is_migrated):
    analyse = "ANALYZE content, secrets, run_rows, run_tags, events"
    if is_migrated:
        restore(1, postgres_db)
        execute(postgres_db, analyse, "CREATE VIEW theirs AS SELECT user_id FROM runs")
        assert ("run_rows.user_id",) in rows(postgres_db, STILL_SAMPLED)
    with Ledger(postgres_db) as book:
        assert rows(postgres_db, STILL_SAMPLED) == []
        for _ in range(3):
            with book.run("r", user=USER, tags={"a": USER}) as run, run.tool_call("t", {}) as call:
                call.record(USER)
    execute(postgres_db, analyse)
    sql = "SELECT CAST(s AS TEXT) FROM pg_stats s WHERE schemaname = current_schema()"
    samples = str(rows(postgres_db, sql))
    assert "completed" in samples and USER not in samples and USER.encode().hex() not in samples
    assert (USER,) in rows(postgres_db, "SELECT user_id FROM runs")
