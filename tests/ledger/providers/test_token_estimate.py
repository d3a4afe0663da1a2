"""The input estimate is never short, and comes close once a conversation is under way."""

import json
import random

import pytest

from ledger import Ledger, Limits
from ledger.admin.erase import ErasureTarget, erase_runs
from ledger.context import context_of
from ledger.gate import request_history
from tests.ledger.providers.dialects import CHAT, HELLO, MESSAGES, RESPONSES, Caller, column, logged
from tests.support.ledger_reader import findings, rows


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


LONG = [{"role": "system", "content": "rule " * 8_000}, *HELLO]
MORE = [{"role": "assistant", "content": "Done."}, {"role": "user", "content": "And then?"}]


def estimate_in_new_run(book, db, provider, messages, dialect=CHAT, **more):
    with Caller(book, provider, dialect) as ask, book.run("turn") as run:
        ask(messages, **more)
    return requests_of(db, run)[0]


@pytest.mark.parametrize("content", [True, False])
@pytest.mark.parametrize("later", [LONG + MORE, [LONG[0], MORE[1]]], ids=["longer", "same rules"])
def test_another_worker_knows_what_one_was_told(db, provider, content, later):
    provider.answers(CHAT.reply(usage=(8_000, 10)))
    with Ledger(db, content=content) as one, Ledger(db, content=content) as other:
        assert estimate_in_new_run(one, db, provider, LONG).input_tokens > 40_000
        assert 8_000 < estimate_in_new_run(other, db, provider, later).input_tokens < 8_100


def test_sizes_are_shared_on_postgres_too(postgres_db, provider):
    provider.answers(CHAT.reply(usage=(8_000, 70)))
    with Ledger(postgres_db) as one, Ledger(postgres_db) as other:
        estimate_in_new_run(one, postgres_db, provider, LONG)
        again = estimate_in_new_run(other, postgres_db, provider, LONG)
    assert (again.input_tokens, again.margin.least_output_tokens) == (8_000, 70)


def test_another_worker_knows_a_previous_response(book, db, provider):
    provider.answers(RESPONSES.reply(usage=(500, 40)))
    estimate_in_new_run(book, db, provider, HELLO, RESPONSES)
    with Ledger(db) as other:
        asked = estimate_in_new_run(
            other, db, provider, HELLO, RESPONSES, previous_response_id="resp-1"
        )
    assert not asked.unbounded and 1_540 < asked.input_tokens < 1_600


def test_an_erased_run_teaches_nothing(book, db, provider):
    provider.answers(CHAT.reply(usage=(8_000, 10)))
    estimate_in_new_run(book, db, provider, LONG)
    target = ErasureTarget([run_id for (run_id,) in rows(db, "SELECT id FROM runs")])
    erase_runs(context_of(book), target, by="ops", note=None, preview=False)
    assert rows(db, "SELECT * FROM prompt_sizes") == []
    assert estimate_in_new_run(book, db, provider, LONG).input_tokens > 40_000


def test_the_ledger_is_asked_again_only_before_a_refusal(book, db, provider, monkeypatch):
    provider.answers(CHAT.reply(usage=(100, 10)))
    pasted = [*HELLO, *MORE, {"role": "user", "content": "word " * 8_000}]
    estimate_in_new_run(book, db, provider, pasted)
    asked, read = [], request_history.read_sizes
    monkeypatch.setattr(request_history, "read_sizes", lambda *a: asked.append(a) or read(*a))
    with Caller(book, provider, CHAT) as ask, book.run("tight", Limits(max_total_tokens=5_000)):
        ask(HELLO)
        ask(HELLO + MORE)
        assert len(asked) == 1
        ask(pasted)
        assert len(asked) == 2


def test_text_is_not_new_when_only_its_wrapping_is(book, db, provider):
    provider.answers(MESSAGES.reply(usage=(100, 10)))
    text = "word " * 4_000
    block = {"type": "text", "text": text}
    marked = block | {"cache_control": {"type": "ephemeral"}}
    with Caller(book, provider, MESSAGES) as ask, book.run("cache") as run:
        for content in [marked], [block], text, [block, {"type": "text", "text": "Go on."}]:
            ask([{"role": "user", "content": content}])
    estimates = [request.input_tokens for request in requests_of(db, run)]
    assert estimates[1:3] == [100, 100] and 106 < estimates[3] < 130


def test_encrypted_reasoning_counts_as_the_output_that_it_was(book, db, provider):
    thought = {"type": "reasoning", "id": "rs", "summary": [], "encrypted_content": "A" * 40_000}
    provider.answers(RESPONSES.reply(usage=(50, 8_000)) | {"output": [thought]})
    estimate_in_new_run(book, db, provider, HELLO, RESPONSES, cap=9_000)
    known = estimate_in_new_run(book, db, provider, [*HELLO, thought], RESPONSES)
    assert 8_050 < known.input_tokens < 8_150 and not known.unbounded
    foreign = [*HELLO, thought | {"encrypted_content": "B" * 40_000}]
    assert estimate_in_new_run(book, db, provider, foreign, RESPONSES).unbounded


@pytest.mark.parametrize(
    ("dialect", "more"),
    [
        (RESPONSES, {"extra_body": {"reasoning": {"mode": "pro"}}}),
        (RESPONSES, {"extra_body": {"multi_agent": {"enabled": True}}}),
        (CHAT, {"extra_body": {"plugins": [{"id": "web"}]}}),
        (CHAT, {"model": "groq/compound"}),
        (CHAT, {"model": "openai/gpt-4o:online"}),
        (CHAT, {"model": "sonar-pro"}),
    ],
)
def test_a_request_that_the_provider_enlarges_is_unbounded(book, db, provider, dialect, more):
    assert estimate_in_new_run(book, db, provider, HELLO, dialect, **more).unbounded


def test_compaction_is_charged_its_usage(book, db, provider):
    provider.answers(RESPONSES.reply(usage=(150_000, 2_000)) | {"model": "gpt-4o-mini"})
    limits = Limits(max_cost=5, max_output_tokens_per_call=100)
    with Caller(book, provider, RESPONSES) as ask, book.run("compact", limits) as run:
        ask.client.responses.compact(model="gpt-4o-mini", input=HELLO)
    assert "max_output_tokens" not in provider.requests[0].body
    assert requests_of(db, run)[0].unbounded
    assert column(db, "basis", "cost_micros") == [("reported", 23_700)]


@pytest.mark.parametrize("usage", [(30_000, 10), (100, 30_000)], ids=["input", "output"])
def test_a_model_overruns_once(book, db, provider, usage):
    provider.answers(CHAT.reply(usage=usage))
    overruns = []
    for question in "one", "two":
        with Ledger(db) as worker, Caller(worker, provider, CHAT) as ask, worker.run("r") as run:
            ask([{"role": "user", "content": question}])
            ask([{"role": "user", "content": question.upper()}])
        overruns += [each.overrun_tokens > 0 for each in logged(db, run, "model.completed")]
    assert overruns == [True, False, False, False] and findings(db) == []
