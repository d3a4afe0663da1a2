import json
from typing import Annotated

import pytest
from pydantic import AfterValidator

from ledger import Call, Complete, Driver, Fail, LedgerError, Limits, tool
from ledger.gate.writer import RunWriter
from tests.ledger.driver.scene import logged, scripted
from tests.support.ledger_reader import rows, types_of


def add(a: int, b: int = 1) -> int:
    return a + b


def weigh(unit: Annotated[str, AfterValidator(lambda unit: {"kg": 1}[unit])]) -> None: ...


TWO = Call("add", {"a": 1})


@pytest.mark.parametrize(
    ("decision", "says"),
    [
        (Call("ad"), "there is no tool 'ad'"),
        (Call("add"), "a: Field required"),
        (Call("add", {"a": "one"}), "a: Input should be a valid integer"),
        (Call("add", {"a": 1, "c": 2}), "c: Extra inputs"),
        (Call("add", '{"a": 1'), "arguments: Input should be an object"),
        (Call("weigh", {"unit": "st"}), "bad arguments for weigh: KeyError"),
        (Call("weigh", {"unit": object()}), "no JSON values"),
        (Call("add", {"a": json.loads("[" * 300 + "]" * 300)}), "nested too deep"),
        (Call(add), "no usable calls"),
        ([TWO, Complete()], "no usable calls"),
        ([], "no usable calls"),
        (None, "was a NoneType"),
        ("add", "was a str"),
    ],
)
def test_the_agent_sees_an_invalid_decision_and_can_correct_it(book, db, decision, says):
    outcome = Driver(book, scripted(decision, TWO), [add, weigh]).run("sum", "goal")

    (kind, detail), corrected = outcome.result
    assert (kind, corrected) == ("invalid_decision", ["tool_result", 2])
    assert says in detail
    assert rows(db, "SELECT steps, tool_calls FROM runs") == [(3, 1)]


@pytest.mark.parametrize(
    ("agent", "status", "reason", "detail"),
    [
        (lambda turn: Fail("no stock"), "failed", "goal_failed", "no stock"),
        (lambda turn: 1 / 0, "failed", "agent_error", "ZeroDivisionError"),
        (lambda turn: turn.model.ask("Hi"), "failed", "agent_error", "has no model"),
        (lambda turn: None, "halted", "repeated_tool_failures", "3"),
        (lambda turn: TWO, "halted", "loop_detected", "3"),
        (lambda turn: Call("add", {"a": len(turn.steps)}), "halted", "limit_steps", "4"),
    ],
)
def test_an_ending_is_an_outcome_and_resume_repeats_it(book, db, agent, status, reason, detail):
    driver = Driver(book, agent, [add])
    first = driver.run("sum", "goal", Limits(max_steps=4))
    log = types_of(db, first.run_id)

    for outcome in first, driver.resume(first.run_id):
        assert (outcome.status, outcome.reason) == (status, reason)
        assert detail in outcome.detail
    assert types_of(db, first.run_id) == log


def test_the_default_policy_goes_by_effect(book, db):
    effects = ["read_only", "local_mutation", "destructive", "remote_mutation"]
    tools = [tool(name=effect, effect=effect)(add) for effect in effects]
    calls = [Call(name, {"a": 1}) for name in ("add", *effects)]

    outcome = Driver(book, scripted(calls), [add, *tools]).run("all", "goal")

    assert outcome.status == "waiting"
    assert [(e.effect, e.decision) for e in logged(db, outcome.run_id, "policy.decided")] == [
        ("local_mutation", "allow"),
        *zip(effects, ["allow", "allow", "deny", "require_approval"], strict=True),
    ]
    assert rows(db, "SELECT name FROM tool_calls ORDER BY call") == [
        (name,) for name in ("add", "read_only", "local_mutation")
    ]


async def raising_later(proposal):
    raise OSError("down")


@pytest.mark.parametrize(
    ("policy", "says"),
    [
        (lambda proposal: proposal.deny(str(proposal.arguments)), "{'a': 1, 'b': 1}"),
        (lambda proposal: {}["rule"], "the policy raised KeyError: 'rule'"),
        (raising_later, "the policy raised OSError: down"),
        (lambda proposal: True, "the policy returned bool, not a verdict"),
        (lambda proposal: ("allow", ""), "the policy returned tuple, not a verdict"),
        (lambda proposal: None, "the policy returned NoneType, not a verdict"),
    ],
)
def test_a_policy_that_denies_raises_or_returns_junk_runs_nothing(book, db, policy, says):
    outcome = Driver(book, scripted(TWO), [add], policy=policy).run("sum", "goal")

    assert outcome.result == [["policy_denied", says]]
    assert rows(db, "SELECT * FROM tool_calls") == []


def test_a_policy_abort_halts_with_its_reason(book, db):
    def two_rounds(proposal):
        return proposal.abort("two rounds at most") if proposal.steps[1:] else proposal.allow()

    driver = Driver(book, lambda turn: TWO, [add], policy=two_rounds)
    first = driver.run("sum", "goal")

    for outcome in first, driver.resume(first.run_id):
        assert (outcome.status, outcome.reason) == ("halted", "policy_abort")
        assert outcome.detail == "the policy stopped the run at add: two rounds at most"
    assert [seen.result for seen in first.halt.partial] == [2, 2]
    assert types_of(db, first.run_id)[-2:] == ["policy.decided", "run.finished"]


@pytest.mark.parametrize(("limit", "reason", "ran"), [(3, None, 3), (2, "limit_tool_calls", 0)])
def test_parallel_calls_start_all_or_none(book, db, limit, reason, ran):
    calls = [Call("add", {"a": a}) for a in range(3)]
    outcome = Driver(book, scripted(calls), [add]).run("sum", "goal", Limits(max_tool_calls=limit))

    assert (outcome.reason, len(rows(db, "SELECT * FROM tool_calls"))) == (reason, ran)


def test_a_tools_outcome_is_recorded_when_the_run_halts_inside_it(book, db):
    inner = tool(add)

    def outer() -> int:
        return inner(1)

    driver = Driver(book, scripted(Call("outer")), [outer])
    outcome = driver.run("sum", "goal", Limits(max_tool_calls=1))

    assert outcome.reason == "limit_tool_calls"
    assert rows(db, "SELECT name, outcome FROM tool_calls") == [("outer", "tool_error")]


def test_a_run_that_a_live_process_holds_is_left_running(book):
    def agent(turn):
        return Complete(driver.resume(turn.run_id).status)

    driver = Driver(book, agent)
    outcome = driver.run("busy", "goal")

    assert outcome.result == "running"
    assert RunWriter.load(book._context, outcome.run_id).state.version == 3


def test_misuse_is_refused_with_the_fix(book):
    with book.run("own loop") as run:
        pass
    for attempt, error, says in [
        (lambda: Driver(book, scripted()).resume(run.id), LedgerError, "not started by a driver"),
        (lambda: Driver(book, scripted()).resume("nobody"), LedgerError, "there is no run"),
        (lambda: Driver(book, [add]), TypeError, "agent is a list"),
        (lambda: Driver(book, scripted(), policy="allow"), TypeError, "policy is a str"),
        (lambda: Driver(book, scripted(), model="house"), TypeError, "model is a str"),
        (lambda: Driver(book, scripted(), [add, add]), ValueError, "two tools are named add"),
        (lambda: Driver(book, scripted(), [lambda *all: 0]), TypeError, "by name"),
    ]:
        with pytest.raises(error, match=says):
            attempt()
