"""pydantic-ai and LangChain on Google's and Amazon's SDKs."""

import asyncio
import gc

import pytest

from ledger import Halted, Limits
from tests.support import bedrock, gemini
from tests.support.ledger_reader import findings, rows

pytestmark = pytest.mark.filterwarnings("ignore:The 'initial' parameter")


@pytest.fixture
def db(sqlite_db):
    return sqlite_db


def look(a: int = 0) -> str:
    """Look it up."""
    return "nothing"


def with_pydantic_ai(book, url, cloud):
    from pydantic_ai import Agent

    if cloud == "google":
        from pydantic_ai.models.google import GoogleModel
        from pydantic_ai.providers.google import GoogleProvider

        client = book.wrap(gemini.client_at(url))
        model = GoogleModel("house", provider=GoogleProvider(client=client))
    else:
        from pydantic_ai.models.bedrock import BedrockConverseModel
        from pydantic_ai.providers.bedrock import BedrockProvider

        client = book.wrap(bedrock.boto_client(url))
        model = BedrockConverseModel("house", provider=BedrockProvider(bedrock_client=client))
    return lambda: Agent(model, tools=[look]).run("Hello")


def with_langchain(book, url, cloud):
    from langchain.agents import create_agent

    if cloud == "google":
        google = pytest.importorskip("langchain_google_genai")
        model = google.ChatGoogleGenerativeAI(model="house", api_key=gemini.KEY, base_url=url)
    else:
        model = pytest.importorskip("langchain_aws").ChatBedrockConverse(
            model="house",
            provider="anthropic",
            client=bedrock.boto_client(url),
            bedrock_client=bedrock.boto_client(url, "bedrock"),
        )
    model = book.wrap(model)
    gc.collect()  # the original would close its connections
    return lambda: create_agent(model, [look]).ainvoke({"messages": [("user", "Hello")]})


@pytest.mark.parametrize("cloud", ["google", "amazon"])
@pytest.mark.parametrize("framework", [with_pydantic_ai, with_langchain])
def test_a_loop_is_halted_charged_and_replayed(book, db, provider, framework, cloud):
    provider.script = lambda request: (
        gemini.reply(gemini.call("look", a=1))  # with no id, so a framework makes one up
        if cloud == "google"
        else bedrock.converse_reply(f"t{len(provider.requests)}")
    )
    ask = framework(book, provider.url, cloud)

    async def agent():
        await ask()

    with pytest.raises(Halted, match="loop_detected"):
        with book.run("task", Limits(max_cost="1", max_output_tokens_per_call=50)) as run:
            asyncio.run(agent())
    assert book.replay(run.id, agent)
    assert rows(db, "SELECT cost_micros FROM model_calls") == [(200,)] * len(provider.requests)
    assert findings(db) == []
