"""A cap goes where the server reads it, and no key that we add breaks a request."""

import openai
import pytest

from ledger import Ledger, Limits, Price
from ledger.providers.openai_chat import ChatCompletions
from tests.ledger.providers.dialects import CHAT, HELLO, Caller, column, logged
from tests.support.ledger_reader import findings
from tests.support.provider import Response

CAPPED = Limits(max_output_tokens_per_call=9)
NEWER = {"max_completion_tokens": 70}


def refuse(provider, *keys):
    def script(request):
        if key := next((key for key in keys if key in request.body), None):
            return Response({"error": {"message": f"Unrecognized request argument: {key}"}}, 400)
        return CHAT.answer(stream=bool(request.body.get("stream")))

    provider.script = script


@pytest.mark.parametrize(
    ("host", "body", "keys"),
    [
        ("api.deepseek.com", {"model": "deepseek", **NEWER}, {"max_tokens", *NEWER}),
        ("api.openai.com", {"model": "gpt-5", **NEWER}, {*NEWER}),
        ("api.groq.com", {"model": "llama", **NEWER}, {*NEWER}),
        ("api.openai.com", {"model": "gpt-4.1", "prediction": {"content": "x"}}, {"max_tokens"}),
        ("x.services.ai.azure.com", {"model": "Mistral-Large-3"}, {"max_tokens"}),
    ],
)
def test_the_cap_goes_in_a_key_that_the_server_obeys(host, body, keys):
    assert ChatCompletions().prepare(body, 9, host) == dict.fromkeys(keys, 9)


@pytest.mark.parametrize(
    ("refused", "model", "caps", "unbounded"),
    [
        (["stream_options"], "house", {"max_tokens": 9}, False),
        (["max_completion_tokens"], "gpt-4o", {"max_tokens": 9}, False),
        (["max_tokens"], "house", {"max_completion_tokens": 9}, True),
        (["max_tokens", "max_completion_tokens"], "house", {}, True),
    ],
)
def test_a_refused_key_is_left_out_for_the_rest_of_the_run(
    book, db, provider, is_async, refused, model, caps, unbounded
):
    refuse(provider, *refused)
    with Caller(book, provider, CHAT, is_async) as ask, book.run("strict", CAPPED) as run:
        for _ in range(2):
            assert ask.whole(stream=True, cap=None, model=model)
    assert column(db, "outcome") == ["refused"] * len(refused) + ["answered"] * 2
    assert column(db, "step") == [1] * len(refused) + [1, 2]
    assert {k: v for k, v in provider.requests[-1].body.items() if k[:3] == "max" and v} == caps
    request = logged(db, run, "model.dispatched")[-1].request
    assert (request.unbounded, request.omitted_keys) == (unbounded, (refused[0],))
    assert findings(db) == []


def test_the_callers_own_cap_is_never_dropped(book, provider):
    refuse(provider, "max_tokens")
    with Caller(book, provider, CHAT) as ask, book.run("own", CAPPED):
        with pytest.raises(openai.BadRequestError):
            ask(cap=50)
    assert len(provider.requests) == 1


def test_a_replay_skips_the_error_that_the_code_never_got(book, provider):
    refuse(provider, "max_tokens")
    with Caller(book, provider, CHAT) as ask:
        with book.run("strict", CAPPED) as run:
            ask(cap=None)
        assert book.replay(run.id, lambda: ask(cap=None)).same
    assert len(provider.requests) == 2


def test_an_azure_deployment_names_the_model(db, provider):
    provider.answers(CHAT.reply(usage=(1_000, 9)))
    url = f"{provider.url}/openai/deployments/prod"
    with Ledger(db, prices={"prod": Price(input=1, output=2)}) as book, book.run("azure", CAPPED):
        with book.wrap(openai.OpenAI(base_url=url, api_key="none")) as client:
            client.chat.completions.create(model=None, messages=HELLO)
    assert column(db, "model", "cost_micros") == [("prod", 1_018)]


@pytest.mark.parametrize(
    ("model", "sent"), [("gpt-4o-mini", 16_384), ("gpt-4-turbo", 4096), ("gpt-4.1", 32_000)]
)
def test_an_added_cap_is_one_that_the_model_takes(model, sent):
    changes = ChatCompletions().prepare({"model": model}, 32_000, "api.openai.com")
    assert changes == {"max_completion_tokens": sent}
