"""What a report, and `limits --at`, file under which date."""

from datetime import UTC, datetime

import pytest

from cli.pages.money import cents, total_cents
from cli.pages.reasons import reason_words
from ledger import Breaker, Budget, Limits
from ledger.report.limit_periods import LimitPeriods
from projections.events import RunStarted
from projections.reasons import ENDINGS
from tests.cli.commands.test_report import picked
from tests.cli.operating import ago, refunder
from tests.cli.parsed_page import Page
from tests.cli.scenes import ask, loop, one_store, play, rewrite


def on(clock, month, day=1, hour=0):
    clock.now = datetime(2025, month, day, hour, tzinfo=UTC)


def report(cli, period, *more):
    return cli("report", "--json", "--since", period, "--until", period, *more).json


def test_an_act_is_filed_under_its_own_date(book, db, clock, cli):
    ago(clock, days=100)
    erased, held = play(book), play(book, loop)
    waiting = refunder(book).run("r", "go", Limits(approval_ttl="400d")).run_id
    cli(
        "reprice",
        "--model",
        "house",
        "--input",
        "2",
        "--output",
        "10",
        "--by",
        "pat",
        "--note",
        "n",
        "--yes",
    )
    cli("erase", erased, "--yes", "--by", "omar")
    cli("review", held, "--by", "dana")
    cli("hold", held, "--by", "kim", "--reason", "case 7")
    cli("hold", held, "--release", "--by", "lee")
    cli("cancel", waiting, "--by", "max")

    now, then = (cli("report", "--json", side, "7d").json for side in ("--since", "--until"))
    assert [now["verdict"][n] for n in ("runs", "other_runs")] == [0, 3]
    assert picked(now["erasures"], "run_id", "by") == [(erased, "omar")]
    assert picked(now["reviews"], "run_id", "by") == [(held, "dana")]
    assert picked(now["holds"], "act", "matter") == [("released", "case 7"), ("held", "case 7")]
    assert picked(now["cancellations"], "run_id", "by") == [(waiting, "max")]
    assert now["corrections"]["count"] == 2
    lists = "erasures", "reviews", "holds", "cancellations", "corrections"
    assert [then[name]["count"] for name in lists] == [0] * 5
    assert then["approvals"]["decisions"] == {"waiting": 1}

    assert "no verdict" in cli("report", "--since", "7d", "--out", "r.html").words
    page = Page("r.html")
    assert "removed from 1 run in this period" in page.words and "verdict good" not in page.source
    assert not cli("report", "--json", "--since", "7d", "--name", "r").json["erasures"]["count"]
    rewrite(db, f"custody:{erased}", b"omar", b"olaf", rehash=False)
    assert cli("report", "--json", "--since", "7d").code == 1


@one_store
def test_an_approval_counts_where_it_was_decided_or_ran_out(book, clock, cli):
    on(clock, 6, 30)
    driver, limits = refunder(book, "PRIVATE"), Limits(approval_ttl="2d", grant_ttl="40d")
    approved, noticed, _ = (driver.run("r", "go", limits).run_id for _ in range(3))
    on(clock, 7)
    book.approve(approved, by="dana")
    on(clock, 9)
    driver.resume(noticed)

    months = [report(cli, f"2025-0{month}")["approvals"] for month in (6, 7, 8, 9)]
    decisions = [{"waiting": 3}, {"expired": 2, "approved": 1}, {}, {}]
    assert [each["decisions"] for each in months] == decisions
    assert picked(months[1], "waited_ms", "grant_expired") == [(1728e5, False)] * 2 + [
        (864e5, False)
    ]
    assert picked(months[2], "run_id", "grant_expired") == [(approved, True)]
    for flags, is_shown in ((), False), (("--arguments",), True):
        cli("report", "--out", "r.html", *flags)
        words = Page("r.html").words
        assert "refund changes another system" in words and ("PRIVATE" in words) == is_shown


@one_store
def test_limits_that_came_back_are_three_periods_and_each_can_be_asked_for(book, clock, cli):
    for month, steps in (7, 30), (8, 40), (9, 30):
        on(clock, month)
        book.set_budget(Budget("all", max_cost=steps, window="1h"), by="dana")
        for day in 1, 20:
            on(clock, month, day)
            play(book, limits=Limits(max_steps=steps))
            play(book, limits=Limits(max_steps=30), name="steady")
    book.set_breaker(Breaker(max_average_steps=2, min_runs=1, cool_down="15d"))
    clock.advance(hours=1)
    play(book, loop, Limits(max_steps=30))

    periods = cli("report", "--json").json["limits"]["run_limits"]["rows"]
    spans = [(p["first_at"][5:10], p["last_at"][5:10]) for p in periods if p["names"] == ["agent"]]
    assert spans == [("09-01", "09-20"), ("08-01", "08-20"), ("07-01", "07-20")]
    assert not any(each["side_by_side"] for each in periods)

    def at(date):
        then = cli("limits", "--at", date, "--json").json
        budgets = [each["max_cost_micros"] // 10**6 for each in then["budgets"]]
        steps = [each["limits"]["max_steps"] for each in then["run_limits"]]
        return steps, budgets, then["breaker"] and then["breaker"]["state"]

    assert at("2025-06") == ([], [], None)
    assert at("2025-07-31") == ([30, 30], [30], None)
    assert at("2025-08-01T00:00Z") == at("2025-08") == ([40, 30], [40], None)
    assert at("2025-09") == ([30, 30], [30], "open")
    assert at("2025-10")[2] == "closed"
    assert [report(cli, f"2025-{m}")["breaker_trips"]["count"] for m in (10, 11)] == [1, 0]
    words = cli("limits", "agent", "--at", "2025-08").words
    assert "max_steps=40" in words and "steady" not in words and "set by dana" in words


@pytest.mark.parametrize(
    ("history", "expected", "latest"),
    [
        ("1" * 900 + "2" + "1" * 900, [(1, 900, False), (2, 1, False), (1, 900, False)], [1]),
        ("112" * 900, [(2, 900, True), (1, 1800, True)], [1, 2]),
        ("12" * 300 + "2" * 300, [(2, 600, True), (1, 300, True)], [2]),
        ("12" * 300 + "2" * 300 + "12" * 9, [(2, 609, True), (1, 9, True), (1, 300, True)], [2, 1]),
    ],
    ids=["brief", "side by side", "rolled out", "twice"],
)
def test_sets_in_use_side_by_side_stay_one_period_each(clock, history, expected, latest):
    periods = LimitPeriods(25)
    for number, steps in enumerate(history):
        clock.advance(minutes=1)
        limits = Limits(max_steps=int(steps))
        periods.add(str(number), RunStarted(at=clock(), name="a", limits=limits, rules=2, owner=""))
    rows = picked(periods.section, "limits", "runs", "side_by_side")
    assert [(limits.max_steps, *rest) for limits, *rest in rows] == expected
    assert [row["limits"].max_steps for row in periods.latest()] == latest


@one_store
def test_spend_is_split_by_local_day_route_model_and_tag(book, clock, cli):
    on(clock, 7, 1, 23)
    play(book, lambda run: [ask(run), ask(run)], tags={"team": "red"}, route="deep")
    on(clock, 7, 2, 1)
    play(book, tags={"team": "blue"})
    play(book, lambda run: ask(run, "unknown-model"))

    spend = cli("report", "--json", "--timezone", "Asia/Kolkata", "--limit", "2").json["spend"]
    assert picked(spend["by_day"], "day", "calls") == [("2025-07-02", 4)]
    assert cli("report", "--json").json["spend"]["by_day"]["count"] == 2
    assert picked(spend["by_route"], "value", "reported_micros") == [("deep", 400), (None, 200)]
    models = picked(spend["by_model"], "value", "cost_micros")
    assert models == [("house", 600), ("unknown-model", None)]
    team = spend["by_tag"]["team"]
    assert picked(team, "value", "cost_micros") == [("red", 400), ("blue", 200)]
    assert team["others"]["unpriced_calls"] == 1


def test_amounts_are_in_cents_and_reasons_in_words():
    amounts = [cents(micros) for micros in (0, 1, 9_999, 14_999, 1_234_565_000)]
    assert amounts == ["$0.00", "$0.000001", "$0.009999", "$0.01", "$1,234.57"]
    floor = {
        "cost_micros": None,
        "reported_micros": 19_999,
        "estimated_micros": 0,
        "held_micros": 0,
    }
    assert total_cents(floor) == "at least $0.01"
    assert [reason for reason in ENDINGS if reason_words(reason) == reason] == []
