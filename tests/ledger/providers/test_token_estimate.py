"""The input estimate is never short, and comes close once a conversation is under way."""

import json
import random

import pytest

from tests.ledger.providers.dialects import CHAT, HELLO, RESPONSES, Caller, logged


def requests_of(db, run):
    return [event.request for event in logged(db, run, "model.dispatched")]


@pytest.mark.parametrize("bytes_per_token", [1, 4.5])
def test_a_long_conversation_is_estimated_closely(book, db, provider, dialect, bytes_per_token):
    used, lengths = [], random.Random(1)

    def script(request):
        messages = request.body.get("messages") or request.body["input"]
        used.append(sum(4 + int(len(each["content"]) / bytes_per_token) for each in messages))
        return dialect.reply(usage=(used[-1], 10))

    provider.script = script
    messages = [{"role": "user", "content": "rule " * 400}]
    with Caller(book, provider, dialect) as ask, book.run("long") as run:
        for _ in range(15):
            ask(messages)
            for role in ("assistant", "user"):
                messages.append({"role": role, "content": "word " * lengths.randint(40, 80)})

    ratios = [asked.input_tokens / n for asked, n in zip(requests_of(db, run), used, strict=True)]
    assert min(ratios) >= 1 and max(ratios[9:]) <= 1.5


def test_input_that_the_provider_keeps_is_anchored_or_unbounded(book, db, provider):
    provider.answers(RESPONSES.reply(usage=(50_000, 2_000)))
    with Caller(book, provider, RESPONSES) as ask, book.run("kept") as run:
        ask(previous_response_id="elsewhere")
        ask(previous_response_id="resp-1")
    unknown, known = requests_of(db, run)
    assert unknown.unbounded and logged(db, run, "model.completed")[0].overrun_tokens > 0
    assert not known.unbounded and 52_000 < known.input_tokens < 54_000


def test_an_image_weighs_the_same_inline_or_by_address(book, db, provider):
    with Caller(book, provider, CHAT) as ask, book.run("images") as run:
        for model, url in ("a", "https://example.invalid/cat.png"), ("b", "data:," + "A" * 10**6):
            image = {"type": "image_url", "image_url": {"url": url}}
            ask([{"role": "user", "content": [image]}], model=model)
    linked, inline = requests_of(db, run)
    assert 5_000 < linked.input_tokens == inline.input_tokens < 7_000


@pytest.mark.parametrize(
    ("model", "detail", "is_full_size"),
    [("gpt-5", "original", True), ("gpt-5.6", "auto", True), ("gpt-5.6", "high", False)],
)
def test_a_full_size_image_weighs_the_most_that_is_accepted(
    book, db, provider, model, detail, is_full_size
):
    image = {"type": "image_url", "image_url": {"url": "data:,A", "detail": detail}}
    with Caller(book, provider, CHAT) as ask, book.run("images") as run:
        ask([{"role": "user", "content": [image]}], model=model)
    assert (requests_of(db, run)[0].input_tokens > 36_000) == is_full_size


def test_newly_declared_tools_allow_for_their_hidden_prompt(book, db, provider):
    tool = {"type": "function", "function": {"name": "find"}}
    with Caller(book, provider, CHAT) as ask, book.run("tools") as run:
        ask(HELLO)
        ask(HELLO)
        ask(HELLO, tools=[tool])
    _, again, with_tool = (request.input_tokens for request in requests_of(db, run))
    assert again == 100 and 1_100 < with_tool < 1_120 + len(json.dumps(tool))
