from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

from ledger import Budget, Halted, Ledger, LedgerError, Usage
from ledger.gate import binder, operations
from ledger.gate.call_results import ToolReturn
from ledger.gate.handle import writer_of
from ledger.log.json_value import to_json
from projections.shared import definitions, periods
from tests.conftest import PRICES
from tests.ledger.gate.shared.work import holding, job, spend
from tests.support.ledger_reader import events_of, findings, types_of

MONTHLY = Budget("plan", max_cost="1", period="month", timezone="Europe/Berlin", per="user")
DECEMBER = datetime(2026, 11, 30, 23, tzinfo=UTC)


@pytest.fixture
def both(db, clock):
    """A worker's ledger and an operator's, on each store."""
    with Ledger(db, prices=PRICES, clock=clock) as worker, Ledger(db, clock=clock) as operator:
        yield worker, operator
    assert findings(db) == []


@pytest.mark.parametrize(
    ("period", "zone", "at", "starts", "hours"),
    [
        ("day", "Europe/Berlin", "2026-03-29T12:00Z", "2026-03-28T23:00Z", 23),
        ("day", "Europe/Berlin", "2026-10-25T22:59Z", "2026-10-24T22:00Z", 25),
        ("day", "America/Santiago", "2026-09-06T04:00Z", "2026-09-06T04:00Z", 23),  # no midnight
        ("day", "America/Havana", "2026-11-01T05:30Z", "2026-11-01T04:00Z", 25),  # two of them
        ("week", "America/New_York", "2026-11-02T04:59Z", "2026-10-26T04:00Z", 169),
        ("month", None, "2028-02-29T23:59Z", "2028-02-01T00:00Z", 29 * 24),
        ("month", "Asia/Kolkata", "2026-12-31T18:30Z", "2026-12-31T18:30Z", 31 * 24),
    ],
)
def test_a_period_runs_from_local_midnight(period, zone, at, starts, hours):
    span = periods.span_at(period, zone, datetime.fromisoformat(at))
    assert span.starts == datetime.fromisoformat(starts)
    assert span.ends - span.starts == timedelta(hours=hours)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"window": "1h", "period": "day"},
        {"window": "1h", "timezone": "UTC"},
        {"period": "year"},
        {"period": "day", "timezone": "Europe/Berlim"},
        {"period": "day", "timezone": "../etc"},
        {"period": "day", "require_key": True},
    ],
)
def test_a_budget_that_makes_no_sense_is_refused(fields):
    with pytest.raises(ValueError, match=r"period|zone|per"):
        Budget("b", max_cost=1, **fields)


def test_a_live_run_gets_a_new_month_at_local_midnight(both, clock):
    book, _ = both
    book.set_budget(MONTHLY)
    clock.now = DECEMBER - timedelta(microseconds=1)
    with book.run("long", user="ann") as run:
        spend(run, 100)
        assert job(book, 1, user="ann").detail.endswith(
            "in this month (Europe/Berlin); there is room again at 2026-11-30 23:00:00 UTC"
        )
        clock.now = DECEMBER
        spend(run, 100)
    assert job(book, 1, user="ann").detail.startswith("$1.00 settled")


@pytest.mark.parametrize("key", [None, "chat"])
def test_a_call_in_flight_at_midnight_holds_money_in_the_new_period(lite, clock, key):
    lite.set_budget(MONTHLY)
    clock.now = DECEMBER - timedelta(seconds=1)
    with lite.run("late", user="ann") as run, holding(run, 80) as call:
        clock.advance(seconds=2)
        halt = job(lite, 30, user="ann", key=key)
        call.record("ok", Usage(input=0, output=10_000))
    assert halt.retryable
    assert "room again" not in halt.detail
    assert job(lite, 90, user="ann") is None
    assert not job(lite, 1, user="ann", key=key).retryable


def test_each_change_binds_a_live_run_at_its_next_call(both, db):
    book, operator = both

    def work(run):
        spend(run, 500)
        operator.set_budget(MONTHLY)
        spend(run, 100)
        operator.override_budget("plan", "ann", max_cost=3)
        spend(run, 200)
        operator.remove_budget("plan")
        spend(run, 500)
        operator.set_budget(Budget("all", max_cost=100, window="1d"))
        spend(run, 60)
        operator.set_budget(Budget("all", max_cost=1, window="1d"))
        spend(run, 41)

    with pytest.raises(Halted, match=r"\$0.60 settled.*is \$1.00") as halt:
        with book.run("long", user="ann") as run:
            work(run)
    assert types_of(db, halt.value.run_id).count("budgets.bound") == 5


def test_a_new_budget_binds_a_sub_run_by_its_grandparents_key(lite):
    with lite.run("top", route="vip") as top, lite.run("mid", parent=top) as mid:
        with lite.run("low", parent=mid) as low:
            lite.set_budget(Budget("each", max_cost=1, period="day", per="route"))
            spend(low, 70)
        assert job(lite, 31, parent=mid).reason == "limit_shared_cost"


def test_an_override_is_for_one_user_until_it_ends(lite, sqlite_db, clock):
    lite.set_budget(MONTHLY)
    lite.override_budget("plan", "ann@example.com", max_cost=3, until=clock.now + timedelta(1))
    assert job(lite, 200, user="bob")
    with lite.run("long", user="ann@example.com") as run:
        spend(run, 200)
        clock.advance(days=1)
        assert job(lite, 1, parent=run).detail.count("max_cost is $1.00") == 1
    assert "ann@" not in repr(events_of(sqlite_db, "admin:limits"))


def test_an_overrides_note_does_not_keep_the_users_id_from_erasure(lite, sqlite_db):
    lite.set_budget(MONTHLY)
    lite.override_budget("plan", "u-17", max_cost=3, by="u-17", note="U-17 paid, ticket u-171")
    lite.remove_override("plan", "u-17", by="kim", note="u-17 left")

    assert [(event.by, event.note) for event in events_of(sqlite_db, "admin:limits")[1:]] == [
        ("[user]", "[user] paid, ticket u-171"),
        ("kim", "[user] left"),
    ]


def test_a_blocked_key_is_allowed_nothing_until_its_override_is_removed(lite):
    lite.set_budget(Budget("each", max_runs=9, window="1d", per="tag:tenant"))
    with lite.run("live", tags={"tenant": "acme"}) as run:
        lite.override_budget("each", "acme", blocked=True)
        assert "blocks this tag tenant" in job(lite, parent=run).detail
    assert job(lite, tags={"tenant": "other"}) is None
    lite.remove_override("each", "acme")
    assert job(lite, 1, tags={"tenant": "acme"}) is None


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"max_cost": 0},
        {"max_cost": 1, "blocked": True},
        {"max_runs": 1},
        {"blocked": True, "until": datetime(2020, 1, 1, tzinfo=UTC)},
    ],
)
def test_an_override_that_would_do_nothing_is_refused(lite, fields):
    lite.set_budget(MONTHLY)
    with pytest.raises((ValueError, LedgerError), match=r"blocked|no max_runs|future"):
        lite.override_budget("plan", "ann", **fields)


def test_start_up_code_does_not_undo_an_operators_change(lite):
    lite.set_budget(Budget("plan", max_cost=5, period="month"), if_missing=True)
    lite.set_budget(MONTHLY, if_missing=True)
    assert job(lite, 500, user="ann") is None


@pytest.mark.parametrize("is_set_late", [False, True])
@pytest.mark.parametrize(("returns", "settled"), [(False, "$0.00"), (True, "$0.25")])
def test_a_tool_that_timed_out_counts_from_its_start_or_its_return(
    sqlite_db, clock, is_set_late, returns, settled
):
    def time_out(draft):
        operations.finish_tool(draft, 1, to_json(None), ToolReturn.failure("late"), overdue=True)

    prices = {"prices": PRICES, "tool_prices": {"search": "0.25"}}
    with Ledger(sqlite_db, clock=clock, **prices) as book, ExitStack() as later:
        if not is_set_late:
            book.set_budget(MONTHLY)
        run = later.enter_context(book.run("job", user="ann"))
        tool = later.enter_context(run.tool_call("search"))
        clock.now = clock.now if returns else DECEMBER
        writer_of(run).commit(time_out)
        clock.now = DECEMBER
        if returns:
            tool.record("found")
        book.set_budget(MONTHLY, count_earlier=is_set_late)

        assert job(book, 101, user="ann").detail.startswith(f"{settled} settled + $0.00 held")


def test_a_budget_opens_with_what_its_period_holds(both, clock):
    book, operator = both
    job(book, 500, user="ann")
    clock.now = DECEMBER
    job(book, 40, user="ann")
    with book.run("live", user="ann") as run, holding(run, 50) as call:
        operator.set_budget(MONTHLY, count_earlier=True)
        operator.set_budget(Budget("runs", max_runs=4, period="day"), count_earlier=True)
        call.record("ok", Usage(input=0, output=20_000))
    assert job(book, 41, user="ann").detail.startswith("$0.60 settled + $0.00 held")
    assert job(book, 100, user="bob") is None
    assert job(book).reason == "limit_shared_runs"
    clock.advance(days=31)
    assert job(book, 100, user="ann") is None


def test_a_budget_for_one_tag_value_binds_only_that_one(lite):
    lite.set_budget(Budget("acme", max_runs=1, window="1d", per="tag:tenant=acme"))
    halts = [job(lite, tags={"tenant": name}) for name in ("acme", "other", "other", "acme")]
    assert [bool(halt) for halt in halts] == [False, False, False, True]


def test_a_run_without_the_required_key_is_refused(lite):
    lite.set_budget(Budget("each", max_cost=1, period="day", per="user", require_key=True))
    assert "requires every run to have a user" in job(lite).detail
    assert job(lite, 1, user="ann") is None


@pytest.mark.parametrize(("hours", "kinds"), [(1, set()), (5, {"wrong_binding"})])
def test_the_audit_allows_only_for_other_time_zone_data(
    sqlite_db, clock, monkeypatch, hours, kinds
):
    real, off = periods.span_at, timedelta(hours=hours)

    def shifted(*arguments):
        span = real(*arguments)
        return periods.Span(starts=span.starts + off, ends=span.ends + off)

    with Ledger(sqlite_db, prices=PRICES, clock=clock) as book, monkeypatch.context() as patch:
        patch.setattr(periods, "span_at", shifted)
        book.set_budget(MONTHLY)
        job(book, 100, user="ann")
        assert job(book, 1, user="ann")
    assert {finding.kind for finding in findings(sqlite_db)} == kinds


def test_the_audit_finds_a_run_that_gave_itself_a_higher_limit(sqlite_db, clock, monkeypatch):
    with Ledger(sqlite_db, prices=PRICES, clock=clock) as book, monkeypatch.context() as patch:
        book.set_budget(MONTHLY)
        with book.run("cheat", user="ann") as run:
            raised = {"max_cost": Decimal(9)}
            for module in binder, definitions:
                patch.setattr(module, "dated", lambda b, at: b.model_copy(update=raised))
            spend(run, 500)
    assert [finding.kind for finding in findings(sqlite_db)] == ["wrong_binding"]


def test_a_conversation_meets_the_budgets_of_each_turn(both, clock):
    book, operator = both
    operator.set_budget(MONTHLY)

    def turn(cents):
        return job(book, cents, key="chat", user="ann")

    operator.override_budget("plan", "ann", blocked=True)
    assert "blocks this user" in turn(0).detail
    operator.remove_override("plan", "ann")
    assert turn(100) is None
    assert "$1.00 settled" in turn(1).detail
    clock.now = DECEMBER
    assert turn(100) is None
    operator.override_budget("plan", "ann", blocked=True)
    assert "blocks this user" in turn(0).detail
    operator.override_budget("plan", "ann", max_cost=2)
    assert turn(100) is None


def test_a_budget_that_only_observes_blocks_nobody(lite, sqlite_db):
    lite.set_budget(Budget("each", max_cost=1, period="day", per="user", enforce=False))
    lite.override_budget("each", "ann", blocked=True)
    with lite.run("job", user="ann") as run:
        spend(run, 200)
    assert "limit.observed" in types_of(sqlite_db, run.id)


def test_a_new_period_or_limit_keeps_what_the_budget_opened_with(both, clock):
    book, operator = both
    clock.now = DECEMBER + timedelta(hours=12)
    job(book, 30, user="ann")
    clock.advance(days=1)
    job(book, 40, user="ann")
    operator.set_budget(Budget("plan", max_runs=9, period="day", per="user"), count_earlier=True)
    operator.override_budget("plan", "bob", blocked=True)
    operator.set_budget(Budget("plan", max_cost=1, period="day", per="user"))
    with book.run("live", user="ann") as run:
        spend(run, 5)
        assert job(book, 99, user="ann").detail.startswith("$0.45 settled")
        operator.set_budget(MONTHLY)
        spend(run, 5)
    assert job(book, 99, user="ann").detail.startswith("$0.80 settled")
    assert "blocks this user" in job(book, user="bob").detail


def test_paid_tools_count_in_the_period_in_which_they_end(db, clock):
    with Ledger(db, prices=PRICES, tool_prices={"search": "0.30"}, clock=clock) as book:
        clock.now = DECEMBER - timedelta(seconds=1)
        with book.run("late", user="ann") as run:
            with run.tool_call("search", {"q": 1}) as call:
                call.record("found", cost="0.20")
            book.set_budget(MONTHLY, count_earlier=True)
            with run.tool_call("search", {"q": 2}) as call:
                assert job(book, 99, user="ann").detail.startswith("$0.20 settled + $0.30 held")
                clock.now = DECEMBER
                assert job(book, 99, user="ann").detail.startswith("$0.00 settled + $0.30 held")
                call.record("found")
        assert job(book, 99, user="ann").detail.startswith("$0.30 settled + $0.00 held")
    assert findings(db) == []


@pytest.mark.parametrize("tenant", [None, ""])
def test_an_empty_tag_is_no_key(lite, tenant):
    lite.set_budget(Budget("each", max_cost=1, period="day", per="tag:tenant", require_key=True))
    assert "requires every run to have a tag" in job(lite, tags={"tenant": tenant}).detail


@pytest.mark.parametrize("per", ["tag:tenant = acme", "tag:tenant=", "tag:=acme"])
def test_a_mistyped_tag_value_is_refused(lite, per):
    with pytest.raises(LedgerError, match="tag:KEY=VALUE"):
        lite.set_budget(Budget("one", max_cost=1, period="day", per=per))


def test_an_empty_user_is_no_key_but_shares_a_budget_that_requires_none(lite):
    lite.set_budget(Budget("each", max_runs=1, period="day", per="user"))
    assert job(lite, user="") is None
    assert job(lite, user="").reason == "limit_shared_runs"
    lite.set_budget(Budget("each", max_cost=1, period="day", per="user", require_key=True))
    assert "requires every run to have a user" in job(lite, user="").detail
