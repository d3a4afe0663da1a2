import csv
import json
import os
from datetime import datetime
from pathlib import Path

import pytest

from ledger import Breaker, Budget, Limits, Usage
from tests.cli.operating import ago, refunder
from tests.cli.parsed_page import Page
from tests.cli.scenes import abandon, ask, execute, loop, one_store, play, rewrite, unlock

BOUNDED = Limits(max_cost="0.0006", max_elapsed_time="1h")


def spend_all(run):
    while True:
        ask(run)


def rows(text):
    return {row["run_id"]: row for row in csv.DictReader(text.splitlines())}


def picked(listing, *fields):
    return [tuple(row[field] for field in fields) for row in listing["rows"]]


def test_the_figures_come_from_the_log_and_add_up_by_hand(book, db, clock, cli):
    halted = play(book, spend_all, BOUNDED, user="u-private")  # two calls at 200
    clock.advance(days=3)
    looped = play(book, loop, Limits(max_cost=1))  # three calls at 200
    over = play(book, lambda run: ask(run, usage=Usage(input=400, output=10)))  # 500, held 300
    play(book, lambda run: (ask(run, usage=None), ask(run, "unknown-model")))  # 300 estimated
    abandon(book, db)  # 300 held
    cli("review", looped, "--by", "dana")
    cli("erase", over, "--yes", "--by", "omar", "--reason", "on request")
    Path("chat.json").write_text('[{"role": "assistant", "content": "hi"}]')
    assert cli("import", "chat.json").code == 0
    execute(db, "UPDATE run_rows SET cost_micros = 7, reported_micros = 7, name = 'edited'")

    report = cli("report", "--json").json
    verdict, spend, unlimited = report["verdict"], report["spend"], report["unlimited_runs"]
    assert [verdict[n] for n in ("passed", "runs", "halts", "confirmed_halts")] == [True, 6, 2, 2]
    assert verdict["statuses"] == {"halted": 2, "completed": 2, "interrupted": 1, "imported": 1}
    parts = "start", "reported_micros", "estimated_micros", "held_micros", "cost_micros"
    assert picked({"rows": spend["periods"]}, *parts) == [
        ("2026-11-02T00:00:00Z", 400, 0, 0, 400),
        ("2026-11-05T00:00:00Z", 1_100, 300, 300, None),
    ]
    assert spend["imported"] == {"runs": 1, "calls": 1, "priced_micros": 0, "unpriced_calls": 1}
    assert [unlimited[n] for n in ("no_cost_limit", "no_time_limit", "neither")] == [3, 4, 3]
    assert sorted(picked(report["limits"]["run_limits"], "runs")) == [(1,), (1,), (1,), (2,)]
    overruns = picked(report["overruns"], "run_id", "overrun_tokens", "overrun_micros")
    assert overruns == [(over, 290, 200)]
    assert picked({"rows": report["halts"]}, "reason", "reviewed") == [
        ("limit_cost", 0),
        ("loop_detected", 1),
    ]
    assert picked(report["unreviewed_halts"], "run_id", "name") == [(halted, "agent")]
    assert picked(report["erasures"], "run_id", "by", "reason") == [(over, "omar", "on request")]

    table = rows(cli("report", "--csv").out)
    assert sorted(row["verdict"] for row in table.values()) == ["confirmed"] * 5 + [
        "integrity_only"
    ]
    assert (table[halted]["cost_micros"], table[halted]["reviewed"]) == ("400", "false")
    assert cli("report", "--out", "r.html").code == 0
    words = Page("r.html").words
    assert "Halts confirmed 2 of 2" in words and "Imported, and not enforced" in words
    assert "Total 9 $0.0015 $0.0003 $0.0003 1 at least $0.0021" in words

    for name in "r.html", "r.json", "r.csv":
        assert "1 of 1 halt, in 1 run" in cli("report", "--user", "u-private", "--out", name).words
        text = Path(name).read_text()
        assert halted in text and "u-private" not in text and "hello" not in text


@one_store
def test_it_says_who_changed_limits_and_decided_approvals_and_when(book, clock, cli):
    book.set_budget(Budget("hourly", max_cost=1, window="1h"), by="dana")
    driver = refunder(book)
    approved, late, _ = (driver.run("r", "go", Limits(grant_ttl="1m")).run_id for _ in range(3))
    clock.advance(minutes=5)
    book.approve(approved, by="dana")
    driver.resume(approved)
    clock.advance(minutes=10)
    book.approve(late, by="dana")
    clock.advance(days=1)
    driver.resume(late)
    book.set_budget(Budget("hourly", max_cost=2, window="1h"), by="omar")
    book.set_breaker(Breaker(max_average_steps=2, min_runs=1), by="omar")
    play(book, loop)
    play(book)
    clock.advance(hours=1)
    play(book)

    report = cli("report", "--json").json
    approvals = report["approvals"]
    assert approvals["decisions"] == {"approved": 2, "waiting": 1}
    assert picked(approvals["deciders"], "by", "mean_ms", "longest_ms") == [("dana", 6e5, 9e5)]
    assert picked(approvals, "run_id", "grant_expired")[1:] == [(late, True), (approved, False)]
    assert report["unlimited_runs"]["no_cost_limit"] == 0  # the budget bound them all
    assert picked(report["breaker_trips"], "cause") == [("max_average_steps",)]
    assert picked(report["limits"]["run_limits"], "names") == [(["agent"],), (["r"],)]
    cli("report", "--out", "r.html")
    words = Page("r.html").words
    assert "2026-11-03 09:15 omar" in words
    assert "budget hourly $1.00 in any 1h, for all runs together $2" in words
    assert "the breaker opened at 3 steps a run" in words

    earlier = cli("report", "--json", "--until", "2026-11-02").json
    assert [each["max_cost_micros"] for each in earlier["limits"]["budgets"]] == [1_000_000]
    assert (earlier["limits"]["changes"]["count"], earlier["breaker_trips"]["count"]) == (1, 0)
    later = cli("report", "--json", "--since", "2026-11-03").json
    assert later["breaker_trips"] == report["breaker_trips"]


@one_store
def test_a_trip_ends_with_its_cool_down_and_not_at_the_next_start(book, clock, cli):
    def open_minutes():
        trips = picked(cli("report", "--json").json["breaker_trips"], "at", "closed")
        time = datetime.fromisoformat
        return [end and (time(end["at"]) - time(at)).total_seconds() / 60 for at, end in trips]

    ago(clock, hours=3)
    book.set_breaker(Breaker(max_average_steps=2, min_runs=1, cool_down="15m"))
    play(book, loop)
    assert open_minutes() == [15]
    ago(clock, minutes=30)
    play(book)
    clock.advance(minutes=1)
    book.set_breaker(Breaker(max_average_steps=1, min_runs=1, cool_down="1h"))
    play(book, loop)
    assert open_minutes() == [None, 15]


@one_store
def test_a_damaged_log_fails_the_verdict_and_still_gets_a_report(book, db, cli):
    edited, headless, whole = (play(book, spend_all, BOUNDED) for _ in range(3))
    rewrite(db, edited, b'"call":2', b'"call":9', rehash=False)
    execute(db, "DELETE FROM events WHERE originator_id = ? AND originator_version = 1", headless)

    result = cli("report", "--csv")
    verdicts = {run_id: row["verdict"] for run_id, row in rows(result.out).items()}
    assert verdicts == {edited: "findings", headless: "findings", whole: "confirmed"}
    assert result.code == cli("report", "--out", "r.html").code == 1
    words = Page("r.html").words
    assert "The log fails its checks" in words and "Runs that pass the audit 1 of 3" in words
    assert cli("show", edited, "--html", "run.html").code == 1
    assert "it fails its audit" in Page("run.html").words


@one_store
def test_only_a_checkpoint_shows_a_removed_or_rewritten_run(book, db, cli):
    removed, renamed = play(book), play(book)
    cli("keygen", "key")
    cli("seal", "--key", "key", "--out", "seal.json")
    proof = "--checkpoint", "seal.json", "--key", "key.pub"
    assert "no whole run" in cli("report", "--json").out
    assert "no whole run" not in cli("report", "--json", *proof).out
    assert "is the checkpoint" in cli("report", "--out", "seal.json", *proof).err
    unlock(db)
    execute(db, "DELETE FROM events WHERE originator_id = ?", removed)
    rewrite(db, renamed, b'"agent"', b'"other"', rehash=True)

    assert cli("report", "--json").code == 0
    assert cli("report", "--out", "r.html", *proof).code == 1
    words = Page("r.html").words
    assert "Not verified against the checkpoint: 2 findings" in words and removed in words
    assert Path("key.pub").read_text().strip() in words
    assert rows(cli("report", "--csv", *proof).out)[renamed]["verdict"] == "findings"


@one_store
def test_a_long_list_keeps_its_count_and_says_how_to_get_the_rest(book, cli):
    assert cli("report", "--out", "r.html").code == 0
    assert "This ledger has no runs" in Page("r.html").words
    halts = [play(book, loop) for _ in range(3)]

    cli("report", "--out", "r.html", "--limit", "2")
    assert "Shown: 2 of 3, the latest. For all of them" in Page("r.html").words
    cli("report", "--out", "r.json", "--limit", "0")
    everything = json.loads(Path("r.json").read_text())["unreviewed_halts"]
    assert picked(everything, "run_id") == [(run_id,) for run_id in reversed(halts)]


@one_store
@pytest.mark.parametrize("command", [("report", "--out"), ("show", "last", "--html")])
def test_a_page_never_replaces_the_ledger(book, db, cli, command):
    play(book)
    os.symlink(db, "link.html")
    os.symlink(db + "-wal", "wal.html")
    os.mkdir("folder.html")
    for name, cause in (
        ("link.html", "is the ledger itself"),
        ("wal.html", "is the ledger itself"),
        ("folder.html", "no plain file"),
        ("missing/page.html", "its folder exists"),
    ):
        result = cli(*command, name)
        assert result.code == 2 and cause in result.err
    assert cli("audit").code == 0


@one_store
def test_a_report_that_fails_midway_leaves_the_old_file(book, db, cli):
    play(book)
    rewrite(db, play(book), b'"rules":2', b'"rules":99', rehash=True)
    Path("r.csv").write_text("old")

    assert "upgrade haltledger" in cli("report", "--out", "r.csv").err
    assert Path("r.csv").read_text() == "old" and not list(Path().glob(".haltledger-*"))


def test_a_wrong_choice_of_output_is_explained(haltledger):
    assert "give one of" in haltledger("report").err
    assert "give one of" in haltledger("report", "--out", "r.html", "--json").err
    assert ".html, .json or .csv" in haltledger("report", "--out", "r.pdf").err
    assert "together with --key" in haltledger("report", "--json", "--checkpoint", "seal").err
    assert "not both" in haltledger("show", "last", "--html", "r.html", "--json").err


@one_store
def test_a_sub_run_is_bound_by_its_parent_and_its_spend_counts_once(book, cli):
    play(book, lambda run: play(book, parent=run), BOUNDED)

    report = cli("report", "--json").json
    assert (report["spend"]["total"]["cost_micros"], report["unlimited_runs"]["count"]) == (200, 0)
    bounds = [row["cost_limit"] for row in rows(cli("report", "--csv").out).values()]
    assert bounds == ["own", "ancestor"]
