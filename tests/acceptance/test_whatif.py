"""What-if is right if it foretells what the gate then really does."""

from collections import Counter
from contextlib import ExitStack, suppress
from random import Random

import pytest

from ledger import Budget, Halted, Ledger, Limits, Usage
from ledger.gate.operations import cancel
from ledger.queries.whatif import try_run
from tests.conftest import PRICES
from tests.ledger.driver.scene import refunding
from tests.ledger.gate.shared.work import job
from tests.support.ledger_reader import events_of, rows

LOOSE = {"max_consecutive_tool_failures": 99, "loop_threshold": 99}
TIGHTER = {
    "max_steps": [2, 4],
    "max_consecutive_tool_failures": [1, 2],
    "loop_threshold": [2, 3],
    "cycle_threshold": [2],
    "max_active_time": [2, 5],
    "max_elapsed_time": [3, 8],
    "max_model_calls": [2, 5],
    "max_total_tokens": [60, 120],
    "max_cost": ["0.00033", "0.00066"],
    "max_tool_calls": [2, 6],
    "tools": [{"a": {"max_calls": 2}}, {"a": {"loop_threshold": 2}}],
}


@pytest.fixture
def book(sqlite_db, clock):
    with Ledger(sqlite_db, prices=PRICES, clock=clock) as opened:
        yield opened


def what_if(db, run_id, changes):
    started, *events = events_of(db, run_id)
    return try_run([changes], started, events).results[0]


def call_models(run, dice, clock):
    """Side by side. Those that were admitted end alike, whether or not a later one is refused."""
    outcomes = dice.choices(["answered"] * 3 + ["silent", "refused"], k=dice.randint(1, 3))
    with ExitStack() as in_flight:
        for outcome in outcomes:
            usage = Usage(input=dice.choice([0, 10, 30]), output=dice.choice([0, 10]))
            call = run.model_call("house", {}, max_output_tokens=10, input_tokens=10)
            in_flight.enter_context(call)
            if outcome == "answered":
                in_flight.callback(call.record, "reply", usage)
            elif outcome == "refused":
                in_flight.callback(call.failed, "429")
        clock.advance(seconds=dice.choice([0, 1, 1, -1]))


def use_tools(run, dice, clock):
    names = dice.choice(["", "a", "a", "aa", "ab", "abab"])
    calls = [run.tool_call(name).__enter__() for name in names]
    clock.advance(seconds=dice.choice([0, 1]))
    for call in dice.sample(calls, len(calls)):
        (call.failed if dice.random() < 0.2 else call.record)(dice.choice("xxxxy"))


def play(book, clock, seed, limits):
    dice = Random(seed)
    with suppress(Halted, ZeroDivisionError), book.run("script", Limits(**limits)) as run:
        for _ in range(dice.randint(2, 6)):
            with run.step():
                call_models(run, dice, clock)
                use_tools(run, dice, clock)
            clock.advance(seconds=dice.choice([0, 1]))
        if dice.random() < 0.3:
            raise ZeroDivisionError
    return run.id


def figures(db, run_id):
    columns = "status, reason, steps, input_tokens + output_tokens, cost_micros"
    return rows(db, f"SELECT {columns} FROM runs WHERE id = ?", run_id)[0]


def test_for_tighter_limits_it_agrees_with_running_the_script_under_them(book, sqlite_db, clock):
    seen = Counter()
    for seed in range(30):
        dice, recorded = Random(-seed), play(book, clock, seed, LOOSE)
        status, old_reason, *before = figures(sqlite_db, recorded)
        for _ in range(4):
            fields = dice.sample(list(TIGHTER), dice.randint(1, 2))
            changes = {field: dice.choice(TIGHTER[field]) for field in fields}
            really = play(book, clock, seed, LOOSE | changes)
            new_status, reason, *after = figures(sqlite_db, really)

            foretold = what_if(sqlite_db, recorded, Limits(**changes))

            verdict = "halts" if new_status == "halted" else "same"
            saved = [old - new for old, new in zip(before, after, strict=True)]
            assert foretold[:7] == (verdict, reason, after[0], *saved, status == "completed"), seed
            assert verdict == "halts" or reason == old_reason
            assert what_if(sqlite_db, really, Limits(**changes))[:3] == ("same", reason, after[0])
            seen[reason] += 1
    assert len(seen) == 11  # nine reasons to halt, a failure and a success


def family(book, limits):
    with suppress(Halted), book.run("parent", limits) as parent:
        with suppress(Halted), book.run("child", parent=parent) as child:
            for _ in range(3):
                with child.model_call("house", {}, max_output_tokens=10, input_tokens=10):
                    pass
    return parent.id, child.id


def test_under_its_own_limits_every_kind_of_run_is_the_same(book, sqlite_db, clock):
    driver = refunding(book, [])
    ttls = Limits(approval_ttl="1h", grant_ttl="1h")
    approved, rejected, expired, _waiting = (driver.run("d", "go", ttls).run_id for _ in range(4))
    book.approve(approved, by="ann")
    driver.resume(approved)
    book.reject(rejected, by="ann")
    clock.advance(hours=2)
    driver.resume(expired)
    family(book, Limits(max_model_calls=2))
    family(book, Limits(max_cost=1))
    with suppress(Halted), book.run("parent") as parent:
        with book.run("orphan", Limits(max_steps=1), parent=parent) as child:
            child.step().__enter__()
            parent._writer.commit(lambda draft: cancel(draft, "ann", None))
            child.step().__enter__()  # its own limit is due too
    book.set_budget(Budget("all", max_cost="0.50", max_runs=2, window="1h"))
    for _ in range(3):
        job(book, 40)

    recorded = dict(rows(sqlite_db, "SELECT id, reason FROM runs"))
    for run_id, reason in recorded.items():
        assert what_if(sqlite_db, run_id, Limits())[:2] == ("same", reason)
    assert set(recorded.values()) == {
        *(None, "approval_rejected", "approval_expired", "operator_cancelled"),
        *("limit_model_calls", "limit_shared_cost", "limit_shared_runs"),
    }


def test_a_limit_that_a_family_shares_leaves_the_record_no_guide(book, sqlite_db):
    parent, child = family(book, Limits(max_model_calls=2))

    assert "sub-run" in what_if(sqlite_db, parent, Limits(max_model_calls=1)).detail
    assert what_if(sqlite_db, child, Limits(max_model_calls=5)).verdict == "unknown"
    assert what_if(sqlite_db, child, Limits(max_steps=9)).verdict == "same"
