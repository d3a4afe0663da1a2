import pytest

from cli.views.formats import moment
from ledger import Budget, Ledger, StoreUnavailable
from ledger.log import streams
from tests.cli.operating import ago
from tests.cli.scenes import abandon, one_store, play, rewrite
from tests.support.ledger_reader import events_of, findings, rows, statuses


def hold(run, model="house"):
    run.model_call(model, "hello", input_tokens=100, max_output_tokens=20).__enter__()


def test_recover_closes_only_what_is_dead_and_a_dry_run_foretells_it(book, db, cli, clock):
    ago(clock, minutes=10)
    book.set_budget(Budget("hourly", max_cost=1, window="1h"))
    play(book)
    dead, cancelled = abandon(book, db), abandon(book, db)
    cli("cancel", cancelled)
    with book.run("live") as live:
        hold(live)
        events = rows(db, "SELECT COUNT(*) FROM events")
        foretold = cli("recover", "--dry-run", "--json").json["runs"]
        assert "Would close 2 model calls and 1 tool" in cli("recover", "--dry-run").out
        assert "is alive" in cli("recover", live.id).out
        assert cli("recover", "--name", "other", "--json").json["runs"] == []
        assert rows(db, "SELECT COUNT(*) FROM events") == events

        done = cli("recover", "--json").json["runs"]
        for item in (item for run in foretold + done for item in run["holds"] + run["tools"]):
            assert 600_000 <= item.pop("age_ms") < 900_000
        assert done == foretold
        assert [(run["id"], run["ended"]) for run in done] == [(dead, True), (cancelled, False)]
        assert [hold["cost_micros"] for run in done for hold in run["holds"]] == [300, 300]
        assert [tool["name"] for tool in done[0]["tools"]] == ["send_email"]
        assert statuses(db) == ["completed", "failed", "cancelled", "running"]
        (usage,) = cli("budget", "list", "--json").json[0]["usage"]
        assert (usage["settled_micros"], usage["held_micros"]) == (800, 300)
        assert cli("recover").out.startswith("Nothing to recover. ")
    assert findings(db) == []


@one_store
def test_a_killed_run_and_an_outage_are_told_from_a_run_that_raised(book, db, cli, clock):
    ago(clock, minutes=10)
    book.set_budget(Budget("hourly", max_cost=1, window="1h"))
    for error in KeyError, StoreUnavailable:
        with pytest.raises(error), book.run(error.__name__):
            raise error("no")
    dead = abandon(book, db)
    cli("recover")

    reasons = ["agent_error", "process_lost", "store_unavailable"]
    assert sorted(run["reason"] for run in cli("runs", "--json").json) == reasons
    assert all(reason in cli("stats").out for reason in reasons)
    closed_at = moment(events_of(db, dead)[-1].at)
    assert f"closed the run at {closed_at}" in " ".join(cli("why", dead).out.split())
    peaks = {near["limit"]: near["peak"] for near in cli("why", dead, "--json").json["nearness"]}
    shown = cli("show", dead, "--json").json
    assert peaks["max_elapsed_time"] == shown["elapsed_ms"]
    assert peaks["max_active_time"] == shown["active_ms"]
    assert findings(db) == []


@one_store
def test_recover_reads_no_other_run_and_never_prices_the_unknown(book, db, cli, monkeypatch):
    play(book)
    with Ledger(db) as without_prices:
        dead = abandon(without_prices, db)
    read, page = set(), streams._page

    def noting_page(store, where, bounds, *more, **named):
        read.add(bounds[0])
        return page(store, where, bounds, *more, **named)

    monkeypatch.setattr(streams, "_page", noting_page)

    result = cli("recover")
    assert "an unknown amount for 1 unpriced call" in result.words and "$" not in result.out
    assert read == {dead, f"custody:{dead}"}


@one_store
def test_a_damaged_run_does_not_shield_the_others(book, db, cli):
    damaged, sound = abandon(book, db), abandon(book, db)
    rewrite(db, damaged, b"killed", b"edited", rehash=False)

    result = cli("cancel", damaged, sound, sound, "--json")
    assert result.code == 2 and damaged in result.err and result.err.count("\n") == 1
    assert result.json == [
        {"id": sound, "cancelled": True, "status": "cancelled", "reason": "operator_cancelled"}
    ]
