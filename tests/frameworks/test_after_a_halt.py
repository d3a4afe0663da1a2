"""A batch of two: the refund runs, and then time is up before the mail is entered."""

import runpy
import threading
from functools import wraps
from pathlib import Path

import pytest

from ledger import ApprovalNeeded, ApprovalRejected, Halted, Ledger, LedgerError, Limits, tool
from ledger.queries.run.tool_results import NOT_KEPT, NOT_RUN, UNKNOWN
from tests.conftest import PRICES
from tests.frameworks import kits
from tests.frameworks.kits import GOAL, langchain_model, sdk_client
from tests.frameworks.model import play
from tests.support.ledger_reader import findings, rows
from tests.support.processes import PATIENCE_SECONDS
from tests.support.provider import Response

RECIPES = runpy.run_path(str(Path(__file__).parents[2] / "docs/examples/after_a_halt.py"))


def pydantic_ai(book, url, tools):
    from pydantic_ai import Agent, capture_run_messages
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    provider = OpenAIProvider(openai_client=sdk_client(book, url, "chat"))
    agent = Agent(OpenAIChatModel("house", provider=provider), tools=tools)

    def begin(kept):
        with capture_run_messages() as messages:
            try:
                agent.run_sync(GOAL)
            finally:
                kept += messages

    return begin, lambda history: agent.run_sync(message_history=history).output


def openai_agents(book, url, tools):
    import agents

    agents.set_tracing_disabled(True)
    model = agents.OpenAIChatCompletionsModel("house", sdk_client(book, url, "chat"))
    raising = [agents.function_tool(each, failure_error_function=None) for each in tools]
    agent = agents.Agent(name="a", model=model, tools=raising)

    def begin(kept):
        class Keep(agents.RunHooks):
            async def on_llm_start(self, context, agent, system_prompt, input_items):
                kept[:] = input_items

            async def on_llm_end(self, context, agent, response):
                kept.extend(response.to_input_items())

        agents.Runner.run_sync(agent, GOAL, hooks=Keep())

    return begin, lambda history: agents.Runner.run_sync(agent, history).final_output


def langchain(book, url, tools):
    from langchain.agents import create_agent
    from langgraph.checkpoint.memory import InMemorySaver

    model, config = book.wrap(langchain_model(url, "chat")), {"configurable": {"thread_id": "1"}}
    agent = create_agent(model, tools, checkpointer=InMemorySaver())

    def begin(kept):
        try:
            agent.invoke({"messages": [GOAL]}, config)
        finally:
            kept += agent.get_state(config).values["messages"]

    return begin, lambda history: agent.invoke({"messages": history}, config)["messages"][-1].text


def results_in(request):
    messages = request.body["messages"]
    return [(m["tool_call_id"], m["content"]) for m in messages if m["role"] == "tool"]


def refuse_unanswered_calls(provider):
    answer = provider.script

    def script(request):
        asked = [c["id"] for m in request.body["messages"] for c in m.get("tool_calls") or ()]
        if sorted(asked) != sorted(call_id for call_id, _ in results_in(request)):
            return Response({"error": {"message": "each tool call needs one result"}}, 400)
        return answer(request)

    provider.script = script


@pytest.mark.parametrize("kit", [pydantic_ai, openai_agents, langchain])
def test_a_mended_history_goes_on_and_no_tool_runs_twice(book, db, provider, clock, kit):
    ran, refunded = [], threading.Event()

    @book.tool
    def refund(order: str) -> str:
        """Refund an order."""
        ran.append("refund")
        clock.advance(minutes=2)
        return f"{order} refunded"

    @book.tool
    def mail(order: str) -> str:
        """Tell the customer."""
        ran.append("mail")
        return "sent"

    def in_order(gated):
        @wraps(gated)
        def call(order: str) -> str:
            assert gated is refund or refunded.wait(PATIENCE_SECONDS)
            try:
                return gated(order)
            finally:
                refunded.set()

        return call

    batch = [("refund", {"order": "A1"}), ("mail", {"order": "A1"})]
    play(provider, lambda number: batch if number == 1 else [])
    refuse_unanswered_calls(provider)
    begin, go_on = kit(book, provider.url, [in_order(refund), in_order(mail)])
    history = []
    with pytest.raises(Halted), book.run("support", Limits(max_elapsed_time="1m")) as run:
        begin(history)

    book.reopen(run.id, Limits(max_elapsed_time="1h"), by="ops")
    with book.resume(run.id):
        if kit is langchain:  # that the mock does refuse such a history
            with pytest.raises(Exception, match="needs one result"):
                book.wrap(langchain_model(provider.url, "chat")).invoke(history)
        assert go_on(RECIPES[f"mend_{kit.__name__}"](book, run.id, history)) == "Done."
    expected = {"call_1_0": "A1 refunded", "call_1_1": NOT_RUN}
    assert (dict(results_in(provider.requests[-1])), ran) == (expected, ["refund"])
    assert findings(db) == []


@pytest.mark.parametrize(("content", "result"), [(True, '{"ok": true}'), (False, NOT_KEPT)])
def test_each_call_is_told_only_what_the_log_knows_of_it(db, provider, content, result):
    from openai import OpenAI

    play(provider, lambda number: [("refund", {"order": "A1"})] * 2)
    with Ledger(db, prices=PRICES, content=content) as book:

        @book.tool
        def refund(order: str):
            return {"ok": True}

        client = book.wrap(OpenAI(base_url=f"{provider.url}/v1", api_key="none"))
        with book.run("support") as run:
            client.chat.completions.create(model="house", messages=[])
            refund("A1")
        calls = [("refund", {"order": order}) for order in ("A1", "A1", "B2")]
        assert book.tool_results(run.id, calls) == [result, NOT_RUN, UNKNOWN]


def needing_a_person(book, provider, paid):
    @book.tool(needs_approval=True)
    def refund(order: str) -> str:
        """Refund an order."""
        paid.append(order)
        return f"{order} refunded"

    play(provider, lambda number: [("refund", {"order": "A1"})] if number == 1 else [])
    return refund


@pytest.mark.parametrize("kit", [pydantic_ai, openai_agents, langchain])
def test_a_mended_history_has_the_result_of_an_approved_call(book, db, provider, kit):
    paid, history = [], []
    refund = needing_a_person(book, provider, paid)
    refuse_unanswered_calls(provider)
    begin, go_on = kit(book, provider.url, [refund])
    with pytest.raises(ApprovalNeeded), book.run("support", key="chat") as run:
        begin(history)
    book.approve(run.id, by="ops", arguments={"order": "A2"})
    with book.run("support", key="chat") as run:
        book.run_approved(run, [refund])
        assert go_on(RECIPES[f"mend_{kit.__name__}"](book, run.id, history)) == "Done."
    assert results_in(provider.requests[-1]) == [("call_1_0", "A2 refunded")]
    assert (paid, findings(db)) == (["A2"], [])


@pytest.mark.parametrize("db", ["sqlite"], indirect=True)
@pytest.mark.parametrize("kit", [pydantic_ai, openai_agents, langchain])
def test_a_mended_history_has_a_rejection_and_says_what_did_not_run(book, db, provider, kit):
    paid, history = [], []
    begin, go_on = kit(book, provider.url, [needing_a_person(book, provider, paid)])
    batch = [("refund", {"order": order}) for order in ("A1", "A2")]
    play(provider, lambda number: batch if number == 1 else [])
    with pytest.raises(ApprovalNeeded), book.run("support", key="chat") as run:
        begin(history)
    book.reject(run.id, by="ops", note="offer a voucher", go_on=True)
    with book.run("support", key="chat") as run:
        rejected = book.run_approved(run, [])
        go_on(RECIPES[f"mend_{kit.__name__}"](book, run.id, history))
    told = dict(results_in(provider.requests[-1]))
    assert told.pop(rejected.call_id) == rejected.result and "voucher" in rejected.result
    assert (list(told.values()), paid, findings(db)) == ([NOT_RUN], [], [])
    assert sorted(rows(db, "SELECT not_run FROM tool_calls")) == [("approval",), ("not_entered",)]


@pytest.mark.parametrize("db", ["sqlite"], indirect=True)
def test_a_call_left_open_did_not_run_only_if_nothing_else_could_run_it(book, provider):
    from openai import OpenAI

    refund = needing_a_person(book, provider, [])
    _others = book.tool(name="post")(lambda: None), tool(name="file")(lambda: None)
    batch = [("refund", {"order": "A1"}), ("post", {}), ("file", {}), ("undecorated", {})]
    play(provider, lambda number: batch if number == 1 else batch[:1])
    client = book.wrap(OpenAI(base_url=f"{provider.url}/v1", api_key="none"))

    def turn(error):
        with pytest.raises(error), book.run("support", key="chat") as run:
            client.chat.completions.create(model="house", messages=[])
            refund("A1")
        return run.id

    run_id = turn(ApprovalNeeded)
    assert book.tool_results(run_id, batch) == [NOT_RUN, NOT_RUN, UNKNOWN, UNKNOWN]
    book.reject(run_id, by="ops", note="too much", go_on=True)
    assert "too much" in book.tool_results(turn(ApprovalRejected), batch[:1])[0]


@pytest.mark.parametrize("kit", [kits.pydantic_ai, kits.openai_agents, kits.langchain])
def test_no_retry_or_fallback_gets_past_a_wait_for_a_person(book, db, provider, kit):
    paid = []
    ways = kit(book, provider.url, "chat", [needing_a_person(book, provider, paid)], stubborn=True)
    with pytest.raises(ApprovalNeeded), book.run("support", key="chat"):
        ways.go("streamed")
    assert (paid, len(provider.requests), findings(db)) == ([], 1, [])


@pytest.mark.parametrize("stop", [Halted, ConnectionError])
@pytest.mark.parametrize("is_repeated", [False, True])
def test_a_tool_that_a_stopped_turn_never_entered_did_not_run(
    db, provider, clock, stop, is_repeated
):
    from openai import OpenAI

    batch = [("mail", {"order": "A1"})]
    play(provider, lambda number: batch)
    limits = Limits(max_active_time="1m", max_tool_calls=1, tools={"mail": {"max_calls": 1}})
    with Ledger(db, prices=PRICES, clock=clock, tool_prices={"mail": "1"}) as book:

        @book.tool
        def mail(order: str, copy: bool = False):
            return "sent"

        client = book.wrap(OpenAI(base_url=f"{provider.url}/v1", api_key="none"))
        with pytest.raises(stop), book.run("support", limits, key="chat") as run:
            client.chat.completions.create(model="house", messages=[])
            if stop is ConnectionError:
                raise ConnectionError
            clock.advance(minutes=2)
            mail("A1")
        with book.run("support", key="chat") as run:
            if is_repeated:
                mail("A1", copy=False)
        assert book.tool_results(run.id, batch) == ["sent" if is_repeated else NOT_RUN]
        book.finish(run.id)
        assert book.cost()["total"]["cost_micros"] == 200 + 1_000_000 * is_repeated
        assert book.runs()[0]["tool_calls"] == is_repeated
        with pytest.raises(LedgerError, match="there is no run"):
            book.tool_results("nope", batch)
    assert findings(db) == []
