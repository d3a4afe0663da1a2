from datetime import timedelta
from email.utils import format_datetime

import ollama
import pytest
from anthropic.types.message_create_params import MessageCreateParamsNonStreaming
from openai.types.chat.completion_create_params import CompletionCreateParamsNonStreaming
from pydantic import TypeAdapter

from ledger import Complete, Driver, Limits, Model, ToolAgent
from tests.ledger.driver.scene import logged
from tests.ledger.providers.dialects import Chat, Messages, Ollama
from tests.support.ledger_reader import rows
from tests.support.provider import Response, chat_reply

KEY = "sk-very-secret-key"
WIRES = {"openai": Chat(), "anthropic": Messages(), "ollama": Ollama()}
every_api = pytest.mark.parametrize("api", WIRES)


def add(a: int, b: int = 1) -> int:
    """Add two numbers."""
    return a + b


def final(api):
    text = {"content": [{"type": "text", "text": "Done."}]} if api == "anthropic" else {}
    return WIRES[api].reply() | text


@pytest.fixture
def slept(monkeypatch, clock):
    waits = []

    def sleep(seconds):
        waits.append(seconds)
        clock.advance(seconds=seconds)

    monkeypatch.setattr("ledger.driver.model.sleep", sleep)
    return waits


@pytest.fixture
def drive(book, provider, slept):
    def drive(limits=None, agent=None, api_key=KEY, **options):
        model = Model("house", base_url=provider.url, api_key=api_key, **options)
        driver = Driver(book, agent or ToolAgent("Be brief."), [add], model=model)
        return driver.run("sum", "Add one to two.", limits)

    return drive


def as_the_sdk_reads(api, body):
    """The body without whatever the SDK's own request type does not know."""
    if api == "ollama":
        return ollama._types.ChatRequest(**body).model_dump(exclude_unset=True)

    def unrolled(value):  # pydantic checks an iterable only as it is read
        if isinstance(value, dict):
            return {key: unrolled(inner) for key, inner in value.items()}
        return value if isinstance(value, str | int | None) else [unrolled(v) for v in value]

    adapter = TypeAdapter(
        CompletionCreateParamsNonStreaming if api == "openai" else MessageCreateParamsNonStreaming
    )
    return unrolled(adapter.validate_python(body))


@every_api
def test_the_ready_agent_speaks_each_api(db, provider, drive, api):
    asked = [("c1", "add", {"a": 2}), ("c2", "sub", {})]
    provider.answers(WIRES[api].reply(asked), final(api))

    outcome = drive(Limits(max_cost="1"), api=api, max_output_tokens=64)

    assert outcome.result in ("Done.", "Döne.")
    request, error = provider.requests[1], "Error: there is no tool 'sub'; choose from add"
    body, read = request.body, as_the_sdk_reads(api, request.body)
    if api == "ollama":  # its SDK keeps only a part of a tool's schema
        assert read.pop("tools")[0]["function"]["parameters"]["required"] == ["a"]
        assert body.pop("tools")[0]["function"]["description"] == "Add two numbers."
    assert read == body
    if api == "anthropic":
        assert (request.path, request.headers["x-api-key"]) == ("/v1/messages", KEY)
        assert (body["system"], body["max_tokens"]) == ("Be brief.", 64)
        assert [tuple(block.values())[1:] for block in body["messages"][-1]["content"]] == [
            ("c1", "3", False),
            ("c2", error, True),
        ]
    else:
        assert request.headers["authorization"] == f"Bearer {KEY}"
        assert body.get("max_tokens", body.get("options")) in (64, {"num_predict": 64})
        assert [tuple(message.values())[1:] for message in body["messages"][-2:]] == [
            ("c1" if api == "openai" else "add", "3"),
            ("c2" if api == "openai" else "sub", error),
        ]
    totals = "SELECT steps, model_calls, tool_calls, cost_micros FROM runs"
    assert rows(db, totals) == [(2, 2, 1, 400)]


@every_api
def test_an_unusable_reply_is_charged_and_shown_to_the_model(db, provider, drive, api):
    cut = final(api) | {"stop_reason": "max_tokens", "done_reason": "length"}
    cut["choices"] = [choice | {"finish_reason": "length"} for choice in chat_reply()["choices"]]
    provider.answers(Response(b"<html>"), Response(b"[1]"), {}, cut, final(api))

    outcome = drive(Limits(max_consecutive_tool_failures=5), api=api, max_output_tokens=64)

    assert outcome.status == "completed"
    said = [message["content"] for message in provider.requests[-1].body["messages"][-4:]]
    assert "not a JSON object" in said[0] and "neither text" in said[2] and "was cut" in said[3]
    assert rows(db, "SELECT basis FROM model_calls ORDER BY call") == (
        [("estimated",)] * 3 + [("reported",)] * 2
    )


@every_api
def test_retries_wait_for_the_backoff_or_the_provider(db, clock, provider, drive, slept, api):
    date = format_datetime(clock.now + timedelta(seconds=1 + 2 + 7 + 20), usegmt=True)
    provider.answers(
        Response({}, 500, headers={"retry-after": "3601"}),
        Response(None),
        Response({}, 429, headers={"retry-after": "7"}),
        Response({}, 504, headers={"retry-after": date}),
        Response({}, 408, headers={"retry-after": "1"}),
        final(api),
    )

    outcome = drive(api=api, max_retries=5, max_retry_after="20s", max_output_tokens=64)

    assert (outcome.status, slept) == ("completed", [1, 2, 7, 20, 16])
    retries = logged(db, outcome.run_id, "retry.scheduled")
    assert [retry.wait_ms / 1_000 for retry in retries] == slept
    assert [
        (r.request.max_retries, r.request.max_retry_after_ms, r.request.backoff_ms) for r in retries
    ] == [(5, 20_000, 1_000 * 2**made) for made in range(5)]
    calls = rows(db, "SELECT step, attempt, cost_micros > 0 FROM model_calls ORDER BY call")
    assert calls == [(1, n, n not in (1, 3)) for n in range(1, 7)]


@pytest.mark.parametrize(
    ("options", "limits", "deadline", "limit", "waits"),
    [
        ({}, {}, None, "max_retries", []),
        ({"max_retries": 2}, {}, None, "max_retries", [30, 30]),
        ({"max_retries": 2, "max_retry_after": "29s"}, {}, None, "max_retry_after", []),
        ({"max_retries": 2}, {}, "30s", "deadline", []),
        ({"max_retries": 2}, {}, "31s", "deadline", [30]),
        ({"max_retries": 2}, {"max_active_time": "2s"}, None, "max_active_time", []),
        ({"max_retries": 2}, {"max_elapsed_time": "60s"}, None, "max_elapsed_time", [30]),
    ],
)
def test_a_wait_that_is_not_allowed_halts_at_once(
    db, provider, drive, slept, options, limits, deadline, limit, waits
):
    provider.answers(Response({}, 429, headers={"retry-after": "30"}))

    def agent(turn):
        return Complete(turn.model.ask("Hi", deadline=deadline).text)

    outcome = drive(Limits(**limits), agent, **options)

    [halt] = logged(db, outcome.run_id, "limit.exceeded")
    assert (outcome.reason, halt.limit, slept) == ("model_unavailable", limit, waits)
    assert len(provider.requests) == len(waits) + 1


@every_api
@pytest.mark.parametrize("padding", ["", "\n"])
def test_a_refusal_is_not_retried_and_no_key_is_kept(db, provider, drive, api, padding):
    provider.answers(Response({"error": KEY}, 503), Response({"error": f"bad key {KEY}"}, 401))

    outcome = drive(api=api, api_key=KEY + padding, max_retries=3)

    assert (outcome.reason, len(provider.requests)) == ("agent_error", 2)
    assert "status 401" in outcome.detail and "bad key [removed]" in outcome.detail
    assert KEY not in str(rows(db, "SELECT state FROM events UNION SELECT data FROM content"))


def test_settings_and_a_query_reach_the_endpoint(book, provider):
    def agent(turn):
        with pytest.raises(TypeError, match="not JSON"):
            turn.model.ask("Hi", seed=object())
        return Complete(turn.model.ask("Hi", seed=2).text)

    model = Model("house", base_url=f"{provider.url}/v1/?v=1", settings={"seed": 1, "top_p": 1})
    limits = Limits(max_output_tokens_per_call=9)

    assert Driver(book, agent, model=model).run("ask", "goal", limits).result == "Done."
    [request] = provider.requests
    assert request.path == "/v1/chat/completions?v=1"
    assert [request.body[key] for key in ("seed", "top_p", "max_tokens")] == [2, 1, 9]


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"api": "antropic"}, "anthropic"),
        ({"max_retries": -1}, "0 or more"),
        ({"api_key": "sk-a\nb"}, "no header can"),
        ({"base_url": "127.0.0.1"}, "must begin with http"),
    ],
)
def test_a_bad_model_is_refused(provider, options, says):
    with pytest.raises(ValueError, match=says):
        Model("house", **{"base_url": provider.url, **options})
