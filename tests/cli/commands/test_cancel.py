import pytest

from ledger import Halted
from tests.cli.operating import refunder
from tests.cli.scenes import abandon, ask, one_store, play
from tests.support.ledger_reader import findings, statuses


def test_one_cancel_stops_a_whole_deploy(book, db, cli):
    bad = {"deploy": "v12"}
    play(book, tags=bad)
    refunder(book).run("support", "Refund", tags=bad)
    refunder(book).run("support", "Refund", tags={"deploy": "v11"})
    abandon(book, db)
    with pytest.raises(Halted, match="operator_cancelled"), book.run("live", tags=bad) as live:
        assert cli("cancel").code == cli("cancel", live.id, "no-such-run").code == 2
        assert cli("cancel", live.id, "--name", "other", "--json").json == []
        stopped = cli("cancel", "--tag", "deploy=v12", "--json").json
        ask(live)

    assert [run["cancelled"] for run in stopped] == [True, True]
    assert statuses(db) == ["completed", "cancelled", "waiting", "interrupted", "cancelled"]
    assert "Nothing changed" in cli("cancel", "--tag", "deploy=v12").out
    assert "The 2 cancelled runs" in cli("cancel", "--since", "2020-01-01").out
    assert findings(db) == []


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
