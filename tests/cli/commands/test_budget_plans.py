import time
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from ledger import Budget
from tests.cli.scenes import one_store
from tests.ledger.gate.shared.work import job, spend
from tests.support.ledger_reader import findings

PLAN = "budget set plan --max-cost 1 --period month --timezone Asia/Tokyo --per user"


@pytest.fixture(autouse=True)
def _within_one_month():
    """Commands read the wall clock, so the last minute of a month is waited out."""
    for zone in UTC, ZoneInfo("Asia/Tokyo"):
        while (now := datetime.now(zone)).month != (now + timedelta(minutes=1)).month:
            time.sleep(1)


def test_commands_show_periods_and_overrides(book, db, cli, clock, tmp_path):
    clock.now = datetime.now(UTC)
    job(book, 60, user="ann")
    assert "opens with what its period holds" in cli(*PLAN.split(), "--count-earlier").out
    assert cli("budget", "override", "plan", "ann", "--max-cost", "2", "--note", "paid").code == 0
    cli("budget", "override", "plan", "bob", "--blocked", "--until", "2999-01-01T00:00+01:00")

    [plan] = cli("budget", "list", "--json").json
    assert [(row["limit_micros"], row["left_micros"]) for row in plan["usage"]] == [
        (0, 0),
        (2_000_000, 1_400_000),
    ]
    page = tmp_path / "report.html"
    cli("report", "--out", str(page))
    texts = cli("budget", "list").out, cli("limits", "--at", "2998-01-01").out, page.read_text()
    for text in (" ".join(each.split()) for each in texts):
        assert "$1.00 each month (Asia/Tokyo)" in text
        assert "blocked until 2998-12-31" in text
    why = " ".join(cli("why", job(book, 141, user="ann").run_id).out.split())
    assert "this month (Asia/Tokyo), by an override" in why
    assert "$0.60 was spent before the budget was set" in why
    assert "that is blocked" in " ".join(cli("why", job(book, user="bob").run_id).out.split())

    removals = [cli("budget", "remove-override", "plan", "bob", "--json") for _ in range(2)]
    assert [each.json["changed"] for each in removals] == [True, False]
    assert findings(db) == []


def test_corrections_reach_what_a_period_opened_with_and_what_came_later(book, db, cli, clock):
    clock.now = datetime.now(UTC)

    def settled_after_reprice(output):
        words = f"reprice --model house --input 1 --output {output} --by ann --note typo --yes"
        assert cli(*words.split()).code == 0
        return [each["usage"][0]["settled_micros"] for each in cli("budget", "list", "--json").json]

    job(book, 10, user="ann")
    assert settled_after_reprice(20) == []
    with book.run("live", user="ann") as run:
        spend(run, 20)
        cli(*PLAN.split(), "--count-earlier")
        spend(run, 30)
    assert [settled_after_reprice(price) for price in (1, 1, 5)] == [[60_000], [60_000], [300_000]]
    assert findings(db) == []


def test_erasing_old_runs_ends_no_plan(book, cli, clock):
    clock.now = datetime.now(UTC) - timedelta(days=70)
    book.set_budget(Budget("plan", max_cost=1, period="month", per="user"))
    for user in "blocked", "gone":
        job(book, 5, user=user)
    book.override_budget("plan", "blocked", blocked=True)
    clock.now = datetime.now(UTC)
    job(book, 100, user="spent")

    def forgotten(*words):
        return cli("erase", *words, "--yes", "--json").json["users_forgotten"]

    assert forgotten("--older-than", "7d") == 1
    assert forgotten(*(run["id"] for run in cli("runs", "--user", "spent", "--json").json)) == 0
    assert "blocks this user" in job(book, user="blocked").detail
    assert "$1.00 settled" in job(book, 1, user="spent").detail
    assert forgotten("--user", "blocked") == 1


@one_store
def test_one_tenants_report_names_no_other_and_its_bundle_says_whom_it_names(
    book, cli, clock, tmp_path
):
    clock.now = datetime.now(UTC)
    job(book, 5, tags={"tenant": "initech"})
    book.set_budget(Budget("p", max_cost=1, period="month", per="tag:tenant"), count_earlier=True)
    book.override_budget("p", "globex", blocked=True, note="unpaid")
    book.override_budget("p", "acme", max_cost=2, note="upgraded")
    job(book, 5, tags={"tenant": "acme"})

    def notes(*filters):
        cli("report", *filters, "--out", "report.json")
        text = (tmp_path / "report.json").read_text()
        return [text.count(word) for word in ("upgraded", "unpaid", "globex")]

    assert notes() == [2, 2, 3]
    assert notes("--tag", "tenant=acme") == [2, 0, 0]
    export = "export", "--tag", "tenant=acme", "--out", "acme.jsonl"
    assert cli(*export, "--json").json["other_budget_keys"] == ["globex", "initech"]
    assert "tag values: globex, initech" in cli(*export).words
