from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import pytest

from ledger import Budget, Driver, Ledger
from ledger.copy import whole_ledger as copying
from ledger.log.connect import open_store
from tests.formats import scenario
from tests.formats.releases import restore
from tests.formats.test_formats import assert_same_answers
from tests.support.ledger_reader import rows
from tests.support.raw_sql import execute

EVENTS = "SELECT * FROM events ORDER BY 1, 2"
LAPTOP = "laptop.db"


def work(db, user="ada", budget=None, **options):
    with Ledger(db, **options) as book:
        if budget:
            book.set_budget(Budget(budget, window="1d", max_runs=500))
        with book.run("job", user=user) as run, run.tool_call("search", {"q": "A-17"}) as call:
            call.record("found")
    return run.id


def causes(result):
    assert result.code == 1, result.err
    return {problem["id"]: problem["cause"] for problem in result.json["problems"]}


def content(db, run_id):
    return rows(db, f"SELECT digest FROM content WHERE run_id = '{run_id}'")


def test_a_format_1_ledger_moves_there_and_back_with_its_seals(cli, haltledger, db):
    kept = restore(1, LAPTOP)
    before = Path(LAPTOP).read_bytes()

    moved = cli("copy", LAPTOP, "--json")

    assert moved.code == 0, moved
    assert Path(LAPTOP).read_bytes() == before
    assert_same_answers(db, kept)
    assert cli("copy", LAPTOP, "--json").json["events"] == 0
    assert haltledger("--db", "back.db", "copy", db).code == 0
    assert rows("back.db", EVENTS) == rows(LAPTOP, EVENTS)
    assert cli("approve", kept["ids"]["waiting"], "--by", "ops").code == 0
    assert cli("keygen", "new-key").code == 0
    assert cli("seal", "--key", "new-key", "--out", "checkpoint").code == 0
    assert cli("audit").code == 0


def test_one_user_of_two_laptops_is_found_and_erased_as_one(cli, db):
    ids = {work(db), work(LAPTOP), work("other.db", content=False)}
    work(LAPTOP, user="bob")

    assert (cli("copy", LAPTOP).code, cli("copy", "other.db").code) == (0, 0)

    assert cli("audit").code == 0
    assert {run["id"] for run in cli("runs", "--user", "ada", "--json").json} == ids
    assert set(cli("erase", "--user", "ada", "--yes", "--json").json["erased"]) == ids
    assert len(rows(db, "SELECT 1 FROM secrets WHERE user_key IS NOT NULL")) == 1


def test_the_cost_of_one_user_of_two_ledgers_is_one_row(cli, db):
    for each in db, LAPTOP:
        work(each, tool_prices={"search": "0.01"})
    cli("copy", LAPTOP)

    groups = cli("cost", "--by", "user", "--json").json["groups"]

    assert [(each["user"], each["cost_micros"]) for each in groups] == [("ada", 20_000)]


def test_kept_review_notes_survive_a_copy_until_either_side_erases_them(cli, haltledger, db):
    with Ledger(LAPTOP) as book, suppress(KeyError), book.run("job", user="ada") as run:
        raise KeyError
    haltledger("--db", LAPTOP, "review", run.id, "--note", "a known fault")
    cli("copy", LAPTOP)
    assert haltledger("--db", LAPTOP, "erase", run.id, "--keep-review-notes", "--yes").code == 0

    assert cli("copy", LAPTOP).code == cli("audit").code == 0
    assert "a known fault" in cli("why", run.id, "--json").out
    cli("erase", run.id, "--yes")
    assert cli("copy", LAPTOP, "--json").json["erased_in_source"] == [run.id]
    assert rows(LAPTOP, "SELECT 1 FROM content") == []
    assert haltledger("--db", LAPTOP, "audit").code == 0


def test_a_user_who_is_new_on_both_sides_of_a_move_is_one(cli, db):
    work(LAPTOP, user="bob")
    cli("copy", LAPTOP)
    ids = {work(db), work(LAPTOP)}

    assert cli("copy", LAPTOP).code == cli("audit").code == 0
    assert {run["id"] for run in cli("runs", "--user", "ada", "--json").json} == ids


def test_erasures_go_both_ways_and_a_hold_stops_one(cli, haltledger, db):
    here, there, held = (work(LAPTOP, user=user) for user in "abc")
    cli("copy", LAPTOP)
    cli("erase", here, "--yes")
    cli("hold", held, "--matter", "claim 88")
    haltledger("--db", LAPTOP, "erase", there, held, "--yes")

    assert causes(cli("copy", LAPTOP, "--json")) == {held: "held"}

    assert not any(content(side, run) for side in (db, LAPTOP) for run in (here, there))
    assert content(db, held)
    cli("hold", held, "--release")
    assert cli("copy", LAPTOP, "--json").json["erased_in_target"] == [held]
    assert cli("copy", LAPTOP, "--json").json["events"] == 0
    for side in db, LAPTOP:
        assert haltledger("--db", side, "audit").code == 0
        assert not rows(side, "SELECT 1 FROM secrets WHERE user_key IS NOT NULL")


def test_a_merge_takes_budgets_only_when_asked_and_never_conflicting_ones(cli, db):
    work(db)
    work(LAPTOP)
    bound, rival = work(LAPTOP, budget="daily"), work("other.db", budget="daily")

    first = cli("copy", LAPTOP, "--json")

    assert (causes(first), first.json["new"]) == ({bound: "limits"}, 1)
    assert cli("budget", "list", "--json").json == []
    assert "budget daily" in cli("copy", LAPTOP, "--with-budgets").words
    assert causes(cli("copy", "other.db", "--with-budgets", "--json")) == {rival: "limits"}
    work(db)
    late = work(LAPTOP)
    assert causes(cli("copy", LAPTOP, "--json")) == {late: "limits"}
    assert cli("audit").code == 0


def test_damaged_and_running_runs_are_named_and_the_rest_is_copied(cli, db):
    altered, _ = work(LAPTOP), work(LAPTOP, budget="daily")
    execute(LAPTOP, f"UPDATE content SET data = '1' WHERE run_id = '{altered}'")
    with Ledger(LAPTOP) as book, book.run("live") as live:
        later = work(LAPTOP)
        result = cli("copy", LAPTOP, "--json")
        assert cli("audit").code == 0

    assert causes(result) == {
        altered: "damaged",
        live.id: "running",
        later: "linked",
        "budget:daily:1:": "linked",
    }
    assert causes(cli("copy", LAPTOP, "--json")) == {altered: "damaged"}
    assert cli("audit", "--json").json["confirmed"] == 3


def test_overlapping_runs_under_one_budget_wait_for_the_last_of_them(cli, db):
    work(LAPTOP)
    with Ledger(LAPTOP, tool_prices={"search": "0.01"}) as book:
        book.set_budget(Budget("daily", window="1d", max_cost="5"))
        ids = []

        def nest(depth):
            with book.run("job") as run, run.tool_call("search", {}) as call:
                ids.append(run.id)
                if depth:
                    with ThreadPoolExecutor() as pool:
                        pool.submit(nest, depth - 1).result()
                call.record("found")
                if depth == 3:
                    assert set(ids) < set(causes(cli("copy", LAPTOP, "--json")))

        nest(3)

    assert cli("audit", "--json").json["confirmed"] == 1
    assert cli("copy", LAPTOP, "--json").json["new"] == 4
    assert cli("audit").code == 0
    assert rows(db, EVENTS) == rows(LAPTOP, EVENTS)


def test_a_grown_run_is_extended_and_a_diverged_one_is_named(cli, haltledger, db):
    with Ledger(LAPTOP) as book:
        driver = Driver(book, scenario.refunding_agent, tools=[scenario.refund])
        grown, diverged = (driver.run("refund", "A1").run_id for _ in range(2))
    cli("copy", LAPTOP)
    for run in grown, diverged:
        haltledger("--db", LAPTOP, "cancel", run, "--by", "ada")
    cli("approve", diverged, "--by", "bob")

    result = cli("copy", LAPTOP, "--json")

    assert (causes(result), result.json["extended"]) == ({diverged: "diverged"}, 1)
    assert cli("audit").code == 0


def test_an_interrupted_copy_is_clean_and_two_at_once_finish_it(cli, db, monkeypatch):
    for _ in range(8):
        work(LAPTOP, budget="daily")
    monkeypatch.setattr(copying, "BATCH_STREAMS", 2)

    def copy(advance=lambda done: None):
        with closing(open_store(LAPTOP, "read")) as one, closing(open_store(db, "create")) as two:
            return copying.copy_ledger(one, two, None, advance=advance)

    with pytest.raises(ZeroDivisionError):
        copy(lambda done: 1 / 0)
    assert cli("audit", "--json").json["confirmed"] == 2
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda _: copy(), range(2)))

    assert [each["problems"] for each in results] == [[], []]
    assert sum(each["new"] for each in results) == 6
    assert rows(db, EVENTS) == rows(LAPTOP, EVENTS)


def test_a_missing_source_makes_no_target(haltledger):
    result = haltledger("--db", "new.db", "copy", "typo.db")

    assert (result.code, "check SOURCE" in result.err) == (2, True)
    assert not Path("new.db").exists()


@pytest.mark.parametrize("is_merge", [False, True], ids=["move", "merge"])
def test_a_copied_conversation_goes_on_under_its_key(cli, db, is_merge):
    with Ledger(LAPTOP) as laptop, laptop.run("chat", key="chat-17", user="ada") as before:
        pass
    if is_merge:
        work(db)

    assert cli("copy", LAPTOP).code == 0

    with Ledger(db) as book, book.run("chat", key="chat-17", user="ada") as after:
        assert after.id == before.id
    assert cli("audit").code == 0
