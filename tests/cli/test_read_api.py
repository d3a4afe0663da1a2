import asyncio
import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime, timedelta

import pytest
from pydantic_core import to_jsonable_python

from ledger import (
    Budget,
    Call,
    Complete,
    Driver,
    Halted,
    Ledger,
    LedgerError,
    Limits,
    Price,
    Usage,
    tool,
)

PRICES = {"m": Price(input="1", output="1")}


def spend(book, user="ann", limits=None, **options):
    run = book.run("chat", limits, user=user, **options)
    with suppress(Halted), run:
        with run.model_call("m", "hi", max_output_tokens=100, input_tokens=100) as call:
            call.record("hello", usage=Usage(input=100, output=50))
    return run.id


@tool(effect="remote_mutation")
def refund(order: str):
    return "refunded"


def refunder(turn):
    return Complete("done") if turn.steps else Call("refund", {"order": "A1"})


def test_each_method_agrees_with_its_command(db, haltledger):
    with Ledger(db, prices=PRICES) as book:
        book.set_budget(Budget("daily", window="1d", max_cost="1", per="user"))
        spent = spend(book, tags={"tenant": "acme"})
        halted = spend(book, "bob", Limits(max_cost="0.0001"))
        Driver(book, refunder, [refund]).run("refund", "A1")

        for answer, words in (
            (book.runs(), "runs"),
            (book.runs(user=["ann", "bob"], sort="cost"), "runs --user ann --user bob --sort cost"),
            (book.cost(["user", "tag:tenant"]), "cost --by user,tag:tenant"),
            (book.budgets(), "budget list"),
            (book.approvals(), "approvals"),
            (book.why(halted)["halt"]["detail"], f"why {halted}"),
        ):
            printed = json.loads(haltledger("--db", db, *words.split(), "--json").out)
            printed = printed["halt"]["detail"] if words.startswith("why") else printed
            assert answer and to_jsonable_python(answer) == printed
        assert [run["id"] for run in book.runs(tags={"tenant": None}, since="1h")] == [spent]
        assert book.cost()["total"]["cost_micros"] == 150


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"usr": "ann"}, "is no filter"),
        ({"user": None}, "leave it out"),
        ({"user": []}, "leave it out"),
        ({"status": "haltd"}, "halted"),
        ({"since": datetime.fromisoformat("2026-01-01")}, "no time zone"),
        ({"since": "1h", "until": "2h"}, "swap them"),
        ({"timezone": "Mars"}, "no time zone"),
        ({"limit": 0}, "None for all"),
        ({"sort": "price"}, "way to sort"),
    ],
)
def test_a_mistaken_filter_is_refused(given, cause):
    with Ledger(":memory:") as book, pytest.raises((TypeError, ValueError), match=cause):
        book.runs(**given)


def test_reading_follows_the_ledgers_clock(clock):
    with Ledger(":memory:", clock=clock) as book:
        Driver(book, refunder, [refund]).run("refund", "A1", Limits(approval_ttl="1h"))
        assert [run["status"] for run in book.runs(since=timedelta(hours=1))] == ["waiting"]
        clock.advance(hours=2)
        assert book.runs(since="1h") == []
        assert len(book.runs(status="expired")) == 1
        assert book.approvals()[0]["expired"]


@pytest.mark.parametrize("year", [2001, 2101])
def test_every_answer_agrees_on_whether_an_approval_has_expired(year):
    now = datetime.fromisoformat(f"{year}-01-01T00:00Z")

    def statuses():
        [group] = book.cost(by="status")["groups"]
        return {book.runs()[0]["status"], book.why("last")["status"], group["status"]}

    def pay_then_refund(turn):
        with turn.model_call("m", "hi", input_tokens=1, max_output_tokens=1) as call:
            call.record("ok", usage=Usage(input=1, output=1))
        return refunder(turn)

    with Ledger(":memory:", clock=lambda: now) as book:
        Driver(book, pay_then_refund, [refund]).run("refund", "A1", Limits(approval_ttl="1h"))
        assert statuses() == {"waiting"}
        now += timedelta(hours=2)
        assert statuses() == {"expired"}


def test_a_ledger_in_memory_is_whole_private_and_makes_no_file():
    with Ledger(":memory:", prices=PRICES) as book, Ledger(":memory:") as other:
        book.set_budget(Budget("few", window="1h", max_runs=5, per="user"))
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda _: spend(book), range(8)))
        assert len(book.runs(status="halted")) == 3
        assert book.cost()["total"]["cost_micros"] == 750

        driver = Driver(book, refunder, [refund])
        run_id = asyncio.run(driver.arun("refund", "A1")).run_id
        book.approve(run_id, by="ann", digest=book.approvals()[0]["digest"])
        assert driver.resume(run_id).status == "completed"
        assert book.replay(run_id, driver).same
        assert other.runs() == other.budgets() == []
    assert os.listdir() == []
    with pytest.raises(LedgerError, match="closed"):
        book.runs()


def test_no_setting_makes_a_ledger_forget(monkeypatch):
    monkeypatch.setenv("HALTLEDGER_DB", ":memory:")
    with pytest.raises(LedgerError, match="must outlast its process"):
        Ledger()


def test_an_id_or_a_time_that_cannot_be_stored_gets_a_clear_error(db):
    with Ledger(db, prices=PRICES) as book:
        spend(book)
        for ask in (book.why, book.approvals):
            for run_id in ("\ud800", "a\0"):
                with pytest.raises(LedgerError, match="there is no run"):
                    ask(run_id)
        for ask in (book.runs, book.cost):
            for when in (timedelta.max, timedelta.min, datetime.fromisoformat("0001-01-01T00+01")):
                with pytest.raises(ValueError, match="since is outside the years"):
                    ask(since=when)
        assert book.runs(name="\ud800", user="\ud800", tags={"\ud800": "\ud800"}) == []
        assert len(book.cost("tag:\ud800")["groups"]) == 1
