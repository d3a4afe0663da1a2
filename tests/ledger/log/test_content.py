import json
from contextlib import closing
from dataclasses import dataclass
from decimal import Decimal
from functools import reduce
from typing import Any

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from ledger import Halted, Ledger, Limits
from ledger.log.connect import open_store
from ledger.log.content import CUT_TO_BYTES, ContentReader
from ledger.log.content_writer import MAX_VALUE_BYTES
from ledger.log.json_value import to_json
from tests.support.ledger_reader import events_of, findings, rows


def contents(db, run, field):
    digests = filter(None, (getattr(event, field, None) for event in events_of(db, run.id)))
    with closing(open_store(db, "read")) as store:
        return [ContentReader(store, run.id).read(digest) for digest in digests]


def send(book, *requests, user=None):
    with book.run("r", Limits(max_steps=1000), user=user) as run:
        for request in requests:
            with run.model_call("free", request) as call:
                call.record("ok")
    return run


def everything_stored(db):
    return repr([rows(db, f"SELECT * FROM {table}") for table in ("events", "content", "runs")])


MESSAGES = st.sampled_from(["a", "b", "c", 1, None, [], {"role": "user"}]) | st.text(max_size=3)
EDITS = st.tuples(
    st.integers(0, 2), st.sampled_from(["grow", "grow", "slide", "edit", "repeat"]), MESSAGES
)


@settings(max_examples=20)
@given(st.lists(EDITS, min_size=8, max_size=20))
def test_every_request_reads_back_as_it_was_sent(book, db, edits):
    conversations, requests = [["a", "b"], ["a"], []], []
    for which, edit, message in edits:
        old = conversations[which]
        conversations[which] = {
            "grow": [*old, message],
            "slide": [*old[1:], message],
            "edit": [*old[:1], message, *old[2:]],
            "repeat": old,
        }[edit]
        messages = conversations[which]
        shapes = [{"model": "a", "messages": messages}, messages, {"x": {"y": messages, "z": {}}}]
        requests.append(shapes[which])

    assert contents(db, send(book, *requests), "body") == [(sent, "exact") for sent in requests]


def test_a_repeated_message_is_stored_once(book, db):
    messages = [{"text": f"message {number}."} for number in range(6)]
    send(book, *({"messages": messages[: count + 1]} for count in range(6)), messages[:1])

    stored = b"".join(data for (data,) in rows(db, "SELECT data FROM content"))
    assert [stored.count(message["text"].encode()) for message in messages] == [1] * 6


def test_a_list_of_token_ids_is_one_piece(book, db):
    request = {"input": list(range(1000))}
    assert contents(db, send(book, request), "body") == [(request, "exact")]
    assert rows(db, "SELECT count(*) FROM content") == [(3,)]


def test_equal_content_has_another_digest_in_another_run(book, db):
    send(book, "same")
    send(book, "same")
    assert rows(db, "SELECT count(*), count(DISTINCT digest) FROM content") == [(6, 6)]


def test_without_content_only_digests_are_kept_and_loops_are_still_seen(db):
    with Ledger(db, content=False) as book, pytest.raises(Halted, match="loop_detected"):
        with book.run("r", user="private") as run:
            for _ in range(4):
                with run.model_call("m", {"private": ["private"]}) as call:
                    call.record("private")
                with run.tool_call("look", "private") as call:
                    call.record("private")

    assert "private" not in everything_stored(db)
    assert set(contents(db, run, "body")) == {(None, "missing")}
    assert findings(db) == []


def test_redaction_reaches_every_string_and_key(db):
    with Ledger(db, redact=lambda text: text.replace("s3cret", "***")) as book:
        requests = [{"messages": ["a", {"s3cret": "my s3cret"}]}, {"s3cret": ["a"]}, ["a"]]
        run = send(book, *requests, user="s3cret")
        with pytest.raises(KeyError), book.run("r"):
            raise KeyError("s3cret")

    assert contents(db, run, "body") == [
        ({"messages": ["a", {"***": "my ***"}]}, "redacted"),
        ({"***": ["a"]}, "redacted"),
        (["a"], "exact"),
    ]
    assert "s3cret" not in everything_stored(db)


def test_a_filter_that_raises_lets_nothing_through(db):
    with Ledger(db, redact=lambda text: 1 / 0) as book:
        run = send(book, {"s3cret": ["s3cret"]}, ["s3cret"], user="s3cret")

    assert [content.form for content in contents(db, run, "body")] == ["missing"] * 2
    assert "s3cret" not in everything_stored(db)


class Unprintable(Exception):
    def __repr__(self):
        raise RuntimeError

    __str__ = __repr__


@dataclass
class Point:
    x: int


class Box(BaseModel):
    inside: Any


def nested(depth):
    return reduce(lambda inner, _: [inner], range(depth), [])


def test_any_python_value_can_be_recorded_and_read_back(book, db):
    cycle = {}
    cycle["self"] = [cycle]
    exact = [
        ("\ud800 \0 é", "\ud800 \0 é"),
        ({"\udfff": 2**200}, {"\udfff": 2**200}),
        ({1: (Point(2), {3}, Decimal("0.10"))}, {"1": [{"x": 2}, [3], "0.10"]}),
        (Box(inside=[Box(inside=1)]), {"inside": [{"inside": 1}]}),
        (nested(200), nested(200)),
    ]
    inexact = [cycle, Unprintable(), b"\xff", 10**5000, nested(900), nested(50_000), {(1,): 2}]
    values = [value for value, _ in exact] + inexact

    with pytest.raises(Halted) as halt, book.run("r", Limits(max_steps=len(values))) as run:
        for value in values:
            with run.model_call("free", value) as call:
                call.record(value)
            with run.tool_call("echo", value) as call:
                call.record(value)
        with run.tool_call("fail") as call:
            call.failed(Unprintable())
        run.step().__enter__()

    results = contents(db, run, "result")
    assert results[: len(exact)] == [(kept, "exact") for _, kept in exact]
    assert [result.form for result in results[len(exact) : -1]] == ["repr"] * len(inexact)
    assert len(contents(db, run, "body")) == len(halt.value.partial) == len(values)
    assert findings(db) == []


@pytest.mark.parametrize("wrap", [lambda it: it, lambda it: [it], lambda it: Box(inside=it)])
def test_a_generator_is_not_consumed(wrap):
    numbers = (number for number in range(3))
    assert not to_json(wrap(numbers)).exact
    assert list(numbers) == [0, 1, 2]


def test_one_unprintable_part_does_not_cost_the_rest():
    assert to_json({"good": "x" * 500, "bad": Unprintable()}).value()["good"] == "x" * 500


def test_a_value_over_the_size_limit_keeps_its_start_and_its_own_digest(book, db):
    fits = "x" * (MAX_VALUE_BYTES - 2)
    with book.run("r") as run:
        for result in (fits, fits + "a", fits + "b"):
            with run.tool_call("read") as call:
                call.record(result)

    cut = (json.dumps(fits)[:CUT_TO_BYTES], "cut")
    assert contents(db, run, "result") == [(fits, "exact"), cut, cut]
    assert rows(db, "SELECT count(*) FROM content WHERE form = 'cut'") == [(2,)]
