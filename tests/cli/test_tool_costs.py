"""Every command gives the same total for runs with paid tools."""

from contextlib import suppress

import pytest

from ledger import Halted, Ledger, Limits, Usage
from tests.conftest import PRICES
from tests.support.ledger_reader import findings, rows
from tests.support.raw_sql import execute

TOTAL = 200 + 3 * 10_000 + 30_000 + 10_000 + 5_000


@pytest.fixture
def book(db):
    with Ledger(db, prices=PRICES, tool_prices={"search": "0.01"}) as opened:
        yield opened


@pytest.fixture
def run_id(book):
    with suppress(Halted), book.run("r", Limits(max_cost="0.08")) as run:
        with run.model_call("house", {}, max_output_tokens=10, input_tokens=100) as call:
            call.record("reply", Usage(input=100, output=10))
        for cost in None, None, None, "0.03":
            with run.tool_call("search") as call:
                call.record("x", cost=cost)
        with run.tool_call("search") as call:
            call.failed("down")
        with run.tool_call("lookup") as call:
            call.record("x", cost="0.005")
        run.tool_call("search").__enter__()
    return run.id


@pytest.mark.parametrize("by", ["name", "model", "day", "model,status"])
def test_the_groups_of_cost_add_up(cli, run_id, by):
    cost = cli("cost", "--by", by, "--json").json
    assert sum(group["cost_micros"] for group in cost["groups"]) == TOTAL
    assert (cost["total"]["estimated_micros"], cost["total"]["calls"]) == (10_000, 1)


def test_every_total_agrees(cli, db, run_id):
    assert cli("runs", "--json").json[0]["cost_micros"] == TOTAL
    assert cli("stats", "--json").json["total"]["cost_micros"] == TOTAL
    assert cli("top", "--json").json["last_minute_micros"] == TOTAL
    assert cli("cost", "--model", "house", "--json").json["total"]["cost_micros"] == 200
    for tools in cli("tools", "--json").json, cli("tools", run_id, "--json").json:
        assert sum(tool["cost_micros"] for tool in tools) == TOTAL - 200
    timeline = cli("show", run_id, "--json").json["timeline"]
    assert sum(item.get("cost_micros", 0) for item in timeline) == TOTAL
    halt = cli("why", run_id, "--json").json["halt"]
    behind = halt["calls"] + halt["paid_tools"]
    assert sum(call["cost_micros"] for call in behind) == halt["replayed"]["settled"] == TOTAL
    assert "A paid tool is refused" in cli("why", run_id).words
    assert "cost: $0.03, overrun" in cli("show", run_id).words
    report = cli("report", "--json").json
    assert report["spend"]["total"]["cost_micros"] == TOTAL
    assert report["overruns"]["overrun_micros"] == 25_000
    before = rows(db, "SELECT * FROM tool_calls ORDER BY call")
    assert cli("rebuild").code == 0
    assert rows(db, "SELECT * FROM tool_calls ORDER BY call") == before


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_recover_leaves_no_hold_open(cli, db, book, is_cancelled):
    run = book.run("r").__enter__()
    run.tool_call("search").__enter__()
    execute(db, "UPDATE leases SET expires_ms = 0")
    if is_cancelled:
        assert cli("cancel", run.id).code == 0
    assert "as an estimate: $0.01" in cli("recover").words
    assert rows(db, "SELECT estimated_micros, held_micros FROM runs") == [(10_000, 0)]
    assert "Nothing to recover" in cli("recover").words
    assert findings(db) == []
