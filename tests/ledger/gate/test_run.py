import pytest

from ledger import Halted, Limits, Usage
from tests.support.ledger_reader import findings, rows, types_of


def test_a_run_is_logged_in_order_and_totalled(book, db):
    with book.run("triage", Limits(max_cost="0.40"), user="u-17", tags={"deploy": "v12"}) as run:
        with run.step():
            with run.model_call("house", {"messages": ["hi"]}, max_output_tokens=512) as call:
                call.record("hello", Usage(input=900, output=80))
            with run.tool_call("search", {"q": "refund"}) as call:
                call.record(["policy"])

    assert types_of(db, run.id) == [
        "run.started",
        "step.started",
        "model.dispatched",
        "model.completed",
        "tool.started",
        "tool.finished",
        "step.finished",
        "run.finished",
    ]
    assert rows(db, "SELECT status, user_id, steps, cost_micros FROM runs") == [
        ("completed", "u-17", 1, 900 + 80 * 10)
    ]
    assert findings(db) == []


def test_objects_that_only_print_alike_are_no_loop(book):
    class Response:
        def __repr__(self):
            return "<Response [200]>"

    with book.run("poll") as run:
        for _ in range(5):
            with run.step(), run.tool_call("get") as call:
                call.record(Response())

    assert run._writer.state.status == "completed"


def test_bytes_say_what_they_hold_so_they_can_loop(book):
    with pytest.raises(Halted, match="loop_detected"), book.run("poll") as run:
        for _ in range(5):
            with run.step(), run.tool_call("get") as call:
                call.record({"page": b"<html>", "title": "<none>"})


def test_a_run_given_in_place_of_its_id_is_named_as_the_mistake(book):
    with book.run("poll") as run, pytest.raises(TypeError, match="run_id is a Run"):
        book.approve(run, by="kim")
