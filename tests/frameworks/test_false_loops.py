"""Healthy agents that look like a loop, and loops that look healthy, on real clients."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from ledger import Halted, Limits
from tests.frameworks import kits
from tests.frameworks.model import play
from tests.frameworks.test_final_answers import Verdict, look
from tests.ledger.providers.dialects import client_of
from tests.support.ledger_reader import findings, rows

GO = [{"role": "user", "content": "Go."}]
LOOK = {"type": "function", "function": {"name": "look"}}


def looks_then_answers(provider):
    play(
        provider,
        lambda n: [] if "tool_call_id" in str(provider.requests[n - 1].body) else [("look", {})],
    )


@pytest.mark.parametrize("kit", [kits.langchain, kits.pydantic_ai, kits.openai_agents])
def test_agents_that_start_alike_while_the_others_work_are_no_loop(book, provider, kit):
    looks_then_answers(provider)

    async def work():
        entered, all_entered = asyncio.Semaphore(0), asyncio.Event()

        async def look() -> str:
            """Count the orders."""
            entered.release()
            await all_entered.wait()
            return "1"

        ways, tasks = kit(book, provider.url, "chat", [look]), []
        async with asyncio.TaskGroup() as group:
            for _ in range(5):
                tasks.append(group.create_task(ways.awaited()))
                await entered.acquire()
            all_entered.set()
        return [task.result() for task in tasks]

    with book.run("five"):
        assert asyncio.run(work()) == ["Done."] * 5


@pytest.mark.parametrize("kit", [kits.langchain, kits.pydantic_ai, kits.openai_agents])
@pytest.mark.parametrize("way", ["sync", "streamed"])
def test_an_agent_whose_history_is_filtered_still_halts(book, provider, monkeypatch, kit, way):
    play(provider, lambda n: [("look", {})])
    for kind in openai.OpenAI, openai.AsyncOpenAI:

        def post(self, *args, body, _post=kind.post, **more):
            return _post(self, *args, body=body | {"messages": GO}, **more)

        monkeypatch.setattr(kind, "post", post)

    with pytest.raises(Halted) as halt, book.run("filtered"):
        kit(book, provider.url, "chat", [look]).go(way)

    assert (halt.value.reason, len(provider.requests)) == ("loop_detected", 3)


def test_samples_from_a_pool_of_threads_are_no_loop(book, provider):
    play(provider, lambda n: [("look", {})])
    turn, both = threading.Lock(), threading.Barrier(2, timeout=20)

    with book.run("samples") as run, ThreadPoolExecutor(2) as pool:
        client = book.wrap(client_of(openai, provider.url), run=run)

        def sample(_):
            with turn:
                client.chat.completions.create(model="house", messages=GO, tools=[LOOK])
            both.wait()

        list(pool.map(sample, range(10)))

    assert len(provider.requests) == 10


@pytest.mark.parametrize("settings", [lambda n: {"seed": n}, lambda n: {"tool_choice": "required"}])
def test_samples_one_after_another_are_no_loop(book, provider, settings):
    play(provider, lambda n: [("look", {})])
    client = book.wrap(client_of(openai, provider.url))

    with book.run("samples"):
        for n in range(6):
            client.chat.completions.create(model="house", messages=GO, tools=[LOOK], **settings(n))

    assert len(provider.requests) == 6


@pytest.mark.parametrize("wire", ["chat", "messages"])
def test_a_new_question_after_a_final_answer_ends_the_repeats(book, provider, wire):
    from langchain.agents import create_agent
    from langchain.agents.structured_output import ToolStrategy

    play(provider, lambda n: [("look", {})] if n % 2 else [("Verdict", {"count": 1})])
    model, messages = book.wrap(kits.langchain_model(provider.url, wire)), []
    agent = create_agent(model, [look], response_format=ToolStrategy(Verdict))

    with book.run("chat"):
        for n in range(5):
            messages = agent.invoke({"messages": [*messages, f"And now, {n}?"]})["messages"]

    assert len(provider.requests) == 10


def test_pydantic_ais_answer_is_known_from_the_traffic_alone(book, db, provider):
    play(provider, lambda n: [("final_result", {})])
    answer = {
        "name": "final_result",
        "description": "The final response which ends this conversation",
    }
    tools = [LOOK, {"type": "function", "function": answer}]

    with book.run("elsewhere"):
        book.wrap(client_of(openai, provider.url)).chat.completions.create(
            model="house", messages=GO, tools=tools, tool_choice="required"
        )

    assert rows(db, "SELECT name FROM tool_calls") == []


def test_calls_with_lost_results_are_compared_without_ignored_keys(book, db, provider):
    play(provider, lambda n: [("look", {"why": f"try {n}"})])
    client = book.wrap(client_of(openai, provider.url))

    with pytest.raises(Halted), book.run("lost", Limits(ignore_argument_keys=["why"])):
        for _ in range(9):
            client.chat.completions.create(model="house", messages=GO)

    assert (len(provider.requests), findings(db)) == (3, [])


@pytest.mark.parametrize(("varies", "polls"), [(True, 5), (False, 3)])
def test_the_tools_of_a_polled_reply_are_one_batch(book, db, provider, varies, polls):
    def script(request):
        n = (len(provider.requests) + 1) // 2
        head = {"id": f"resp_{n}", "object": "response", "model": "house"}
        if request.body:
            return head | {"status": "queued", "output": []}
        call = {"type": "function_call", "name": "look", "arguments": "{}"}
        calls = [call | {"call_id": f"c{n}_{i}"} for i in range(4)]
        usage = {"input_tokens": 9, "output_tokens": 9}
        return head | {"status": "completed", "output": calls, "usage": usage}

    provider.script, said, follows = script, GO, None
    responses = book.wrap(client_of(openai, provider.url)).responses
    try:
        with book.run("background"):
            for n in range(5):
                follows = responses.create(
                    model="house", input=said, background=True, previous_response_id=follows
                ).id
                result = {"type": "function_call_output", "output": f"page {n * varies}"}
                said = [result | {"call_id": c.call_id} for c in responses.retrieve(follows).output]
    except Halted as halt:
        assert halt.reason == "loop_detected"

    assert (len(provider.requests), findings(db)) == (2 * polls, [])
