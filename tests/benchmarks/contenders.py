"""Each contender yields one function a lane, which runs that many steps, fully durably."""

import json
import os
import uuid
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Annotated, TypedDict
from unittest.mock import patch

from ledger import Call, Complete, Driver, Ledger, Limits, Price, Usage
from tests.benchmarks.workload import PROMPT, loop, model, search

os.environ.update(LANGSMITH_TRACING="false", LANGCHAIN_TRACING_V2="false", OTEL_SDK_DISABLED="true")

PRICES = {"house": Price(input="2.50", output="10")}
LIMITS = Limits(max_steps=10_000, max_cost=10_000, max_output_tokens_per_call=512)
USAGE = Usage(input=900, output=150)


def _ask(model_call, history):
    with model_call("house", {"messages": history}) as call:
        reply = model(history)
        call.record(reply, USAGE)
    return reply


def _gated_run(book, gates_tools, steps):
    """An ungated tool's result is stored with the next request, so a step is two commits."""
    history = [PROMPT]
    with book.run("bench", LIMITS) as run:
        for _ in range(steps):
            history.append(_ask(run.model_call, history))
            arguments = history[-1]["tool_calls"][0]["args"]
            if gates_tools:
                with run.tool_call("search", arguments) as call:
                    history.append(search(**arguments))
                    call.record(history[-1])
            else:
                history.append(search(**arguments))
    return len(history)


@contextmanager
def gate(store, lanes, gates_tools=True):
    with Ledger(store.db, prices=PRICES) as book:
        yield [partial(_gated_run, book, gates_tools)] * lanes


@contextmanager
def gate_without_appends(store, lanes, gates_tools):
    """All that the gate does but for storing it."""
    with Ledger(store.db, prices=PRICES) as book:
        book._context.store.append = lambda records, changes: None
        yield [partial(_gated_run, book, gates_tools)] * lanes


class _AppendsAlone:
    """Stores a run that was drafted beforehand, commit by commit."""

    def __init__(self, book, gates_tools):
        self._book, self._gates_tools, self._store = book, gates_tools, book._context.store

    def prepare(self, steps):
        self._appends = []
        with patch.object(self._store, "append", lambda *append: self._appends.append(append)):
            self._length = _gated_run(self._book, self._gates_tools, steps)

    def __call__(self, steps):
        assert len(self._appends) > 2 * steps
        for append in self._appends:
            self._store.append(*append)
        return self._length


@contextmanager
def appends_alone(store, lanes, gates_tools):
    with Ledger(store.db, prices=PRICES) as book:
        yield [_AppendsAlone(book, gates_tools) for _ in range(lanes)]


@contextmanager
def driver(store, lanes, accounted=True):
    """Unaccounted, the model is a plain function, as it is for the peers, and its text is stored
    in the decision. A step is then two commits."""

    def look_up(page: int, why: str = "") -> dict:
        return search(page)

    def go(steps):
        history = [PROMPT]

        def agent(turn):
            if turn.steps:
                history.append(turn.steps[-1].result)
            if len(turn.steps) == steps:
                return Complete(len(history))
            history.append(_ask(turn.model_call, history) if accounted else model(history))
            why = {} if accounted else {"why": history[-1]["content"]}
            return Call("look_up", history[-1]["tool_calls"][0]["args"] | why)

        return Driver(book, agent, [look_up]).run("bench", PROMPT, LIMITS).result

    with Ledger(store.db, prices=PRICES) as book:
        yield [go] * lanes


@contextmanager
def raw_commits(store, lanes, commits):
    """The step's two messages, cut into single-row inserts that each commit."""
    is_sqlite = store.kind == "sqlite"
    insert = f"INSERT INTO parts VALUES ({', '.join(['?' if is_sqlite else '%s'] * 3)})"

    def go(connection, steps):
        run_id, history = uuid.uuid4().hex, [PROMPT]
        for step in range(steps):
            history += model(history), search(step)
            text = json.dumps(history[-2:])
            width = len(text) // commits + 1
            for part in range(commits):
                connection.execute(
                    insert, (run_id, step * commits + part, text[part * width :][:width])
                )
        return len(history)

    with ExitStack() as stack:
        connect = partial(store.connect, isolation_level=None) if is_sqlite else store.connect
        connections = [stack.enter_context(closing(connect())) for _ in range(lanes)]
        if is_sqlite:
            connections[0].executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")
        connections[0].execute(
            "CREATE TABLE IF NOT EXISTS parts (run text, n int, body text, PRIMARY KEY (run, n))"
        )
        yield [partial(go, connection) for connection in connections]


@contextmanager
def dbos(store, lanes):
    from dbos import DBOS

    url = store.db
    if store.kind == "sqlite":
        url = f"sqlite:///{store.db}"
        with closing(store.connect()) as connection:
            connection.execute("PRAGMA journal_mode = WAL")  # faster than its default
    settings = {"enable_otlp": False, "run_admin_server": False, "log_level": "ERROR"}
    names = {"name": "bench", "application_version": "1", "executor_id": str(os.getpid())}
    DBOS(config={**names, "system_database_url": url, **settings})
    ask, use = DBOS.step()(model), DBOS.step()(search)

    @DBOS.workflow()
    def go(steps):
        return loop(steps, ask, use)

    try:
        DBOS.launch()
        yield [go] * lanes
    finally:
        DBOS.destroy(destroy_registry=True)


@contextmanager
def langgraph(store, lanes):
    """With its delta channel, which stores only what each step adds, and is its fastest."""
    from langchain_core.messages import AIMessage, ToolMessage
    from langgraph.channels import DeltaChannel
    from langgraph.checkpoint.postgres import PostgresSaver
    from langgraph.checkpoint.sqlite import SqliteSaver
    from langgraph.graph import END, START, StateGraph

    def extend(messages, writes):
        return messages + [message for write in writes for message in write]

    class State(TypedDict):
        messages: Annotated[list, DeltaChannel(extend)]

    def ask(state):
        reply = model(state["messages"])
        return {"messages": [AIMessage(reply["content"], tool_calls=reply["tool_calls"])]}

    def use(state):
        result = search(**state["messages"][-1].tool_calls[0]["args"])
        return {"messages": [ToolMessage(result["content"], tool_call_id=result["tool_call_id"])]}

    def after_use(state, config):
        return END if len(state["messages"]) > 2 * config["configurable"]["steps"] else "ask"

    def go(graph, steps):
        own = {"thread_id": uuid.uuid4().hex, "steps": steps}
        config = {"configurable": own, "recursion_limit": 2 * steps + 10}
        return len(graph.invoke({"messages": [PROMPT]}, config, durability="sync")["messages"])

    builder = StateGraph(State).add_node(ask).add_node(use)
    builder.add_edge(START, "ask").add_edge("ask", "use").add_conditional_edges("use", after_use)
    with ExitStack() as stack:
        if store.kind == "sqlite":
            savers = [SqliteSaver(stack.enter_context(closing(store.connect())))]
        else:
            connect = partial(PostgresSaver.from_conn_string, store.db)
            savers = [stack.enter_context(connect()) for _ in range(lanes)]
        savers[0].setup()
        yield [partial(go, builder.compile(checkpointer=saver)) for saver in savers]


PEER, GATED_TOOL = "DBOS, 2 commits", "Gate with a gated tool, 4 commits"
CONTENDERS = {
    "Raw inserts, 2 commits": partial(raw_commits, commits=2),
    "Raw inserts, 4 commits": partial(raw_commits, commits=4),
    PEER: dbos,
    "LangGraph": langgraph,
    "Gate, 2 commits": partial(gate, gates_tools=False),
    GATED_TOOL: gate,
    "Driver, accounted model": driver,
    "Driver, plain function": partial(driver, accounted=False),
    "2 commits: storing alone": partial(appends_alone, gates_tools=False),
    "2 commits: all but storing": partial(gate_without_appends, gates_tools=False),
    "4 commits: storing alone": partial(appends_alone, gates_tools=True),
    "4 commits: all but storing": partial(gate_without_appends, gates_tools=True),
}
