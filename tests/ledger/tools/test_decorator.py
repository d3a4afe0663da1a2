import asyncio
import inspect
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial, wraps

import openai
import pytest

from ledger import Halted, LedgerError, Limits
from ledger.tools.decorator import ToolSpec, tool
from tests.ledger.providers.dialects import client_of
from tests.support.ledger_reader import events_of, findings, rows
from tests.support.provider import chat_reply


@pytest.fixture
def db(sqlite_db):
    """A tool reaches the store only through `run.tool_call`, which is tested on both."""
    return sqlite_db


def search(query: str, limit: int = 10) -> str:
    """Find documents."""
    if query == "boom":
        raise OSError("the index is down")
    return f"found {query}"


async def search_later(query: str, limit: int = 10) -> str:
    return search(query, limit)


def call(function, *args, **kwargs):
    result = function(*args, **kwargs)
    return asyncio.run(result) if asyncio.iscoroutine(result) else result


def observations(book, work):
    """The successes of `work`, as the halt at the next step reports them."""
    with pytest.raises(Halted) as halt, book.run("tools", Limits(max_steps=1)) as run:
        with run.step():
            work()
        with run.step():
            pass
    return [(seen.tool, seen.arguments, seen.result) for seen in halt.value.partial]


def outcomes(db, run):
    return [(e.outcome, e.error_type) for e in events_of(db, run.id) if e.type == "tool.finished"]


plain_and_async = pytest.mark.parametrize("function", [search, search_later])


@plain_and_async
def test_a_tool_returns_or_raises_as_before_and_is_recorded(book, db, function):
    gated = book.tool(function)
    with book.run("tools") as run:
        assert call(gated, "refunds") == "found refunds"
        with pytest.raises(OSError, match="the index is down"):
            call(gated, "boom")
        with pytest.raises(TypeError):
            call(gated, wrong=1)

    failures = [("tool_error", "OSError"), ("tool_error", "TypeError")]
    assert outcomes(db, run) == [("tool_result", None), *failures]


@plain_and_async
def test_a_tool_looks_like_its_function(book, function):
    gated = book.tool(function)

    assert (gated.__name__, gated.__doc__) == (function.__name__, function.__doc__)
    assert inspect.signature(gated) == inspect.signature(function)
    assert inspect.iscoroutinefunction(gated) == inspect.iscoroutinefunction(function)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_second_email_is_refused_before_it_is_sent(book, db, is_async):
    sent = []

    async def later(to):
        sent.append(to)

    send_email = book.tool(name="send_email")(later if is_async else lambda to: sent.append(to))
    limits = Limits(tools={"send_email": {"max_calls": 1}})
    with pytest.raises(Halted, match="limit_tool_calls"), book.run("mail", limits):
        call(send_email, "first")
        call(send_email, "second")

    assert sent == ["first"]
    assert findings(db) == []


def test_a_method_is_recorded_without_its_object(book):
    class Shop:
        @book.tool
        def price(self, item):
            return 5

        @classmethod
        @book.tool
        async def hours(cls, day):
            return "9-17"

        def stock(self, cls):
            return 2

    def work():
        Shop().price("tea")
        call(Shop.hours, day="Monday")
        book.tool(Shop().stock)(cls="drinks")
        book.tool(Shop().price)("jam")

    assert observations(book, work) == [
        ("price", {"item": "tea"}, 5),
        ("hours", {"day": "Monday"}, "9-17"),
        ("stock", {"cls": "drinks"}, 2),
        ("price", {"item": "jam"}, 5),
    ]


def test_every_given_argument_is_recorded_and_no_default(book):
    @book.tool
    def shell(command, *words, key="secret", **options):
        return 0

    seen = observations(book, lambda: shell("ls", "-l", "-a", tool_call_id="mine"))

    assert seen == [("shell", {"command": "ls", "args": ["-l", "-a"], "tool_call_id": "mine"}, 0)]


def test_outside_a_run_only_the_ledgers_own_decorator_refuses(book):
    assert tool(search)("refunds") == "found refunds"
    with pytest.raises(LedgerError, match="outside any run"):
        book.tool(search)("refunds")


@pytest.mark.filterwarnings("ignore:effect=.* does nothing")
def test_a_tool_bound_again_for_a_thread_pool_keeps_its_settings_and_counts_once(book, db):
    declared = book.tool(name="find", effect="read_only", timeout="5s")(search)
    with book.run("tools") as run, ThreadPoolExecutor() as pool:
        bound = book.tool(declared, run=run)
        assert list(pool.map(bound, "ab")) == ["found a", "found b"]

    assert bound.haltledger_tool == ToolSpec(search, "find", "read_only", timedelta(seconds=5))
    assert outcomes(db, run) == [("tool_result", None)] * 2


def pages():
    yield "one"


@pytest.mark.parametrize(
    ("function", "settings", "complaint"),
    [
        (partial(search, "x"), {}, "directly on a Python function"),
        (pages, {}, "return a list"),
        (wraps(tool(search))(lambda query: None), {}, "would count twice"),
        (search, {"effect": "readonly"}, "read_only"),
        (search, {"timeout": 0}, "above zero"),
    ],
)
def test_what_cannot_be_a_tool_is_refused_with_the_fix(function, settings, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        tool(**settings)(function)


@pytest.fixture
def converse(book, provider):
    """Have a model ask for one search a query, do `work`, and send the model all the results."""
    client = book.wrap(client_of(openai, provider.url))

    def converse(queries, work):
        asked = [(f"call_{n}", "search", {"query": query}) for n, query in enumerate(queries)]
        provider.answers(chat_reply(tools=asked), chat_reply())
        messages = [{"role": "user", "content": "Look these up."}]
        reply = client.chat.completions.create(model="house", messages=messages)
        messages.append(reply.choices[0].message.to_dict())
        work()
        messages += [{"role": "tool", "tool_call_id": id_, "content": "ok"} for id_, *_ in asked]
        client.chat.completions.create(model="house", messages=messages)

    return converse


@pytest.mark.parametrize("filled_in", [{}, {"limit": 10}])
def test_parallel_calls_take_over_their_own_records_in_any_order(book, db, converse, filled_in):
    def work():
        gated = book.tool(search)
        with pytest.raises(OSError, match="down"):
            gated("boom", **filled_in)
        gated("refunds", **filled_in)

    with book.run("tools") as run:
        converse(["refunds", "boom"], work)

    finished = {e.call: e.outcome for e in events_of(db, run.id) if e.type == "tool.finished"}
    assert finished == {1: "tool_result", 2: "tool_error"}


def test_a_tool_in_the_traffic_is_counted_once_at_the_very_limit(book, db, converse):
    def work():
        gated = book.tool(search)
        gated("a", limit=10)
        gated("a", limit=10)
        with pytest.raises(OSError, match="down"):
            gated("boom", limit=10)

    with book.run("tools", Limits(max_tool_calls=3)):
        converse(["a", "a", "boom"], work)

    assert tuple(rows(db, "SELECT tool_calls, failed_tool_calls FROM runs")[0]) == (3, 1)
    assert findings(db) == []


def test_a_tool_that_was_asked_for_does_not_run_once_the_time_is_up(book, clock, converse):
    ran = []

    def work():
        clock.advance(seconds=60)
        book.tool(name="search")(lambda query: ran.append(query))("refunds")

    with pytest.raises(Halted, match="elapsed"), book.run("tools", Limits(max_elapsed_time="1m")):
        converse(["refunds"], work)

    assert ran == []
