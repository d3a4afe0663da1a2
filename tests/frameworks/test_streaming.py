"""Runs opened in generators, under a real web framework and the real agent frameworks."""

import asyncio
from collections import Counter
from contextvars import copy_context
from itertools import chain
from types import SimpleNamespace

import pytest

from ledger import LedgerError, tool
from ledger.background.threads import in_background
from tests.frameworks import kits
from tests.frameworks.model import play
from tests.support.ledger_reader import findings, rows, types_of
from tests.support.provider import chat_reply

TURNS = {"ann": 2, "bob": 3}


def booked(db, column):
    return dict(map(tuple, rows(db, f"SELECT name, {column} FROM runs")))


def tools_entered(db):
    runs = booked(db, "id").items()
    return +Counter({name: types_of(db, run_id).count("tool.entered") for name, run_id in runs})


def chat(client, user):
    return client.chat.completions.create(
        model="house", messages=[{"role": "user", "content": user}]
    )


def bodies(book, url):
    from openai import OpenAI

    client = book.wrap(OpenAI(base_url=f"{url}/v1", api_key="none"))

    def plain(user):
        with book.run(user) as run:
            for _ in range(TURNS[user]):
                with run.step():
                    yield chat(client, user).choices[0].message.content

    async def awaited(user):
        async with kits.sdk_client(book, url, "chat") as client, book.run(user) as run:
            for _ in range(TURNS[user]):
                async with run.step():
                    (reply,) = await asyncio.gather(chat(client, user))
                    yield reply.choices[0].message.content

    return {"plain": plain, "awaited": awaited}


async def respond(body):
    from starlette.responses import StreamingResponse

    request = {"type": "http", "asgi": {"spec_version": "2.3"}}
    await StreamingResponse(body)(request, asyncio.Event().wait, asyncio.Queue().put)


async def respond_to_all(body):
    await asyncio.gather(*(respond(body(user)) for user in TURNS))


@pytest.mark.parametrize("kind", ["plain", "awaited"])
def test_streamed_replies_are_booked_to_their_users_and_replay(book, db, provider, kind):
    provider.script = lambda request: chat_reply()
    body = bodies(book, provider.url)[kind]

    asyncio.run(respond_to_all(body))

    for run_id, user in rows(db, "SELECT id, name FROM runs"):
        replayed = book.replay(run_id, lambda user=user: asyncio.run(respond(body(user))))
        assert replayed.divergence is None
    billed = Counter(request.body["messages"][0]["content"] for request in provider.requests)
    assert booked(db, "model_calls") == booked(db, "steps") == billed == TURNS
    assert findings(db) == []


@tool
def find_order(order: str) -> str:
    """Look up an order."""
    return f"{order} has shipped"


@pytest.mark.parametrize(
    ("kit", "way"),
    [
        (kit, way)
        for kit in (kits.pydantic_ai, kits.openai_agents, kits.langchain)
        for way in kits.Ways._fields
        if (kit, way) != (kits.openai_agents, "streamed_sync")
    ],
)
def test_an_agent_in_a_generator_stays_out_of_its_readers_run(book, db, provider, kit, way):
    play(provider, lambda n: [("find_order", {"order": f"A{n}"})] * (n % 2))
    ways = kit(book, provider.url, "chat", [find_order])

    def plain(user):
        with book.run(user):
            yield
            yield ways.go(way)

    async def awaited(user):
        async with book.run(user):
            yield
            yield await getattr(ways, way)()

    async def read_awaited():
        replies = [awaited(user) for user in TURNS]
        return [await asyncio.ensure_future(anext(reply, None)) for reply in replies * 3]

    with book.run("reader"):
        if "sync" in way:
            replies = [plain(user) for user in TURNS]
            got = [copy_context().run(next, reply, None) for reply in replies * 3]
        else:
            got = asyncio.run(read_awaited())

    assert got[2:4] == ["Done."] * 2
    assert booked(db, "model_calls") == {"ann": 2, "bob": 2, "reader": 0}
    assert len(provider.requests) == 4
    assert tools_entered(db) == {"ann": 1, "bob": 1}
    assert findings(db) == []


@pytest.mark.parametrize("kind", ["stream", "astream", "run_streamed"])
def test_a_frameworks_events_can_be_passed_on_one_by_one(book, db, provider, kind):
    import agents
    from langchain.agents import create_agent

    ran_in = []

    @tool
    def whose(order: str, turn: int) -> str:
        """Say whose order it is."""
        ran_in.append(order)
        return order

    def answer(request):
        messages = request.body["messages"]
        user, turn = messages[0]["content"], sum(m["role"] == "tool" for m in messages) + 1
        tools = [("whose", {"order": user, "turn": turn})] * (turn < TURNS[user])
        one_turn = SimpleNamespace(requests=[None] * turn)
        play(one_turn, lambda n: tools)
        return one_turn.script(request)

    graph = create_agent(book.wrap(kits.langchain_model(provider.url, "chat")), [whose])
    model = agents.OpenAIChatCompletionsModel("house", kits.sdk_client(book, provider.url, "chat"))
    agent = agents.Agent(name="support", model=model, tools=[agents.function_tool(whose)])

    def plain(user):
        with book.run(user):
            for _ in graph.stream({"messages": [user]}, stream_mode="messages"):
                yield "."

    async def awaited(user):
        async with book.run(user):
            if kind == "astream":
                events = graph.astream({"messages": [user]}, stream_mode="messages")
            else:
                events = agents.Runner.run_streamed(agent, user).stream_events()
            async for _ in events:
                yield "."

    provider.script = answer
    asyncio.run(respond_to_all(plain if kind == "stream" else awaited))

    billed = Counter(request.body["messages"][0]["content"] for request in provider.requests)
    assert booked(db, "model_calls") == billed == TURNS
    assert tools_entered(db) == Counter(ran_in) == {"ann": 1, "bob": 2}
    assert findings(db) == []


@pytest.mark.parametrize("kind", ["plain", "wrapped", "chained", "begun by the endpoint"])
def test_a_context_copied_in_a_later_piece_gives_neither_the_readers_run_nor_none(book, db, kind):
    copies = []

    def plain():
        with book.run("ann"):
            yield "."
            copies.append(copy_context())
            yield "."

    async def awaited():
        async with book.run("ann"):
            yield "."
            copies.append(copy_context())
            yield "."

    async def endpoint():
        if kind == "begun by the endpoint":
            await anext(body := awaited())
        else:
            wrappers = {"wrapped": (piece for piece in plain()), "chained": chain(plain())}
            body = wrappers.get(kind, plain())
        await respond(body)
        find_order("the reader's own")

    with book.run("reader"):
        asyncio.run(endpoint())
        with pytest.raises(LedgerError, match="run=run"):
            in_background(lambda: copies[0].run(find_order, "A1")).result()

    assert booked(db, "tool_calls") == {"ann": 0, "reader": 1}
