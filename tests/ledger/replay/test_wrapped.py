import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from itertools import permutations

import openai
import pytest

from ledger import Budget, Complete, Driver, Halted, Ledger, LedgerError, Limits
from ledger.gate.operations import cancel
from ledger.gate.writer import RunWriter
from tests.ledger.providers.dialects import client_of
from tests.support.processes import PATIENCE_SECONDS
from tests.support.provider import Response, chat_reply
from tests.support.raw_sql import execute


class Support:
    """An agent that looks an order up for as long as the model asks it to."""

    def __init__(self, book, provider, **limits):
        self.book, self.limits, self.ran, self.halts = book, Limits(**limits), [], []
        self.client = book.wrap(client_of(openai, provider.url))
        self.nudge, self.rounds, self.order = "Go on.", 9, "A1"
        provider.answers(chat_reply(tools=[("c1", "find", {"order": "A1"})]))
        self.find = book.tool(name="find")(lambda order: self.ran.append(order) or "not found")

    def ask(self, *said):
        messages = [{"role": "user", "content": text} for text in said]
        return self.client.chat.completions.create(model="house", messages=messages, max_tokens=9)

    def work(self):
        said = ["Where is A1?"]
        for number in range(self.rounds):
            self.ask(*said)
            said += [self.find(self.order), *[self.nudge] * number]

    def __call__(self):
        try:
            with self.book.run("support", self.limits):
                self.work()
        except Halted as halt:
            self.halts.append((str(halt), halt.message, halt.partial))


@pytest.fixture
def support(book, provider, impatient):
    agent = Support(book, provider)
    agent()
    return agent


@pytest.mark.parametrize(
    ("limits", "reason"),
    [
        ({}, "loop_detected"),
        ({"max_model_calls": 2}, "limit_model_calls"),
        ({"max_tool_calls": 1}, "limit_tool_calls"),
    ],
)
def test_the_code_meets_the_same_halt_and_runs_no_tool(book, provider, replay, limits, reason):
    agent = Support(book, provider, **limits)
    agent()
    ran = list(agent.ran)

    for code in agent, agent.work:
        result = replay(code)
        assert (result.same, result.status, result.reason) == (True, "halted", reason)
    assert agent.ran == ran
    assert agent.halts[0] == agent.halts[1]


def test_a_changed_prompt_is_shown_at_its_step(support, replay):
    support.nudge = "Try harder."

    result = replay(support)

    assert not result
    assert repr(result).startswith("diverged at step 3, event 17: the model request differs")
    changed = [line for line in result.divergence.diff.splitlines()[2:] if line[0] in "+-"]
    assert changed == ['-      "content": "Go on.",', '+      "content": "Try harder.",']


@pytest.mark.parametrize(
    ("change", "step", "what"),
    [
        ({"order": "B2"}, 1, "the call of find differs"),
        ({"rounds": 2}, 3, "the code ended where the recording has a model request"),
        ({"rounds": 3}, 4, "the code ended where the recording has a model request"),
    ],
)
def test_other_arguments_and_an_early_end_diverge(support, replay, change, step, what):
    vars(support).update(change)
    divergence = replay(support).divergence
    assert (divergence.step, divergence.what) == (step, what)


def test_a_completed_run_must_end_where_and_as_it_did(book, provider, replay):
    agent = Support(book, provider)
    agent.rounds = 1
    agent()

    def stubborn():
        agent.work()
        while True:
            with suppress(Exception):
                agent.ask("more")

    assert replay(agent).same
    assert "went on to a model request" in replay(stubborn).divergence.what
    assert "ZeroDivisionError" in replay(lambda: (agent.work(), 1 / 0)).divergence.diff


def test_a_cancelled_run_is_the_same_as_far_as_it_goes(book, provider, replay, impatient):
    agent = Support(book, provider)
    with pytest.raises(Halted), book.run("support") as run:
        agent.ask("Where is A1?")
        RunWriter.load(book._context, run.id).commit(lambda draft: cancel(draft, "ops", None))

    assert repr(replay(agent)) == "same: cancelled, operator_cancelled"
    assert "cancelled by ops" in agent.halts[0][0]
    assert not replay(lambda: agent.ask("Where is B2?")).same


@dataclass
class Parcel:
    due: date


class Lost(Exception):
    def __init__(self, order, depot):
        super().__init__(f"{order} at {depot}")


def test_tools_give_their_types_and_errors_again_in_steps_and_threads(book, replay):
    seen = []

    def track(order: str) -> Parcel:
        if order == "lost":
            raise Lost(order, "Leeds")
        return {"A1": Parcel(date(2026, 1, 2))}[order]

    def agent():
        with book.run("track", Limits(max_steps=3)) as run, ThreadPoolExecutor() as pool:
            for order in ("A1", "lost", "B2", "C3"):
                with run.step():
                    try:
                        seen.append(pool.submit(book.tool(track, run=run), order).result())
                    except (Lost, KeyError) as error:
                        seen.append((type(error).__name__, str(error)))

    with pytest.raises(Halted):
        agent()

    assert repr(replay(agent)) == "same: halted, limit_steps"
    assert seen == [Parcel(date(2026, 1, 2)), ("Lost", "lost at Leeds"), ("KeyError", "'B2'")] * 2


def test_what_a_tool_asked_of_a_model_is_skipped_and_counted(book, provider, replay):
    agent = Support(book, provider, max_model_calls=1)
    provider.answers(chat_reply())
    summarise = book.tool(lambda text: agent.ask(text).id)

    def work():
        summarise("one")
        summarise("two")

    with pytest.raises(Halted), book.run("nested", agent.limits):
        work()

    result = replay(work)
    assert (result.same, result.reason, result.skipped_calls) == (True, "limit_model_calls", 2)


def test_parallel_calls_finish_in_their_recorded_order_however_they_start(book, provider, replay):
    client, order = book.wrap(client_of(openai, provider.url, is_async=True)), []
    all_came, turn = threading.Barrier(3), {name: threading.Event() for name in "abc"}
    turn["c"].set()

    def script(request):
        all_came.wait(PATIENCE_SECONDS)
        name = request.body["messages"][0]["content"]
        turn[name].wait(PATIENCE_SECONDS)
        return chat_reply(name)

    async def ask(name):
        messages = [{"role": "user", "content": name}]
        reply = await client.chat.completions.create(model="house", messages=messages)
        order.append(reply.choices[0].message.content)
        turn[{"c": "a"}.get(name, "b")].set()

    async def agent(names="abc"):
        async with book.run("fan-out"):
            await asyncio.gather(*map(ask, names))

    provider.script = script
    asyncio.run(agent())

    assert all(replay(lambda names=names: agent(names)).same for names in permutations("abc"))
    assert order == list("cab") * 7
    assert '+      "content": "x",' in replay(lambda: agent("axc")).divergence.diff


def test_calls_that_one_halt_refused_together_replay_in_any_order(book, replay):
    @book.tool
    async def send(to):
        await asyncio.sleep(0)

    async def agent(names):
        await asyncio.gather(*map(send, names), return_exceptions=True)

    with pytest.raises(Halted), book.run("mail", Limits(max_tool_calls=1)):
        asyncio.run(agent("abc"))

    assert all(replay(lambda names=names: agent(names)).same for names in permutations("abc"))


def test_errors_and_retries_are_played_without_waiting(book, provider, replay, monkeypatch):
    def nap(seconds):
        """Threads of earlier tests may still be at work."""
        (naps.append if threading.current_thread() is ours else sleep)(seconds)

    agent, naps, ours, sleep = Support(book, provider), [], threading.current_thread(), time.sleep
    monkeypatch.setattr("time.sleep", nap)
    busy = Response({"error": "busy"}, 429, headers={"retry-after": "30"})
    bad = Response({"error": {"message": "too long"}}, 400)
    provider.answers(busy, Response(None), bad, Response(None))

    def work():
        with pytest.raises(openai.BadRequestError, match="too long"):
            agent.ask("one")
        agent.ask("two")

    with pytest.raises(openai.APIConnectionError), book.run("flaky"):
        work()
    naps.clear()

    assert repr(replay(work)) == "same: failed, agent_error"
    assert sum(naps) < 0.1


@pytest.mark.parametrize(
    ("work", "cause"),
    [
        (lambda a, run: run.tool_call("find"), "run.tool_call"),
        (lambda a, run: run.model_call("house", {}), "run.model_call"),
        (lambda a, run: a.client.models.list(), "GET /models"),
        (lambda a, run: a.book.run("sub", parent=run).__enter__(), "sub-run"),
        (lambda a, run: Driver(a.book, lambda turn: Complete()).run("x", "y"), "Driver.run"),
        (lambda a, run: a.book.approve(run.id, by="me"), "a real ledger"),
    ],
)
def test_real_work_is_refused_even_if_the_code_swallows_that(support, replay, work, cause):
    def agent():
        support.book.set_budget(Budget("hourly", max_runs=1, window="1h"))
        with suppress(Exception), support.book.run("support") as run:
            work(support, run)

    with pytest.raises(LedgerError, match=cause):
        replay(agent)


@pytest.mark.parametrize(
    ("settings", "damage", "cause"),
    [
        ({"content": False}, (), "was not kept"),
        ({"redact": lambda text: text.replace("A1", "**")}, (), "was redacted"),
        ({}, ["UPDATE content SET data = CAST('1' AS BLOB) WHERE form = 'pieces'"], "altered"),
        ({}, ["UPDATE content SET data = CAST('1' AS BLOB) WHERE form = 'exact'"], "altered"),
    ],
)
def test_inexact_content_is_refused_with_the_cause(db, provider, settings, damage, cause):
    with Ledger(db, **settings) as book:
        agent = Support(book, provider)
        agent()
        execute(db, *damage)
        with pytest.raises(LedgerError, match=cause):
            book.replay("last", agent)


def test_a_run_with_findings_is_refused(support, db, replay):
    columns = "(originator_id, originator_version, topic, state, hash)"
    copy = "SELECT originator_id, 99, topic, state, hash FROM events WHERE originator_version = 2"
    execute(db, f"INSERT INTO events {columns} {copy}")
    with pytest.raises(LedgerError, match="has findings"):
        replay(support)
