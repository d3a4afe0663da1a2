from contextlib import suppress
from itertools import cycle

import pytest

from ledger import Halted, Ledger, Limits, Usage
from tests.cli.scenes import ask, loop, one_store, play, rewrite, use


def test_the_refusals_figures_equal_the_commands(book, cli):
    def attempt():
        return run.model_call("house", "hello", input_tokens=100, max_output_tokens=20)

    with pytest.raises(Halted) as refusal, book.run("mix", Limits(max_cost="0.001")) as run:
        ask(run)
        with attempt() as call:
            call.failed("429")
        with suppress(KeyboardInterrupt), attempt():
            raise KeyboardInterrupt
        with attempt() as in_flight:
            with suppress(Halted):
                ask(run)
            in_flight.record("late", Usage(input=1, output=1))

    halt = cli("why", "last", "--json").json["halt"]
    figures = [halt["replayed"][name] for name in ("settled", "held", "requested", "value")]
    assert figures == [500, 300, 300, 1_000]
    assert [(call["basis"], call["cost_micros"]) for call in halt["calls"]] == [
        ("reported", 200),
        ("refused", 0),
        ("estimated", 300),
        ("held", 300),
    ]
    assert refusal.value.detail in cli("why", "last").words
    assert "Replay confirms" in cli("why", "last").words
    assert cli("runs", "--json").json[0]["cost_micros"] == 511


@one_store
def test_a_loop_shows_what_repeated_and_where(book, cli):
    play(book, loop)

    assert (
        'events 6, 12, 18 tool search {"q": "refund"} result: nothing' in cli("why", "last").words
    )


@one_store
def test_a_cycle_shows_each_member_once(book, cli):
    def alternate(run):
        for name in cycle("ab"):
            with run.step():
                use(run, name)

    play(book, alternate, Limits(cycle_threshold=3))

    words = cli("why", "last").words
    assert "events 4, 12, 20 tool a" in words and "events 8, 16, 24 tool b" in words


@one_store
def test_a_halt_is_explained_without_content(db, cli):
    with Ledger(db, content=False, prices={"house": {"input": 1, "output": 1}}) as book:
        play(book, loop)

    assert "result: (content not kept)" in cli("why", "last").words
    assert "steps 2-3: the step above, 2 more times" in cli("show", "last").words


@one_store
@pytest.mark.parametrize(
    ("limits", "body", "expected"),
    [
        ({"max_steps": 1}, loop, "1 started + 1 requested, and max_steps is 1"),
        ({"max_model_calls": 1}, loop, "1 4 110 $0.000200 reported house"),
        ({"max_total_tokens": 200}, loop, "= total 230 230"),
        ({"tools": {"search": {"max_calls": 1}}}, loop, "event 6 tool search"),
        ({"max_cost": 1}, lambda run: ask(run, "my-deploy"), "+ requested unknown unknown"),
        ({}, lambda run: ask(run, usage=Usage(input=-1, output=0)), "$0.000300 estimated"),
        ({}, lambda run: [run.invalid_decision("?") for _ in "abc"] + [ask(run)], "decision: ?"),
    ],
)
def test_each_kind_of_halt_is_explained(book, cli, limits, body, expected):
    play(book, body, Limits(**limits))

    result = cli("why", "last")
    assert result.code == 0 and expected in result.words
    assert max(map(len, result.out.splitlines())) <= 80


@one_store
def test_a_run_that_did_not_halt_shows_its_peaks_and_overruns(book, cli):
    play(book, lambda run: ask(run, usage=Usage(input=300, output=20)), Limits(max_cost="0.001"))

    words = cli("why", "last").words
    assert "max_cost $0.0005 $0.001 50%" in words
    assert "max_total_tokens 320 off" in words
    assert "TOKENS OVER COST OVER MODEL 1 4 320 200 $0.000200" in words


@one_store
def test_a_halt_that_replay_does_not_reach_is_not_confirmed(book, db, cli):
    run_id = play(book, loop)
    rewrite(db, run_id, b'"loop_threshold":3', b'"loop_threshold":9', rehash=True)

    result = cli("why", run_id)
    assert result.code == 1
    assert "does NOT confirm" in result.words and "halt_not_due" in result.words
    assert cli("why", run_id, "--json").json["halt"]["replayed"] is None
