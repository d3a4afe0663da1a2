"""An application's own loop, in a process that also has a framework's tools."""

from openai import OpenAI

from ledger import Ledger
from tests.conftest import PRICES
from tests.support.ledger_reader import rows
from tests.support.provider import chat_reply


def test_a_frameworks_tool_of_the_same_name_does_not_prove_that_none_ran(sqlite_db, provider):
    from langchain_core.tools import StructuredTool

    provider.answers(chat_reply(tools=[("c1", "own_search", {})]))
    with Ledger(sqlite_db, prices=PRICES, tool_prices={"own_search": "0.25"}) as book:
        decorated = book.tool(name="own_search")(lambda: None)
        unused = StructuredTool.from_function(decorated, None, "own_search", "-")
        chat = book.wrap(OpenAI(base_url=f"{provider.url}/v1", api_key="none")).chat.completions
        with book.run("plain"):
            asked = chat.create(model="house", messages=[]).choices[0].message
            result = {"role": "tool", "tool_call_id": "c1", "content": "from another function"}
            provider.answers(chat_reply())
            chat.create(model="house", messages=[asked.to_dict(), result])

    sql = "SELECT name, outcome, not_run, cost_micros FROM tool_calls"
    assert rows(sqlite_db, sql) == [(unused.name, "tool_result", None, 250_000)]
