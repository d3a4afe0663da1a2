from contextlib import suppress

import pytest

from ledger import Breaker, Budget, Halted, Limits
from tests.ledger.gate.shared.work import spend
from tests.support.ledger_reader import rows


def test_budgets_the_breaker_and_sub_runs_work_together(lite, sqlite_db, clock):
    lite.set_budget(Budget("hourly", max_cost="12", window="1h"))
    lite.set_budget(Budget("each", max_cost="1", max_runs=50, window="1d", per="user"))
    lite.set_breaker(Breaker(max_average_steps=5, min_runs=3))
    for number in range(30):
        clock.advance(minutes=1)
        with suppress(Halted), lite.run("job", Limits(max_cost=5), user=number % 20) as run:
            spend(run, 25)
            with lite.run("child", parent=run) as child:
                spend(child, 25)
    clock.advance(minutes=30)

    assert rows(sqlite_db, "SELECT sum(cost_micros) FROM runs") == [(12_000_000,)]
    with pytest.raises(Halted, match="room again at 2026-11-02 10:01:00"), lite.run("r") as run:
        spend(run, 25)
    clock.advance(minutes=1)
    with lite.run("r") as run:
        spend(run, 25)
        for _ in range(49):
            with run.step():
                assert not lite.breaker_is_open()
    clock.advance(minutes=13)
    with lite.run("r") as run, run.step():
        assert lite.breaker_is_open()
    with pytest.raises(Halted, match="breaker_open"), lite.run("r"):
        pytest.fail("the run began")
    clock.advance(minutes=15)
    with lite.run("r"):
        assert not lite.breaker_is_open()
