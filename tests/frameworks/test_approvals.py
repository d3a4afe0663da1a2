"""Approval flows on the real frameworks: the record against what really ran."""

import asyncio
import gc
import json

import pytest

from cli.main import main
from ledger import Halted, Ledger, Limits
from tests.frameworks import kits
from tests.frameworks.model import play
from tests.support.ledger_reader import findings, rows

ONCE = Limits(tools={"refund": {"max_calls": 1}}, max_consecutive_tool_failures=2)
THREAD = {"configurable": {"thread_id": "1"}}


@pytest.fixture
def cli(db, capsys):
    def call(*arguments):
        assert main(["--db", db, *arguments]) == 0
        out = capsys.readouterr().out
        return json.loads(out) if "--json" in arguments else out

    return call


@pytest.fixture(autouse=True)
def _one_refund(provider):
    play(provider, lambda n: [("refund", {"cents": 900})] if n == 1 else [])


def refunding(paid, pause=lambda: None):
    def refund(cents: int) -> str:
        """Pay money back."""
        pause()
        paid.append(cents)
        return "sent"

    return refund


def graph(book, url, tool, middleware=()):
    from langchain.agents import create_agent
    from langgraph.checkpoint.memory import InMemorySaver

    model = book.wrap(kits.langchain_model(url, "chat"))
    return create_agent(model, [tool], middleware=middleware, checkpointer=InMemorySaver())


# Each flow gives two functions: one runs until the pause, and one resumes with a decision.
def langchain_review(book, url, paid, decorate):
    from langchain.agents.middleware import HumanInTheLoopMiddleware
    from langgraph.types import Command

    agent = graph(
        book, url, decorate(refunding(paid)), [HumanInTheLoopMiddleware({"refund": True})]
    )
    more = {"edit": {"edited_action": {"name": "refund", "args": {"cents": 12}}}}

    def resume(_, decision):
        answer = {"type": decision, **more.get(decision, {})}
        agent.invoke(Command(resume={"decisions": [answer]}), THREAD)

    return lambda: agent.invoke({"messages": ["go"]}, THREAD), resume


def langgraph_interrupt(book, url, paid, decorate):
    from langgraph.types import Command, interrupt

    agent = graph(book, url, decorate(refunding(paid, lambda: interrupt("approve?"))))
    return (
        lambda: agent.invoke({"messages": ["go"]}, THREAD),
        lambda *_: agent.invoke(Command(resume=True), THREAD),
    )


def pydantic_flow(book, url, function, requires_approval=False):
    import pydantic_ai as ai
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    provider = OpenAIProvider(openai_client=kits.sdk_client(book, url, "chat"))
    agent = ai.Agent(
        OpenAIChatModel("house", provider=provider),
        tools=[ai.Tool(function, requires_approval=requires_approval)],
        output_type=[str, ai.DeferredToolRequests],
    )
    answers = {"approve": True, "reject": ai.ToolDenied("Not today.")}
    answers["edit"] = ai.ToolApproved(override_args={"cents": 12})

    def resume(first, decision):
        results = ai.DeferredToolResults(
            approvals={call.tool_call_id: answers[decision] for call in first.output.approvals},
            calls={call.tool_call_id: "sent by the bank" for call in first.output.calls},
        )
        agent.run_sync(message_history=first.all_messages(), deferred_tool_results=results)

    return lambda: agent.run_sync("go"), resume


def pydantic_declared(book, url, paid, decorate):
    return pydantic_flow(book, url, decorate(refunding(paid)), requires_approval=True)


def pydantic_raised(book, url, paid, decorate):
    from pydantic_ai import ApprovalRequired, RunContext

    def refund(context: RunContext, cents: int) -> str:
        if not context.tool_call_approved:
            raise ApprovalRequired
        paid.append(cents)
        return "sent"

    return pydantic_flow(book, url, decorate(refund))


def agents_sdk(book, url, paid, decorate):
    import agents

    agents.set_tracing_disabled(True)
    agent = agents.Agent(
        name="support",
        model=agents.OpenAIResponsesModel("house", kits.sdk_client(book, url, "responses")),
        tools=[agents.function_tool(decorate(refunding(paid)), needs_approval=True)],
    )

    def resume(first, decision):
        state, (asked,) = first.to_state(), first.interruptions
        if decision == "approve":
            state.approve(asked)
        else:
            state.reject(asked, rejection_message="Not today.")
        agents.Runner.run_sync(agent, state)

    return lambda: agents.Runner.run_sync(agent, "go"), resume


PAID = {"approve": [900], "edit": [12], "reject": []}
FLOWS = [
    *(
        (flow, each)
        for flow in (langchain_review, pydantic_declared, pydantic_raised)
        for each in PAID
    ),
    (langgraph_interrupt, "approve"),
    (agents_sdk, "approve"),
    (agents_sdk, "reject"),
]


def tool_calls(cli, run):
    return [i for i in cli("show", run.id, "--json")["timeline"] if i["kind"] == "tool_call"]


@pytest.mark.parametrize(("flow", "decision"), FLOWS)
def test_the_record_is_what_ran(book, db, provider, cli, flow, decision):
    paid = []
    begin, resume = flow(book, provider.url, paid, book.tool)

    with book.run("support", ONCE) as run:
        resume(begin(), decision)

    assert paid == PAID[decision]
    (row,), (call,) = cli("tools", "--json"), tool_calls(cli, run)
    assert (row["calls"], row["done"], row["refused"]) == (1, len(paid), 1 - len(paid))
    assert ("did not run" in cli("show", run.id)) == (decision == "reject")
    if decision == "edit":
        assert call["arguments"]["value"] == {"cents": 12}
        assert "900" in call["asked_arguments"]["value"]
    else:
        assert call["asked_arguments"] is None
    before = rows(db, "SELECT * FROM tool_calls")
    cli("rebuild")
    assert rows(db, "SELECT * FROM tool_calls") == before
    assert findings(db) == []


@pytest.mark.parametrize("flow", dict(FLOWS))
def test_a_call_that_a_later_run_resumes_is_done_and_paid_once(db, provider, cli, flow):
    book, paid = Ledger(db, tool_prices={"refund": "0.01"}), []
    begin, resume = flow(book, provider.url, paid, book.tool)

    with book.run("support", ONCE) as first:
        paused = begin()
    with book.run("support", ONCE):
        resume(paused, "approve")
    book.close()

    (row,) = cli("tools", "--json")
    assert paid == [900]
    assert (row["done"], row["failed"], row["unknown"], row["cost_micros"]) == (1, 0, 0, 10_000)
    assert (row["calls"], row["refused"], row["paused"]) == (1, 0, 1)
    assert cli("show", first.id, "--json")["unknown_tools"] == []
    assert findings(db) == []


@pytest.mark.parametrize("flow", dict(FLOWS))
def test_a_call_that_a_sibling_resumes_counts_once_for_their_parent(book, db, provider, cli, flow):
    paid = []
    begin, resume = flow(book, provider.url, paid, book.tool)

    with pytest.raises(Halted) as halt, book.run("case", ONCE) as case:
        with book.run("ask", parent=case) as first:
            paused = begin()
        with book.run("pay", parent=case):
            resume(paused, "approve")
        with book.run("again", parent=case) as again, again.tool_call("refund"):
            paid.append("twice")

    assert (paid, halt.value.reason, findings(db)) == ([900], "limit_tool_calls", [])
    assert "paused" in cli("show", first.id)


def test_a_run_that_ends_at_a_review_is_replayed(book, provider):
    def work():
        begin, _ = pydantic_declared(book, provider.url, [], book.tool)
        begin()

    with book.run("support") as run:
        work()

    assert book.replay(run.id, work).divergence is None


@pytest.mark.parametrize("flow", [langgraph_interrupt, pydantic_raised])
def test_a_pause_is_replayed_and_tried_under_other_limits(book, provider, cli, flow):
    paid = []

    def work():
        begin, resume = flow(book, provider.url, paid, book.tool)
        resume(begin(), "approve")

    with book.run("support") as run:
        work()

    assert book.replay(run.id, work).divergence is None
    assert paid == [900]
    assert '"halts"' not in json.dumps(cli("whatif", "--set", "max_tool_calls=1", "--json")["runs"])


def test_a_deferred_result_is_only_observed(book, provider, cli):
    from pydantic_ai import CallDeferred

    def defer():
        raise CallDeferred

    begin, resume = pydantic_flow(book, provider.url, book.tool(refunding([], defer)))
    with book.run("support", ONCE) as run:
        paused = begin()
        assert [(c["result"], c["cause"]) for c in cli("tools", run.id, "--json")] == [
            ("paused", "deferred")
        ]
        resume(paused, "approve")

    assert [(t["done"], t["observed"]) for t in cli("tools", "--json")] == [(1, 1)]


@pytest.mark.parametrize(("decision", "result"), [("approve", "done"), ("reject", "refused")])
def test_an_undecorated_tool_is_read_from_the_traffic(book, provider, cli, decision, result):
    gc.collect()  # the agents of earlier tests
    paid, _namesake = [], book.tool(refunding([]))
    begin, resume = langchain_review(book, provider.url, paid, lambda function: function)

    with book.run("support") as run:
        resume(begin(), decision)

    assert paid == PAID[decision]
    assert [(c["result"], c["observed"]) for c in cli("tools", run.id, "--json")] == [
        (result, True)
    ]
    assert ("(observed)" in cli("tools", run.id)) == (result == "done")
    del begin, resume
    gc.collect()


def test_a_result_from_who_knows_where_is_neither_done_nor_refused(book, provider, cli):
    play(provider, lambda n: [("wire", {})] if n == 1 else [])
    _wire = book.tool(name="wire")(refunding([]))
    client = kits.sdk_client(book, provider.url, "chat")

    async def loop():
        reply = await client.chat.completions.create(model="house", messages=[])
        message = reply.choices[0].message
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "sent"}
        await client.chat.completions.create(model="house", messages=[message, result])

    with book.run("support") as run:
        asyncio.run(loop())

    (call,) = cli("tools", run.id, "--json")
    assert (call["result"], call["cause"]) == ("unknown", "not_entered")


@pytest.mark.parametrize("kit", [kits.langchain, kits.pydantic_ai, kits.openai_agents])
def test_arguments_that_do_not_validate_run_nothing(book, provider, cli, kit):
    play(provider, lambda n: [("refund", {"cents": "many"})] if n == 1 else [])
    paid = []

    with book.run("support") as run:
        kit(book, provider.url, "chat", [book.tool(refunding(paid))]).go("awaited")

    (call,) = cli("tools", run.id, "--json")
    assert (paid, call["result"], call["cause"]) == ([], "refused", "not_entered")


def test_of_two_reviewed_calls_the_one_that_ran_is_done(book, provider, cli):
    from langchain.agents.middleware import HumanInTheLoopMiddleware
    from langgraph.types import Command

    play(provider, lambda n: [("refund", {"cents": c}) for c in (1, 2)] if n == 1 else [])
    review = HumanInTheLoopMiddleware({"refund": True})
    agent = graph(book, provider.url, book.tool(refunding([])), [review])
    edit = {"type": "edit", "edited_action": {"name": "refund", "args": {"cents": 1}}}

    with book.run("support") as run:
        agent.invoke({"messages": ["go"]}, THREAD)
        agent.invoke(Command(resume={"decisions": [{"type": "reject"}, edit]}), THREAD)

    assert [call["result"] for call in cli("tools", run.id, "--json")] == ["refused", "done"]


def test_a_command_to_the_parent_graph_is_no_failure(book, cli):
    from langgraph.errors import ParentCommand
    from langgraph.types import Command

    @book.tool
    def hand_over():
        raise ParentCommand(Command(goto="billing", graph=Command.PARENT))

    def work():
        with pytest.raises(ParentCommand) as raised:
            hand_over()
        assert raised.value.args[0].goto == "billing"

    with book.run("support") as run:
        work()

    assert [call["result"] for call in cli("tools", run.id, "--json")] == ["done"]
    assert book.replay(run.id, work).divergence is None


def test_the_run_page_says_what_did_not_run(book, provider, cli, tmp_path):
    begin, resume = langchain_review(book, provider.url, [], book.tool)
    with book.run("support") as run:
        resume(begin(), "reject")

    cli("show", run.id, "--html", str(tmp_path / "run.html"))

    assert "did not run" in (tmp_path / "run.html").read_text()
