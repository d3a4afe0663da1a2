import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from threading import Barrier

import pytest

from ledger import Halted, Limits, Usage
from tests.support.ledger_reader import events_of, findings, rows

THIRTY_CENTS = {"input_tokens": 200_000, "max_output_tokens": 10_000}


@pytest.fixture(autouse=True)
def _the_audit_confirms_every_run(book, db):
    yield
    assert findings(db) == []


@contextmanager
def halting(book, reason, **limits):
    with pytest.raises(Halted) as raised, book.run("agent", Limits(**limits)) as run:
        yield run
    assert raised.value.reason == reason


def use(run, name, result):
    with run.step(), run.tool_call(name, {}) as call:
        call.record(result)


def test_of_32_threads_only_three_get_thirty_cents_of_a_dollar(book):
    sent, together = [], Barrier(32)

    def spend(caller):
        together.wait(timeout=60)
        with suppress(Halted), run.model_call("house", {}, **THIRTY_CENTS):
            sent.append(caller)

    with halting(book, "limit_cost", max_cost=1) as run, run.step(), ThreadPoolExecutor(32) as pool:
        list(pool.map(spend, range(32)))
    assert len(sent) == 3


def test_of_32_tasks_only_three_get_thirty_cents_of_a_dollar(book):
    sent = []

    async def spend(run):
        with suppress(Halted):
            async with run.model_call("house", {}, **THIRTY_CENTS) as call:
                sent.append(call)

    async def agent():
        async with book.run("agent", Limits(max_cost=1)) as run, run.step():
            await asyncio.gather(*(spend(run) for _ in range(32)))

    with pytest.raises(Halted, match="limit_cost"):
        asyncio.run(agent())
    assert len(sent) == 3


def test_an_unpriced_model_is_refused_under_a_cost_limit_and_else_never_free(book, db):
    def ask(limits):
        with book.run("agent", limits) as run:
            with run.model_call("my-azure-deploy", {}, max_output_tokens=9) as call:
                call.record("hi", Usage(input=5, output=5))
        return run.id

    with pytest.raises(Halted, match=r"prices=\{'my-azure-deploy': Price"):
        ask(Limits(max_cost=1))
    assert rows(db, "SELECT cost_micros FROM runs WHERE id = ?", ask(Limits())) == [(None,)]
    assert rows(db, "SELECT cost_micros FROM model_calls") == [(None,)]


def test_a_report_of_zero_is_not_a_missing_report(book, db):
    with book.run("agent") as run:
        for usage in Usage(input=0, output=0), None:
            with run.model_call("house", {}, **THIRTY_CENTS) as call:
                call.record("hi", usage)
    charges = rows(db, "SELECT basis, cost_micros FROM model_calls ORDER BY call")
    assert charges == [("reported", 0), ("estimated", 300_000)]


def test_of_five_parallel_tools_only_the_two_that_are_left_start(book):
    started = []
    with halting(book, "limit_tool_calls", max_tool_calls=2) as run, ExitStack() as running:
        for number in range(5):
            with suppress(Halted):
                running.enter_context(run.tool_call("fetch", number))
                started.append(number)
    assert started == [0, 1]


def test_a_capped_tool_is_refused_before_it_runs_again(book):
    ran = []
    with halting(book, "limit_tool_calls", tools={"send_email": {"max_calls": 1}}) as run:
        for name in "send_email", "search", "send_email":
            with run.tool_call(name):
                ran.append(name)
    assert ran == ["send_email", "search"]


def test_an_old_run_audits_as_before_after_a_default_has_changed(book, db):
    with halting(book, "loop_detected") as run:
        for _ in range(4):
            use(run, "search", "nothing")
    field = Limits.model_fields["loop_threshold"]
    field.default = 9
    try:
        Limits.model_rebuild(force=True)
        type(events_of(db, run.id)[0]).model_rebuild(force=True)
        assert Limits().loop_threshold == 9
        assert findings(db) == []
    finally:
        field.default = 3
        Limits.model_rebuild(force=True)
        type(events_of(db, run.id)[0]).model_rebuild(force=True)


def test_polling_is_a_loop_only_at_the_tools_own_threshold(book, db):
    tools = {"poll": {"loop_threshold": 20}}
    with book.run("agent", Limits(tools=tools)) as run:
        for answer in ["pending"] * 10 + ["done"]:
            use(run, "poll", answer)
    with halting(book, "loop_detected", tools=tools) as run:
        for _ in range(30):
            use(run, "poll", "pending")
    ends = rows(db, "SELECT status, steps FROM runs ORDER BY steps")
    assert ends == [("completed", 11), ("halted", 20)]


@pytest.mark.parametrize("block", ["AB", "ABC"])
def test_a_cycle_halts_naming_its_period_and_events(book, db, block):
    with halting(book, "loop_detected", cycle_threshold=3) as run:
        for name in block * 4:
            use(run, name, "same")
    events = events_of(db, run.id)
    results = [v for v, event in enumerate(events, start=1) if event.type == "tool.finished"]
    assert len(results) == 3 * len(block)
    assert (events[-2].period, list(events[-2].events)) == (len(block), results)


def test_a_changing_pid_hides_a_loop_until_it_is_ignored(book, db):
    def agent(run):
        for pid in range(5):
            use(run, "shell", {"output": "no such file", "pid": pid})

    with book.run("agent") as run:
        agent(run)
    with halting(book, "loop_detected", tools={"shell": {"ignore_keys": ["pid"]}}) as run:
        agent(run)
    ends = rows(db, "SELECT status, steps FROM runs ORDER BY steps")
    assert ends == [("halted", 3), ("completed", 5)]
