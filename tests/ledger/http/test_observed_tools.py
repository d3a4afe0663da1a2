"""Steps, loops and failures, read from the traffic."""

import pytest

from ledger import Halted
from ledger.gate.failure_texts import reads_as_failure
from tests.ledger.providers.dialects import CHAT, HELLO, RESPONSES, Caller, column
from tests.support.ledger_reader import findings


def converse(ask, provider, turns, stream=False):
    """An agent whose model asks for each tool in turn, and that sends each result back."""
    messages = list(HELLO)
    for tool, result in turns:
        provider.answers(ask.dialect.answer(stream, [tool]))
        ask.whole(messages, stream=stream)
        messages += ask.dialect.turn(tool, result)
    provider.answers(ask.dialect.answer(stream))
    ask.whole(messages, stream=stream)


def outcomes(db):
    return column(db, "outcome", table="tool_calls")


@pytest.mark.parametrize("stream", [False, True])
def test_a_loop_halts_before_the_fourth_request(ask, book, db, provider, stream):
    turns = [((f"c{n}", "find", {"order": "A1"}), "nothing") for n in range(9)]
    with pytest.raises(Halted) as halt, book.run("loop"):
        converse(ask, provider, turns, stream)
    assert (halt.value.reason, len(halt.value.partial)) == ("loop_detected", 3)
    assert len(provider.requests) == 3 and findings(db) == []


@pytest.mark.parametrize("call_id", ["same", None])
def test_results_find_their_calls_without_a_useful_id(book, db, provider, dialect, call_id):
    results = ["Error: a", "one", "two", "Error: b", "Error: c", "Error: d", "never"]
    with Caller(book, provider, dialect) as ask:
        with pytest.raises(Halted, match="repeated_tool_failures"), book.run("ids"):
            converse(ask, provider, [((call_id, "find", {}), result) for result in results])
    assert outcomes(db) == ["tool_error", *["tool_result"] * 2, *["tool_error"] * 3]


@pytest.mark.parametrize(
    ("asked", "repeated"),
    [((None, "find", {}), ("made-up", "find", {})), (("c", "find", {}), ("c", "find", {"n": 1}))],
    ids=["id", "arguments"],
)
def test_a_loop_is_seen_when_the_agent_rewrites_the_call(book, provider, asked, repeated):
    provider.answers(CHAT.reply([asked]))
    with Caller(book, provider, CHAT) as ask, pytest.raises(Halted, match="loop_detected"):
        with book.run("rewritten"):
            for turns in range(4):
                ask(HELLO + CHAT.turn(repeated, "nothing") * turns)


def test_an_old_result_does_not_answer_another_conversation(book, db, provider, dialect):
    first, second = ("c", "find", {"order": "A"}), ("c", "find", {"order": "B"})
    failed = HELLO + dialect.turn(first, "Error: no such order")
    provider.answers(*map(dialect.reply, [[first], [], [second], []]))
    with Caller(book, provider, dialect) as ask, book.run("interleaved"):
        for messages in HELLO, failed, HELLO, failed + HELLO, HELLO + dialect.turn(second, "ok"):
            ask(messages)
    assert outcomes(db) == ["tool_error", "tool_result"]


def test_parallel_results_can_come_in_any_order(book, db, provider, dialect):
    tools = [("c", "find", {"n": n}) for n in range(2)]
    provider.answers(dialect.reply(tools), dialect.reply())
    with Caller(book, provider, dialect) as ask, book.run("parallel"):
        ask()
        ask(HELLO + dialect.turn(tools[1], "Error: no") + dialect.turn(tools[0], "ok"))
    assert outcomes(db) == ["tool_result", "tool_error"]


def test_a_tool_that_is_never_answered_hides_no_loop(book, provider):
    provider.answers(CHAT.reply([("c", "final_answer", {})]))
    with Caller(book, provider, CHAT) as ask, pytest.raises(Halted, match="loop_detected"):
        with book.run("unanswered"):
            ask()
            converse(ask, provider, [((f"c{n}", "find", {}), "nothing") for n in range(3)])


def test_a_loop_is_seen_when_the_provider_keeps_the_conversation(book, provider):
    tool = ("c", "find", {})
    provider.answers(RESPONSES.reply([tool]))
    with Caller(book, provider, RESPONSES) as ask, pytest.raises(Halted, match="loop_detected"):
        with book.run("kept"):
            ask()
            for _ in range(3):
                ask(RESPONSES.turn(tool, "nothing")[1:], previous_response_id="resp-1")


def test_an_explicit_step_holds_many_requests(book, db, provider):
    with Caller(book, provider, CHAT) as ask, book.run("explicit") as run, run.step():
        ask()
        ask()
    assert column(db, "step") == [1, 1]


@pytest.mark.parametrize(
    ("result", "failed"),
    [
        ("Error: no such order", True),
        ("Tool 'find' failed after 2 attempts with OSError: down.", True),
        ("KeyError('order')", True),
        ("Traceback (most recent call last):", True),
        ('{"error": "denied"}', True),
        ('{"error": null, "rows": 2}', False),
        ("Errors found: 0", False),
        ("The log says Error: disk full", False),
        (None, False),
    ],
)
def test_a_result_fails_only_if_it_says_so_up_front(result, failed):
    assert reads_as_failure(result) is failed


def test_conversations_that_make_the_very_same_call_keep_their_results(book, db, provider, dialect):
    tool = ("call_0", "status", {})
    talks = {name: [{"role": "user", "content": name}] for name in "AB"}
    # A ends first, and then goes on with no new result while B's second call is awaited.
    turns = [("A", None), ("B", None), ("A", "Error: a"), ("B", "b"), ("A", "Error: a again")]
    provider.answers(*[dialect.reply([tool])] * 4, dialect.reply())
    with Caller(book, provider, dialect) as ask, book.run("twins"):
        for name, result in turns:
            talks[name] += dialect.turn(tool, result) if result else []
            ask(talks[name])
        ask(talks["A"] + HELLO)
        ask(talks["B"] + dialect.turn(tool, "b again"))
    assert outcomes(db) == ["tool_error", "tool_result"] * 2


def test_kept_conversations_are_told_apart_by_the_reply_that_they_follow(book, db, provider):
    tool = ("call_0", "status", {})
    provider.answers(*(RESPONSES.reply([tool]) | {"id": id_} for id_ in "AB"), RESPONSES.reply())
    with Caller(book, provider, RESPONSES) as ask, book.run("kept twins"):
        ask()
        ask()
        for follows, result in ("A", "Error: a"), ("B", "b"):
            ask(RESPONSES.turn(tool, result)[1:], previous_response_id=follows)
    assert outcomes(db) == ["tool_error", "tool_result"]


def test_a_loop_is_seen_when_the_agent_keeps_only_its_last_turn(book, provider):
    tool = ("call_0", "status", {})
    provider.answers(CHAT.reply([tool]))
    with Caller(book, provider, CHAT) as ask, pytest.raises(Halted, match="loop_detected"):
        with book.run("trimmed"):
            ask()
            for result in "a", "b", "a", "a", "a":
                ask(HELLO + CHAT.turn(tool, result))
