"""Whole agents on the real frameworks, against a loopback provider."""

from functools import partial

import pytest

from ledger import Halted, Limits
from tests.frameworks import kits
from tests.frameworks.model import play
from tests.support.ledger_reader import events_of, findings, rows

WIRES = {
    kits.pydantic_ai: ("chat", "responses", "messages"),
    kits.openai_agents: ("chat", "responses"),
    kits.langchain: ("chat", "responses", "messages"),
}
SETUPS = [
    pytest.param(kit, wire, id=f"{kit.__name__}-{wire}") for kit in WIRES for wire in WIRES[kit]
]
WAYS = [
    pytest.param(*setup.values, way, id=f"{setup.id}-{way}")
    for setup in SETUPS
    for way in kits.Ways._fields
    if (setup.values[0], way) != (kits.openai_agents, "streamed_sync")
]
each_setup = pytest.mark.parametrize(("kit", "wire"), SETUPS)
each_way = pytest.mark.parametrize(("kit", "wire", "way"), WAYS)
gated_or_not = pytest.mark.parametrize("gated", [True, False], ids=["gated", "observed"])


def find_order(order: str, archived: bool = False) -> str:
    """Look up an order."""
    return f"{order} was not found"


async def ask_warehouse(order: str) -> str:
    """Ask where an order is."""
    raise OSError(f"no answer about {order}")


@pytest.fixture
def agent(book, provider, kit, wire):
    return partial(kit, book, provider.url, wire)


def totals(db):
    columns = "steps, model_calls, tool_calls, input_tokens, output_tokens, cost_micros"
    return tuple(rows(db, f"SELECT {columns} FROM runs")[0])


@each_way
@pytest.mark.parametrize(("gated", "stubborn"), [(False, False), (True, True)])
def test_a_looping_agent_is_stopped(book, db, provider, agent, way, gated, stubborn):
    play(provider, lambda n: [("find_order", {"order": "A1"})])
    ways = agent([book.tool(find_order) if gated else find_order], stubborn)

    with pytest.raises(Halted) as halt, book.run("support") as run:
        ways.go(way)

    assert halt.value.reason == "loop_detected"
    assert [bool(r.body.get("stream")) for r in provider.requests] == ["stream" in way] * 3
    assert totals(db) == (3, 3, 3, 300, 30, 600)
    assert sum(e.type == "tool.entered" for e in events_of(db, run.id)) == 3 * gated
    assert findings(db) == []


@each_setup
@gated_or_not
def test_a_tool_that_keeps_failing_stops_the_agent(book, db, provider, agent, gated):
    play(provider, lambda n: [("ask_warehouse", {"order": f"A{n}"})])
    ways = agent([book.tool(ask_warehouse) if gated else ask_warehouse], stubborn=True)

    with pytest.raises(Halted) as halt, book.run("support", Limits(max_steps=4)):
        ways.go("awaited")

    assert halt.value.reason == "repeated_tool_failures"
    assert len(provider.requests) == 3
    assert totals(db)[:3] == (3, 3, 3)


@each_setup
def test_arguments_that_the_framework_rejects_are_failures(book, provider, agent):
    play(provider, lambda n: [("find_order", {"number": n})])

    with pytest.raises(Halted) as halt, book.run("support"):
        agent([book.tool(find_order)], stubborn=True).go("awaited")

    assert (halt.value.reason, len(provider.requests)) == ("repeated_tool_failures", 3)


@each_setup
@pytest.mark.parametrize("way", ["sync", "streamed"])
def test_an_agent_within_its_limits_finishes_with_the_right_bill(book, db, provider, agent, way):
    both = [("find_order", {"order": "A1"}), ("find_order", {"order": "B2"})]
    play(provider, lambda n: both if n == 1 else [])

    with book.run("support", Limits(max_cost="0.40", max_output_tokens_per_call=64)):
        answer = agent([book.tool(find_order)]).go(way)

    assert answer == "Done."
    assert totals(db) == (2, 2, 2, 200, 20, 400)
    caps = ("max_tokens", "max_completion_tokens", "max_output_tokens")
    assert [r.body[key] for r in provider.requests for key in caps if key in r.body] == [64, 64]


@pytest.mark.parametrize(("kit", "wire"), [s for s in SETUPS if "messages" not in s.values])
def test_a_request_without_a_cap_is_refused_with_the_fix(book, provider, agent):
    fix = "max_output_tokens_per_call="
    with pytest.raises(Halted, match=fix), book.run("support", Limits(max_cost="0.40")):
        agent([find_order]).go("sync")

    assert provider.requests == []


@each_setup
@pytest.mark.parametrize("way", ["sync", "streamed"])
def test_a_tool_capped_at_one_call_runs_once(book, provider, agent, way):
    sent = []

    @book.tool
    def send_email(to: str) -> str:
        """Send an email."""
        sent.append(to)
        return "sent"

    play(provider, lambda n: [("send_email", {"to": f"customer {n}"})])
    limits = Limits(tools={"send_email": {"max_calls": 1}})

    with pytest.raises(Halted) as halt, book.run("support", limits):
        agent([send_email], stubborn=True).go(way)

    assert halt.value.reason == "limit_tool_calls"
    assert (sent, len(provider.requests)) == (["customer 1"], 2)
