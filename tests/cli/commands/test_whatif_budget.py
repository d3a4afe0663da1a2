import random
from contextlib import suppress
from contextvars import Context
from datetime import datetime, timedelta

import pytest

from ledger import Budget, Halted, Ledger, Limits, Usage
from tests.cli.scenes import one_store
from tests.conftest import PRICES
from tests.ledger.gate.shared.work import holding, job, spend
from tests.support.clock import Clock


def history(book, clock, seed):
    """Interleaved runs, turns, sub-runs and paid tools. Returns the spend and first refusals."""
    spent, refused, dice = [], {}, random.Random(seed)

    def call(run, cents):
        with holding(run, cents + 1) as held:
            yield
            held.record("ok", Usage(input=0, output=cents * 1_000))
        spent.append(cents * 10_000)

    def worker(name, who, key, costs):
        for turn in (costs[:2], costs[2:]) if key else (costs,):
            try:
                with book.run(name, user=who, route=who, tags={"t": who}, key=key) as run:
                    for cents in turn:
                        yield
                        if cents == 4:
                            with book.run("sub", parent=run) as sub:
                                yield from call(sub, cents)
                        elif cents == 1:
                            with run.tool_call("search", {"n": len(spent)}) as tool:
                                tool.record("found")
                            spent.append(10_000)
                        else:
                            yield from call(run, cents)
            except Halted:
                refused.setdefault(name, clock.now)
            if key:
                yield "wait"  # the next turn has its own time, whenever this one ended

    began, plan = clock.now, []
    for number in range(12):
        costs = [dice.randint(1, 4) for _ in range(4)]
        key = "chat" if number % 3 == 0 else None
        steps = worker(f"run{number}", dice.choice("ab"), key, costs)
        start = dice.uniform(0, 40)
        hours = sorted(start + dice.uniform(0, 6) for _ in range(10))
        later = sorted(start + 9 + dice.uniform(0, 6) for _ in range(10))
        context, waiting = Context(), []
        plan += [(hour, steps, context, waiting, hour in later) for hour in hours + later]
    for hour, steps, context, waiting, is_later in sorted(plan, key=lambda slot: slot[0]):
        clock.now = began + timedelta(hours=hour)
        if is_later or not waiting:
            waiting += filter(None, [context.run(next, steps, None)])
    return sum(spent), refused


@pytest.mark.parametrize(
    "fields",
    [
        {"max_cost": "0.15", "window": "8h"},
        {"max_cost": "0.12", "period": "day", "timezone": "Asia/Tokyo", "per": "user"},
        {"max_cost": "0.2", "max_runs": "2", "window": "12h", "per": "route"},
        {"max_cost": "0.15", "period": "week", "per": "tag:t=a"},
    ],
)
def test_it_agrees_with_really_running_under_the_budget(fields, tmp_path, haltledger):
    def live(name, budget):
        clock, path = Clock(), str(tmp_path / name)
        with Ledger(path, prices=PRICES, tool_prices={"search": "0.01"}, clock=clock) as book:
            if budget:
                book.set_budget(budget)
            return history(book, clock, seed=len(str(fields)))

    (free, _), (bound, refused) = live("free.db", None), live("bound.db", Budget("b", **fields))
    terms = ",".join(f"{name}={value}" for name, value in fields.items())

    answer = haltledger("--db", str(tmp_path / "free.db"), "whatif", "--budget", terms, "--json")

    assert 0 < len(refused) < 12
    assert refused == {
        run["name"]: datetime.fromisoformat(run["refused_at"])
        for run in answer.json["runs"]
        if run["name"] != "sub"
    }
    assert answer.json["totals"]["cost_saved_micros"] == free - bound


def test_it_says_who_would_be_refused_and_when(book, cli):
    for user in "ann", "ann", "bob", "ann":
        job(book, 2, user=user)

    text = cli("whatif", "--budget", "max-cost=0.03,period=day,per=user")

    assert "2 of 4 runs would be refused. 2 of them had succeeded. That saves $0.04." in text.words
    assert "ann 2026-11-02 09:00" in text.words
    assert "bob" not in text.words


@one_store
def test_a_budget_that_cannot_be_tried_is_explained(book, cli):
    for words, said in {
        ("max_cots=1",): "did you mean 'max_cost'",
        ("max_cost=1",): "window or period",
        ("max_cost=1,window=1h", "--set", "max_steps=2"): "goes only with",
    }.items():
        assert said in cli("whatif", "--budget", *words).err


@one_store
@pytest.mark.parametrize("limit", ["0.03", "0.04", "nothing"])
def test_an_ended_parent_still_limits_its_sub_runs(book, cli, limit):
    def family(name, limits):
        with book.run(name, limits) as parent:
            pass
        with suppress(Halted):
            for _ in range(2):
                with book.run("turn", parent=parent.id) as run:
                    spend(run, 2)
            return True

    family("free", None)
    (row,) = cli("whatif", "--name", "free", "--set", f"max_cost={limit}", "--json").json["runs"]

    assert (row["verdict"] == "same") == bool(family("bound", Limits(max_cost=limit)))
