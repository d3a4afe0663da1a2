"""Batches and lines of conversation, as the gate reads them from a real SDK's traffic."""

from collections import Counter
from contextlib import suppress
from itertools import count
from random import Random

import openai
import pytest

from ledger import Halted, Ledger, Limits
from ledger.gate import run_start
from projections.run_streaks import REMEMBERED_REPLIES
from projections.state import fold
from projections.whatif.trial import Trial
from tests.ledger.providers.dialects import client_of
from tests.support.ledger_reader import events_of, findings
from tests.support.naive_lines import USER_SPOKE, NaiveLine
from tests.support.provider import chat_reply

IDS = count()
READ = ("read", "text")


def user(words):
    return {"role": "user", "content": words}


class Agent:
    """One conversation. `shown` chooses what a request holds of its history."""

    def __init__(self, scene, task="Go.", system="You help.", shown=list):
        self.scene, self.shown, self.messages = scene, shown, [user(task)]
        self.system = {"role": "system", "content": system}

    def step(self, *calls, text="Done."):
        """The model asks for `calls`, each a (tool, result), or else answers with `text`."""
        tools = [(f"c{next(IDS)}", name, {}) for name, _ in calls]
        reply = chat_reply(text, tools)
        self.scene.provider.answers(reply)
        messages = [self.system, *self.shown(self.messages)]
        self.scene.client.chat.completions.create(model="house", messages=messages)
        self.messages.append(reply["choices"][0]["message"])
        for (call_id, _, _), (_, result) in zip(tools, calls, strict=True):
            self.messages.append({"role": "tool", "tool_call_id": call_id, "content": result})


class Scene:
    def __init__(self, book, db, provider):
        self.book, self.db, self.provider = book, db, provider
        self.client = book.wrap(client_of(openai, provider.url))

    def play(self, work, **limits):
        """The halt's reason, or None, and how many requests were sent."""
        self.provider.requests.clear()
        with suppress(Halted), self.book.run("scene", Limits(**limits)) as self.run:
            work()
        self.events = events_of(self.db, self.run.id)
        self.halt = fold(self.events).halt
        return self.halt and self.halt.reason, len(self.provider.requests)


@pytest.fixture
def scene(sqlite_db, provider):
    with Ledger(sqlite_db) as book:
        yield Scene(book, sqlite_db, provider)
    assert findings(sqlite_db) == []


def summary(messages):
    return [user(f"Summary of {len(messages)} messages.")]


HISTORIES = {
    "whole": list,
    "the last turn": lambda m: m[-2:],
    "the task and the last turn": lambda m: m[:1] + m[1:][-2:],
    "a summary and the last turn": lambda m: summary(m) + m[1:][-2:],
    "no tool messages": lambda m: m[:1],
    "no results": lambda m: [each for each in m if each["role"] != "tool"],
    "a summary every other time": lambda m: summary(m) + (m[-2:] if len(m) % 4 == 3 else []),
}


@pytest.mark.parametrize("history", HISTORIES)
def test_a_loop_is_seen_whatever_the_history_keeps(scene, history):
    agent = Agent(scene, shown=HISTORIES[history])
    assert scene.play(lambda: [agent.step(READ) for _ in range(9)]) == ("loop_detected", 3)


def test_a_loop_is_seen_when_each_request_only_tells_what_was_done(scene):
    def work():
        for n in range(9):
            Agent(scene, f"Step {n}: read gave text." if n else "Go.").step(READ)
            with scene.run.tool_call("read", {}) as call:
                call.record("text")

    assert scene.play(work) == ("loop_detected", 3)


def test_a_batch_of_any_size_repeats_in_any_order(scene):
    agent, calls = Agent(scene), [(f"read{n}", "text") for n in range(70)]

    def work():
        return [agent.step(*Random(n).sample(calls, 70)) for n in range(9)]

    assert scene.play(work) == ("loop_detected", 3)


@pytest.mark.parametrize("text", ["", " \n", None])
@pytest.mark.parametrize("nudged", [False, True])
def test_empty_replies_are_a_loop(scene, text, nudged):
    agent = Agent(scene, shown=list if nudged else lambda m: m[:1])

    def work():
        for _ in range(9):
            agent.step(text=text)
            agent.messages.append(user("Go on."))

    assert scene.play(work) == ("loop_detected", 3)
    assert "3 empty replies" in scene.halt.detail


@pytest.mark.parametrize("calls", [(), [("label", "never sent")]])
def test_the_same_reply_about_each_of_many_documents_is_no_loop(scene, calls):
    def work():
        return [Agent(scene, f"Document {n}").step(*calls, text="") for n in range(6)]

    assert scene.play(work) == (None, 6)


@pytest.mark.parametrize("tasks", ["abcde", "aaa"])
def test_agents_with_one_system_prompt_do_not_add_up(scene, tasks):
    agents = [Agent(scene, task) for task in tasks]

    def work():
        return [agent.step(*calls) for calls in ([READ], [READ], []) for agent in agents]

    assert scene.play(work) == (None, 3 * len(tasks))


def test_side_calls_do_not_end_a_streak(scene):
    agent = Agent(scene)

    def work():
        for _ in range(9):
            agent.step(READ)
            Agent(scene, "Name this chat.", system="You write titles.").step()

    assert scene.play(work) == ("loop_detected", 6)


def test_a_frameworks_retries_stay_in_their_batch(scene):
    agent = Agent(scene)

    def work():
        for n in range(9):
            agent.step(("fetch", f"Error: {n}"))
            for _ in range(4):
                with scene.run.tool_call("fetch", {}) as call:
                    call.failed(f"down {n}")

    assert scene.play(work) == ("repeated_tool_failures", 3)


def test_calls_that_a_tool_makes_itself_are_no_loop(scene):
    agent = Agent(scene)

    def work():
        for n in range(5):
            agent.step(("fetch", f"page {n}"))
            with scene.run.tool_call("fetch", {}) as call:
                with scene.run.tool_call("log_in", {}) as inner:
                    inner.record("ok")
                call.record(f"page {n}")

    assert scene.play(work) == (None, 5)


def test_many_side_calls_neither_grow_the_state_nor_hide_a_loop(scene):
    lead, helper = Agent(scene), Agent(scene, system="You search.", shown=lambda m: m[-2:])

    def work():
        lead.step(READ)
        lead.step(READ)
        for n in range(REMEMBERED_REPLIES + 9):
            helper.step(("search", str(n)))
        lead.step(READ)
        lead.step(READ)

    assert scene.play(work, max_steps=999) == ("loop_detected", REMEMBERED_REPLIES + 12)
    assert len(fold(scene.events).streaks.lines) == REMEMBERED_REPLIES


def test_what_if_tries_the_new_rules_on_an_older_run(scene, monkeypatch):
    def tried(rules):
        trial = Trial(scene.events[0], scene.events[0].limits, (), rules)
        for event in scene.events[1:]:
            trial.take(event)
        result = trial.finish()
        return result.verdict, result.steps_run, result.notes

    monkeypatch.setattr(run_start, "RULES_VERSION", 1)
    agent = Agent(scene)
    assert scene.play(lambda: [agent.step(READ, ("list", "a")) for _ in range(6)]) == (None, 6)
    assert not any(getattr(e, "place", None) or getattr(e, "asked_by", None) for e in scene.events)
    assert (tried(None), tried(2)) == (("same", 6, ()), ("halts", 3, ("inferred_lines",)))

    agents = [Agent(scene, task) for task in "abc"]

    def work():
        return [agent.step(*calls) for calls in ([READ], []) for agent in agents]

    assert scene.play(work) == ("loop_detected", 5)
    assert tried(2) == ("unknown", 5, ("inferred_lines",))


def test_the_gate_agrees_with_a_naive_model_however_conversations_interleave(scene):
    batches = [[READ], [READ], [READ, READ], [READ, ("list", "Error: a")], [("list", "Error: a")]]
    batches += [[("list", "Error: b"), ("read", "Error: c")], []]
    dice, met = Random(0), Counter()

    def work(limits, due):
        agents = [Agent(scene, f"Task {n}") for n in range(dice.randint(1, 3))]
        lines = {agent: NaiveLine(limits) for agent in agents}
        for n in range(14):
            agent = agents[n] if n < len(agents) else dice.choice(agents)
            calls = dice.choice(batches)
            due[:] = lines[agent].check() or ()
            agent.step(*dice.sample(calls, len(calls)))
            assert not due
            if calls:
                lines[agent].add_batch((*call, call[1].startswith("Error")) for call in calls)
            else:
                agent.messages.append(user("And now?"))
                lines[agent].history.append(USER_SPOKE)

    for _ in range(40):
        names = "max_consecutive_tool_failures", "loop_threshold"
        limits = {name: dice.choice([2, 3]) for name in names} | {"cycle_threshold": 2}
        due = []
        scene.play(lambda limits=limits, due=due: work(limits, due), **limits)
        assert due == ([scene.halt.reason, scene.halt.settled] if scene.halt else [])
        met[scene.halt and scene.halt.limit] += 1
    assert set(met) == {None, *limits}
