"""Sixteen processes race for $10 at $0.30 a call, and some are killed while the provider works."""

import json
import os
import signal
from contextlib import closing
from http.client import HTTPConnection
from itertools import count

import pytest

from ledger import Budget, Halted, Ledger, Usage
from tests.conftest import PRICES
from tests.ledger.gate.shared.work import holding
from tests.support.ledger_reader import findings, rows
from tests.support.processes import PATIENCE_SECONDS, children, forking

KILLED = 4


@pytest.mark.parametrize("per_user_too", [False, True])
def test_the_provider_bills_no_more_than_was_charged_nor_that_more_than_the_budget(
    db, provider, per_user_too
):
    together, numbers, billed = forking.Barrier(16), count(), []

    def bill(request):
        billed.append(request.body["user"])
        if next(numbers) in range(2, 2 + 5 * KILLED, 5):
            [victim] = [child for child in racers if child.pid == request.body["pid"]]
            victim.kill()
        return {"output": 30_000}

    def call_once(book, user):
        with book.run("racer", user=user) as run, holding(run, 30) as call:
            with closing(HTTPConnection("127.0.0.1", provider.server_port)) as connection:
                connection.request("POST", "/", json.dumps({"user": user, "pid": os.getpid()}))
                reply = json.load(connection.getresponse())
            call.record(reply, Usage(input=0, output=reply["output"]))

    def race():
        with Ledger(db, prices=PRICES) as book:
            place = together.wait(PATIENCE_SECONDS)
            # Half of them share one user, whose own budget ends before the global one.
            user = "heavy" if place % 2 else f"light-{place}"
            with pytest.raises(Halted, match="limit_shared_cost"):
                while True:
                    call_once(book, user)

    provider.script = bill
    with Ledger(db) as book:
        book.set_budget(Budget("all", max_cost="10", window="1h"))
        if per_user_too:
            book.set_budget(Budget("each", max_cost="2.40", window="1h", per="user"))
    with children(race, 16) as racers:
        pass

    # Each survivor ran until the budget refused it, and met no other error.
    assert sorted(child.exitcode for child in racers) == [-signal.SIGKILL] * KILLED + [0] * 12
    [(charged, held)] = rows(db, "SELECT sum(cost_micros), sum(held_micros) FROM runs")
    assert len(billed) * 300_000 == charged == 9_900_000
    assert held == KILLED * 300_000
    assert not per_user_too or max(map(billed.count, billed)) <= 8
    assert findings(db) == []
