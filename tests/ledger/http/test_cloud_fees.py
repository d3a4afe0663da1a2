"""What Bedrock and Vertex charge beside, or in place of, the catalogue's standard rates."""

import json
from datetime import UTC, datetime

import pytest

from ledger import Ledger, Limits, Price
from tests.support import gemini
from tests.support.bedrock import (
    HELLO,
    answers,
    boto_client,
    chunks,
    claude_events,
    claude_reply,
    converse_reply,
    stream_of,
)
from tests.support.ledger_reader import events_of, findings, rows
from tests.support.provider import Response

pytestmark = pytest.mark.filterwarnings("ignore:The 'initial' parameter")

CAPPED = Limits(max_cost="1", max_output_tokens_per_call=50)
CLAUDE = json.dumps({"anthropic_version": "bedrock-2023-05-31", "max_tokens": 9, "messages": []})
CHECKED = {"amazon-bedrock-guardrailAction": "NONE"}
PRIORITY = {"serviceTier": {"type": "priority"}}


@pytest.fixture
def db(sqlite_db):
    return sqlite_db


@pytest.fixture
def bedrock(book, provider):
    return book.wrap(boto_client(provider.url))


def unpriced(db, run):
    assert findings(db) == []
    [answer] = [event for event in events_of(db, run.id) if event.type == "model.completed"]
    priced = set(answer.rates.extras if answer.rates else ())
    return {unit for unit, used in answer.extras.items() if used} - priced


@pytest.mark.parametrize(("vertex", "micros"), [(False, 75 + 38), (True, 125 + 100)])
def test_vertex_keeps_the_price_of_a_model_that_the_gemini_api_replaced(
    book, db, clock, provider, vertex, micros
):
    clock.now = datetime(2026, 12, 15, tzinfo=UTC)
    provider.answers(gemini.reply())
    client = book.wrap(gemini.client_at(provider.url, vertex=vertex))
    with book.run("task", CAPPED) as run:
        client.models.generate_content(model="gemini-2.5-pro", contents="Hello")
    [held] = [e.request.rates for e in events_of(db, run.id) if e.type == "model.dispatched"]
    assert rows(db, "SELECT cost_micros FROM model_calls") == [(micros,)]
    assert held.output == (10 if vertex else 3.75)
    assert unpriced(db, run) == set()


@pytest.mark.parametrize(
    ("model", "vertex", "traffic", "fees"),
    [
        ("gemini-3.5-flash", False, "ON_DEMAND", set()),
        ("gemini-3.5-flash", True, "ON_DEMAND", {"regional_endpoint"}),
        ("gemini-2.5-pro", True, "ON_DEMAND_PRIORITY", {"priority_tier"}),
        ("gemini-4-argon", False, "ON_DEMAND_PRIORITY", set()),  # the catalogue has its rates
    ],
)
def test_geminis_surcharges_are_listed(book, db, provider, model, vertex, traffic, fees):
    provider.answers(gemini.reply(trafficType=traffic))
    client = book.wrap(gemini.client_at(provider.url, vertex=vertex))
    with book.run("task", CAPPED) as run:
        client.models.generate_content(model=model, contents="Hello")
    assert unpriced(db, run) == fees


@pytest.mark.parametrize(
    ("asked", "said", "fees"),
    [
        ({}, {}, set()),
        (
            {"guardrailConfig": {"guardrailIdentifier": "g", "guardrailVersion": "1"}},
            {},
            {"guardrail"},
        ),
        ({}, {"trace": {"guardrail": {"inputAssessment": {}}}}, {"guardrail"}),
        ({}, PRIORITY, {"priority_tier"}),
    ],
)
def test_the_fees_of_converse_are_listed(book, db, provider, bedrock, asked, said, fees):
    answers(provider, converse_reply(**said))
    with book.run("task", CAPPED) as run:
        bedrock.converse(modelId="house", messages=HELLO, **asked)
    assert unpriced(db, run) == fees


def test_the_fees_of_invoke_are_listed(book, db, provider, bedrock):
    headers = {"x-amzn-bedrock-service-tier": "priority"}
    headers["x-amzn-bedrock-performanceconfig-latency"] = "optimized"
    *events, last = claude_events()
    whole = Response(claude_reply() | CHECKED, headers=headers)
    answers(provider, whole, stream_of(chunks(*events, last | CHECKED)))
    with book.run("whole", CAPPED) as run:
        bedrock.invoke_model(modelId="house", body=CLAUDE)
    assert unpriced(db, run) == {"guardrail", "priority_tier", "optimized_latency"}
    with book.run("stream", CAPPED) as run:
        list(bedrock.invoke_model_with_response_stream(modelId="house", body=CLAUDE)["body"])
    assert unpriced(db, run) == {"guardrail"}


def test_a_tier_with_the_users_own_price_is_charged_and_not_listed(db, provider):
    price = Price(input=1, output=10, service_tiers={"priority": Price(input=2, output=20)})
    answers(provider, converse_reply(**PRIORITY))
    with Ledger(db, prices={"house": price}) as book, book.run("task") as run:
        book.wrap(boto_client(provider.url)).converse(modelId="house", messages=HELLO)
    assert (rows(db, "SELECT cost_micros FROM model_calls"), unpriced(db, run)) == ([(400,)], set())


@pytest.mark.parametrize(
    ("trace", "basis"),
    [({}, "reported"), ({"guardrail": {"outputAssessments": {"g": []}}}, "estimated")],
    ids=["the prompt", "the answer"],
)
def test_no_tokens_are_believed_only_of_a_blocked_prompt(book, db, provider, bedrock, trace, basis):
    usage = {"inputTokens": 0, "outputTokens": 0, "totalTokens": 0}
    answers(provider, converse_reply(stopReason="guardrail_intervened", usage=usage, trace=trace))
    with book.run("task", CAPPED):
        bedrock.converse(modelId="house", messages=HELLO)
    [(found, micros)] = rows(db, "SELECT basis, cost_micros FROM model_calls")
    assert (found, micros == 0, findings(db)) == (basis, basis == "reported", [])
