import shlex

import pytest

from ledger import Halted
from tests.cli.scenes import ask, one_store, play


def test_cancel_stops_a_live_run_at_its_next_request(book, cli):
    with pytest.raises(Halted, match="cancelled by ann"), book.run("live") as run:
        assert cli("why", "last", "--json").json["status"] == "running"
        assert cli("cancel", run.id, "--by", "ann", "--note", "bad deploy").code == 0
        ask(run)

    assert "Cancelled by ann. note: bad deploy" in cli("why", "last").words
    assert cli("runs", "--json").json[0]["model_calls"] == 0


@one_store
def test_a_cancel_is_signed_with_the_login_name_and_never_left_blank(book, cli, monkeypatch):
    monkeypatch.setenv("LOGNAME", "kim")
    with pytest.raises(Halted, match="cancelled by kim"), book.run("live") as run:
        assert "--by is empty" in cli("cancel", run.id, "--by", " ").err
        cli("cancel", run.id)


@one_store
def test_cancelling_an_ended_run_changes_nothing(book, cli):
    play(book)
    events = cli("events", "last")
    assert cli("events", "last", "--json") == events

    assert "had already ended as completed" in cli("cancel", "last").words
    assert cli("cancel", "last", "--json").json[0]["cancelled"] is False
    assert cli("events", "last") == events


def test_the_demo_can_run_twice(cli):
    assert "scripted" in cli("demo").out

    again = cli("demo", "--json")
    assert (again.code, again.json["confirmed"]) == (0, 4)
    reasons = [run["reason"] for run in again.json["runs"]]
    assert reasons == [None, "loop_detected", "limit_cost", "repeated_tool_failures"]
    assert cli("audit", "--json").json["confirmed"] == 8


def test_what_the_demo_suggests_can_be_typed(haltledger):
    lines = haltledger("--db", "my runs.db", "demo").out.splitlines()

    suggested = [shlex.split(line)[1:] for line in lines if line.startswith("  haltledger ")]
    assert [haltledger(*words).code for words in suggested] == [0] * 5
    assert max(map(len, lines)) <= 80


def test_the_demo_never_suggests_a_password(haltledger, postgres_db):
    result = haltledger("--db", f"{postgres_db}&sslpassword=hunter2", "demo")

    assert "--db YOUR_URL runs" in result.out and "hunter2" not in result.out
