"""What a framework hands a tool, beside the model's arguments. Annotations are text here."""

from __future__ import annotations

import asyncio
from typing import Annotated

import pytest
from agents import RunContextWrapper
from langchain.agents import create_agent
from langchain.tools import InjectedState, InjectedToolCallId, ToolRuntime
from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig
from langgraph.types import Command
from pydantic import BaseModel, Field
from pydantic_ai import RunContext

from ledger import Halted, Limits
from tests.frameworks import kits
from tests.frameworks.model import play
from tests.support.ledger_reader import rows


def with_run_context(ctx: RunContext[None], order: str) -> str:
    """Look up an order."""
    return f"not found after {ctx.run_step > 0}"


async def with_wrapper(ctx: RunContextWrapper[None], order: str) -> str:
    """Look up an order."""
    return f"not found after {ctx.usage.requests > 0}"


def with_runtime(order: str, runtime: ToolRuntime) -> str:
    """Look up an order."""
    return f"not found after {len(runtime.state['messages']) > 0}"


def with_plain_values(
    order: str,
    history: Annotated[list, InjectedState("messages")],
    call: Annotated[str, InjectedToolCallId],
    config: RunnableConfig,
    callbacks=None,
) -> str:
    """Look up an order."""
    return f"not found after {all([history, call, config, callbacks])}"


@pytest.mark.parametrize(
    ("kit", "tool"),
    [
        (kits.pydantic_ai, with_run_context),
        (kits.openai_agents, with_wrapper),
        (kits.langchain, with_runtime),
        (kits.langchain, with_plain_values),
    ],
)
def test_context_reaches_the_tool_stays_out_of_the_log_and_hides_no_loop(
    book, db, provider, kit, tool
):
    # Under another name than the model's, so that the log holds what the decorator itself saw.
    gated = book.tool(name="inner")(tool)
    play(provider, lambda n: [(tool.__name__, {"order": "A1"})])
    ways = kit(book, provider.url, "chat", [gated])
    with pytest.raises(Halted) as halt, book.run("seen", Limits(max_steps=1)):
        ways.go("awaited")
    (seen,) = (o for o in halt.value.partial if o.tool == "inner")
    assert (seen.arguments, seen.result) == ({"order": "A1"}, "not found after True")

    ways = kit(book, provider.url, "chat", [book.tool(tool)])
    with pytest.raises(Halted, match="loop_detected"), book.run("looping"):
        ways.go("awaited")
    assert rows(db, "SELECT tool_calls FROM runs WHERE name = 'looping'")[0][0] == 3


class Address(BaseModel):
    city: str


def ship(order: Annotated[str, Field(max_length=9)], to: Address, days: int = 3) -> str:
    """Ship an order.

    Args:
        order: The order's number.
        to: Where it goes.
        days: How long it may take.
    """
    return "shipped"


async def recall(order: str, reason: str | None = None) -> str:
    """Recall an order."""
    return "recalled"


@pytest.mark.parametrize("kit", [kits.pydantic_ai, kits.openai_agents, kits.langchain])
def test_the_model_is_shown_the_same_tools_with_the_decorator(book, provider, kit):
    play(provider, lambda n: [])
    with book.run("support"):
        for tools in [ship, recall], [book.tool(ship), book.tool(recall)]:
            kit(book, provider.url, "chat", tools).go("awaited")

    plain, gated = (request.body["tools"] for request in provider.requests)
    assert gated == plain
    assert "Ship an order." in gated[0]["function"]["description"]
    assert list(gated[0]["function"]["parameters"]["properties"]) == ["order", "to", "days"]


@pytest.mark.parametrize("as_command", [True, False])
def test_the_ids_in_a_returned_message_hide_no_loop(book, provider, as_command):
    @book.tool
    def note(text: str, runtime: ToolRuntime):
        """Keep a note."""
        message = ToolMessage(text, tool_call_id=runtime.tool_call_id)
        return Command(update={"messages": [message]}) if as_command else message

    play(provider, lambda n: [("note", {"text": "again"})])
    agent = create_agent(book.wrap(kits.langchain_model(provider.url, "chat")), [note])

    with pytest.raises(Halted, match="loop_detected"), book.run("notes"):
        asyncio.run(agent.ainvoke({"messages": [kits.GOAL]}))
    assert len(provider.requests) == 3
