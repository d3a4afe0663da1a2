"""A framework's tools are known without a search for each run, and after `gc.freeze()`."""

import copy
import gc
import inspect
from dataclasses import dataclass

import pytest

from ledger import Ledger
from ledger.frameworks.instances import Instances, instances_of
from tests.conftest import PRICES
from tests.support.ledger_reader import rows
from tests.support.processes import run_children
from tests.support.provider import chat_reply


def test_instances_are_followed_after_one_search(monkeypatch):
    @dataclass
    class Tool:
        name: str

    old, signature = Tool("old"), inspect.signature(Tool)
    instances = Instances(Tool)
    monkeypatch.delattr(gc, "get_referrers")

    class Later(Tool):
        pass

    kept = [Later(name="later"), copy.copy(old)]
    Tool("dropped")

    assert sorted(map(id, instances)) == sorted(map(id, [old, *kept]))
    assert (instances.is_complete, inspect.signature(Tool)) == (True, signature)


@pytest.mark.parametrize(
    ("is_decorated_first", "has_twin", "not_run"),
    [(True, False, "run_ended"), (True, True, None), (False, True, None)],
)
def test_a_frozen_tool_of_the_same_name_may_have_run(
    sqlite_db, provider, is_decorated_first, has_twin, not_run
):
    from langchain_core.tools import StructuredTool
    from openai import OpenAI

    provider.answers(chat_reply(tools=[("c1", "frozen_mail", {})]))

    def application():
        instances_of.cache_clear()
        gc.unfreeze()
        with Ledger(sqlite_db, prices=PRICES) as book:
            decorate = book.tool(name="frozen_mail")
            tools = [decorate(lambda: None)] if is_decorated_first else []
            if has_twin:
                tools.append(StructuredTool.from_function(lambda: None, None, "frozen_mail", "-"))
            gc.freeze()
            tools.append(decorate(lambda: None))
            client = book.wrap(OpenAI(base_url=f"{provider.url}/v1", api_key="none"))
            with book.run("mail"):
                client.chat.completions.create(model="house", messages=[])

    assert run_children(application) == [0]
    assert rows(sqlite_db, "SELECT not_run FROM tool_calls") == [(not_run,)]
