"""A framework's final-answer tool is no tool, and no real tool passes for one."""

import asyncio

import pytest
from pydantic import BaseModel

from ledger import Halted, Limits
from tests.frameworks import kits
from tests.frameworks.model import play
from tests.support.ledger_reader import findings, rows

ONE_TOOL = Limits(max_tool_calls=1)


class Verdict(BaseModel):
    count: int


def look() -> str:
    """Count the orders."""
    return "1"


def pydantic_agent(book, url, wire, name="Verdict", tool=look):
    from pydantic_ai import Agent, ToolOutput
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    provider = OpenAIProvider(openai_client=kits.sdk_client(book, url, wire))
    model, output = OpenAIChatModel("house", provider=provider), ToolOutput(Verdict, name=name)
    agent = Agent(model, tools=[tool], output_type=output, retries=20)
    return lambda: agent.run_sync("go").output


def langchain_agent(book, url, wire):
    from langchain.agents import create_agent
    from langchain.agents.structured_output import ToolStrategy

    model = book.wrap(kits.langchain_model(url, wire))
    agent = create_agent(model, [look], response_format=ToolStrategy(Verdict))
    return lambda: agent.invoke({"messages": ["go"]})["structured_response"]


AGENTS = [
    (pydantic_agent, "chat"),
    *((langchain_agent, w) for w in ("chat", "responses", "messages")),
]


@pytest.mark.parametrize(("agent", "wire"), AGENTS)
def test_the_answer_uses_no_tool_call(book, db, provider, agent, wire):
    play(provider, lambda n: [("look", {})] if n == 1 else [("Verdict", {"count": 1})])

    with book.run("count", ONE_TOOL):
        assert agent(book, provider.url, wire)() == Verdict(count=1)

    assert [tuple(r) for r in rows(db, "SELECT name, outcome FROM tool_calls")] == [
        ("look", "tool_result")
    ]


@pytest.mark.parametrize(("agent", "wire"), AGENTS[:2])
def test_invalid_answers_are_failures(book, db, provider, agent, wire):
    play(provider, lambda n: [("Verdict", {"count": f"about {n}"})] if n < 9 else 1 / 0)

    with pytest.raises(Halted), book.run("count", Limits(max_consecutive_tool_failures=3)):
        agent(book, provider.url, wire)()

    assert (len(provider.requests), findings(db)) == (3, [])


@pytest.mark.parametrize("wire", ["chat", "messages"])
def test_structured_output_is_no_tool(book, db, provider, wire):
    play(provider, lambda n: [("Verdict", {"count": n})])
    model = book.wrap(kits.langchain_model(provider.url, wire))
    asked = model.with_structured_output(Verdict, method="function_calling")

    with book.run("count", ONE_TOOL):
        assert [asked.invoke("go").count for _ in range(3)] == [1, 2, 3]

    assert rows(db, "SELECT name FROM tool_calls") == []


def test_a_real_tool_with_an_answers_name_counts(book, provider):
    ran = []

    def final_result(n: int) -> str:
        ran.append(n)
        return "Final result processed."

    play(provider, lambda n: [("final_result", {"n": n})])
    with pytest.raises(Halted) as halt, book.run("count", ONE_TOOL):
        pydantic_agent(book, provider.url, "chat", tool=final_result)()

    assert (halt.value.reason, ran) == ("limit_tool_calls", [1])


def test_a_forced_tool_counts_once_its_result_comes_back(book, db, provider):
    play(provider, lambda n: [("dig", {"n": n})])
    client, tool = (
        kits.sdk_client(book, provider.url, "chat"),
        {"type": "function", "function": {"name": "dig"}},
    )
    messages = []

    async def loop():
        for _ in range(5):
            reply = await client.chat.completions.create(
                model="house", messages=messages, tools=[tool], tool_choice=tool
            )
            message = reply.choices[0].message
            result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "dug"}
            messages.extend([message, result])

    with pytest.raises(Halted) as halt, book.run("count", ONE_TOOL):
        asyncio.run(loop())

    assert (halt.value.reason, len(messages), findings(db)) == ("limit_tool_calls", 2, [])
