"""Four small agents that go through the real gate. Only their model is scripted."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from decimal import Decimal
from itertools import count, repeat
from typing import Any, NamedTuple

from ledger.api import Ledger
from ledger.errors import Halted
from ledger.gate.run import Run
from ledger.log.connect import Database
from projections.limits import Limits
from projections.money import Price, Usage

MODEL = "scripted"
_PRICE = Price(input=Decimal("2.50"), output=Decimal(10))
_LIMITS = Limits(max_cost="0.05", max_output_tokens_per_call=256)

Reply = dict[str, Any]


class Agent(NamedTuple):
    name: str
    goal: str
    script: Callable[[], Iterable[Reply]]  # what the model says, turn by turn


def _use(tool: str, **arguments: object) -> Reply:
    return {"tool": tool, "arguments": arguments}


AGENTS = (
    Agent(
        "refund",
        "Refund order A-1042.",
        lambda: [
            _use("find_order", order="A-1042"),
            _use("refund", order="A-1042", cents=1999),
            {"content": "Order A-1042 is refunded: $19.99."},
        ],
    ),
    Agent("search", "Find the 2019 price list.", lambda: repeat(_use("search", q="prices 2019"))),
    Agent("research", "Sum up the archive.", lambda: (_use("read", page=n) for n in count(1))),
    Agent("deploy", "Ship the release.", lambda: (_use("deploy", host=n) for n in count(1))),
)


def run_demo(db: Database) -> list[str]:
    """Run each agent, and return the ids of their runs."""
    run_ids = []
    with Ledger(db, prices={MODEL: _PRICE}) as book:
        for agent in AGENTS:
            run = book.run(agent.name, _LIMITS, tags={"demo": "scripted"})
            with suppress(Halted), run:
                _work(run, agent)
            run_ids.append(run.id)
    return run_ids


def _work(run: Run, agent: Agent) -> None:
    messages = [{"role": "user", "content": agent.goal}]
    for reply in agent.script():
        with run.step():
            with run.model_call(MODEL, {"messages": messages}) as call:
                call.record(reply, Usage(input=len(str(messages)) // 4, output=40))
            if "tool" in reply:
                messages.append({"role": "tool", "content": _call_tool(run, **reply)})


def _call_tool(run: Run, tool: str, arguments: dict[str, Any]) -> str:
    with run.tool_call(tool, arguments) as call:
        if tool == "deploy":
            call.failed(error := ConnectionError(f"host {arguments['host']} is unreachable"))
            return str(error)
        result = {
            "find_order": "paid, $19.99, not shipped",
            "refund": "refunded",
            "search": "no results",
            "read": "Minutes of the meeting, continued. " * 200,
        }[tool]
        call.record(result)
        return result
