import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain_core.runnables import ConfigurableField
from langchain_openai import AzureChatOpenAI, OpenAIEmbeddings

from ledger import Halted, Limits
from tests.frameworks.kits import langchain_model
from tests.frameworks.model import play
from tests.support.ledger_reader import rows

each_wire = pytest.mark.parametrize("wire", ["chat", "responses", "messages"])


@pytest.fixture(autouse=True)
def _answers(provider):
    play(provider, lambda n: [])


def calls(db):
    return tuple(rows(db, "SELECT model_calls, input_tokens FROM runs")[0])


@each_wire
def test_the_original_model_stays_unguarded(book, db, provider, wire):
    original = langchain_model(provider.url, wire)
    wrapped = book.wrap(original)

    with book.run("support"):
        assert original.invoke("Hello").text == wrapped.invoke("Hello").text == "Done."

    assert (len(provider.requests), calls(db)) == (2, (1, 100))


@each_wire
def test_models_derived_from_a_wrapped_one_are_guarded_once(book, db, provider, wire):
    model = book.wrap(langchain_model(provider.url, wire))
    configurable = model.configurable_fields(max_tokens=ConfigurableField(id="cap"))
    derived = [
        book.wrap(model),
        model.bind(max_tokens=99),
        model.model_copy(update={"max_tokens": 99}),
        configurable.with_config(cap=99),
    ]

    with book.run("support"):
        for each in derived:
            each.invoke("Hello")
        asyncio.run(derived[-1].ainvoke("Hello"))

    assert calls(db) == (5, 500)


@each_wire
def test_retries_and_fallbacks_send_nothing_after_a_halt(book, provider, wire):
    model = book.wrap(langchain_model(provider.url, wire))
    retrying = model.with_retry(stop_after_attempt=2, exponential_jitter_params={"max": 0})

    with pytest.raises(Halted), book.run("support", Limits(max_model_calls=2)):
        retrying.with_fallbacks([model]).batch(["Hello"] * 5)

    assert len(provider.requests) == 2


def test_a_model_bound_to_a_run_works_from_a_bare_thread(book, db, provider):
    with book.run("support") as run, ThreadPoolExecutor() as pool:
        model = book.wrap(langchain_model(provider.url, "chat"), run=run)
        pool.submit(model.invoke, "Hello").result()

    assert calls(db) == (1, 100)


def test_azure_models_and_embeddings_are_counted(book, db, provider):
    azure = AzureChatOpenAI(
        azure_endpoint=provider.url, api_key="none", api_version="2024-10-21", model="house"
    )
    embeddings = OpenAIEmbeddings(
        base_url=provider.url, api_key="none", model="house", check_embedding_ctx_length=False
    )
    with book.run("support"):
        book.wrap(azure).invoke("Hello")
        usage = {"prompt_tokens": 7, "total_tokens": 7}
        provider.answers({"data": [{"index": 0, "embedding": [0.5]}], "usage": usage})
        assert book.wrap(embeddings).embed_query("Hello") == [0.5]

    assert calls(db) == (2, 107)


def test_a_runnable_that_is_no_model_is_refused_with_the_fix(book, provider):
    with pytest.raises(TypeError, match="before bind_tools"):
        book.wrap(langchain_model(provider.url, "chat").with_retry())
