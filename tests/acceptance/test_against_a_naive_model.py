"""The gate and the audit share their rules, so only a separate model can show them to be right."""

from collections import Counter
from contextlib import suppress
from contextvars import Context
from datetime import timedelta
from random import Random

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from ledger import Halted, Ledger, Limits, Price, Usage
from tests.support.ledger_reader import events_of, findings, rows
from tests.support.naive import NaiveRun

PRICES = {"house": Price(input=1, output=10), "free": Price(input=0, output=0)}
# Small round amounts, so that totals often land exactly on a limit.
CHOICES = {
    "max_steps": [3, 50, 50],
    "max_consecutive_tool_failures": [2, 3, 9],
    "loop_threshold": [2, 3, 9],
    "cycle_threshold": [0, 2, 2, 3],
    "max_active_time": [0, 0, 20],
    "max_elapsed_time": [0, 0, 10, 30],
    "max_model_calls": [0, 0, 3],
    "max_total_tokens": [0, 0, 60],
    "max_cost": [0, 0, 330],
    "max_tool_calls": [0, 0, 0, 6],
    "max_output_tokens_per_call": [0, 10, 20],
    "tools": [{}, {}, {"a": {"max_calls": 3}}, {"a": {"loop_threshold": 4}}],
}
# Moves are drawn evenly from a seed: Hypothesis's own draws favour the first of each choice.
DICE = st.integers(0, 2**32).map(Random)


class Gate(RuleBasedStateMachine):
    def __init__(self, book, db, clock, halts):
        super().__init__()
        self.book, self.db, self.clock, self.halts, self.run = book, db, clock, halts, None

    @initialize(dice=DICE)
    def begin(self, dice):
        chosen = {name: dice.choice(values) for name, values in CHOICES.items()}
        units = {f"max_{k}_time": chosen[f"max_{k}_time"] / 1000 for k in ("active", "elapsed")}
        limits = Limits(**chosen | units | {"max_cost": chosen["max_cost"] / 1e6})
        self.model, self.halt, self.began = NaiveRun(chosen), None, self.clock.now
        self.steps, self.calls, self.tools = [], [], []
        self.run = Context().run(self.book.run("machine", limits).__enter__)

    def attempt(self, predict, action):
        """Put one request to both, and say whether it was admitted."""
        self.halt = self.halt or predict()
        if self.halt is None:
            Context().run(action)
            return True
        with pytest.raises(Halted) as raised:
            Context().run(action)
        assert raised.value.reason == self.halt[0]
        return False

    @rule(dice=DICE)
    def start_step(self, dice):
        step = self.run.step()
        if self.attempt(self.model.start_step, step.__enter__):
            self.steps.append((step, self.model.steps[-1]))
        else:
            self.next_run(dice)

    @rule(dice=DICE)
    def finish_step(self, dice):
        if self.steps:
            step, twin = self.steps.pop(dice.randrange(len(self.steps)))
            Context().run(step.__exit__, None, None, None)
            twin[1] = self.model.now

    @rule(dice=DICE)
    def start_calls(self, dice):
        for _ in range(dice.randint(1, 2)):
            name, cap = dice.choice(["house"] * 6 + ["free", ""]), dice.choice([10, 10, 20, None])
            call = self.run.model_call(name, {}, max_output_tokens=cap, input_tokens=10)
            if self.attempt(lambda n=name, c=cap: self.model.start_call(n, 10, c), call.__enter__):
                twin = self.model.calls[-1]
                assert call.max_output_tokens == (twin["output"] or None)
                assert call.timeout == self.model.timeout()
                self.calls.append((call, twin))

    @rule(dice=DICE)
    def finish_call(self, dice):
        if not self.calls:
            return
        call, twin = self.calls.pop(dice.randrange(len(self.calls)))
        outcome = dice.choice([*["answered", "silent", "refused", "lost"] * 4, "impossible"])
        twin["held"] = False
        if outcome == "answered":
            twin.update(input=dice.choice([0, 10, 30]), output=dice.choice([0, 10]))
            call.record("reply", Usage(input=twin["input"], output=twin["output"]))
        elif outcome == "refused":
            twin.update(model="free", input=0, output=0)
            call.failed("429")
        elif outcome == "impossible":
            halt, usage = ("model_unavailable", 0, 0, None), Usage(input=-1, output=0)
            self.attempt(lambda: halt, lambda: call.record("reply", usage))
        call.__exit__(None, TimeoutError() if outcome == "lost" else None, None)

    @rule(dice=DICE)
    def start_tools(self, dice):
        for name in dice.choice(["a", "b", "aa", "aaa", "baa", "abab"]):
            call = self.run.tool_call(name, {})
            if self.attempt(lambda name=name: self.model.start_tool(name), call.__enter__):
                assert call.timeout == self.model.timeout()
                self.tools.append((call, name, len(self.model.seen) - 1))
        self.finish_tools(dice)

    @rule(dice=DICE)
    def finish_tools(self, dice):
        for _ in range(min(len(self.tools), dice.choice([0, 1, 2, 9]))):
            call, name, place = self.tools.pop(dice.randrange(len(self.tools)))
            kind = dice.choice(["tool_result"] * 4 + ["tool_error"])
            result = dice.choice("xxxxxxxy")
            (call.record if kind == "tool_result" else call.failed)(result)
            self.model.seen[place] = (name, kind, result)

    @rule(dice=DICE)
    def go_round(self, dice):
        for name in dice.choice(["a", "ac", "acd", "aac"]) * dice.randint(1, 3):
            call = self.run.tool_call(name, {})
            if self.attempt(lambda name=name: self.model.start_tool(name), call.__enter__):
                call.record("x")
                self.model.seen[-1] = (name, "tool_result", "x")
        self.start_step(dice)

    @rule()
    def decide_badly(self):
        if self.attempt(lambda: None, lambda: self.run.invalid_decision("unknown tool")):
            self.model.seen.append((None, "invalid_decision", None))

    @rule(dice=DICE)
    def move_clock(self, dice):
        self.clock.advance(milliseconds=dice.choice([10, 10, 20, -10]))
        # The ledger knows of a time only once an event holds it, so write one.
        shown_ms = (self.clock.now - self.began) // timedelta(milliseconds=1)
        self.model.now = max(self.model.now, shown_ms)
        self.start_step(dice)

    def next_run(self, dice):
        self.teardown()
        self.begin(dice)

    def teardown(self):
        run, self.run = self.run, None
        if run is None:
            return
        with suppress(Halted):
            Context().run(run.__exit__, None, None, None)
        model, calls = self.model, self.model.calls
        columns = "reason, steps, model_calls, tool_calls, input_tokens, output_tokens"
        assert rows(self.db, f"SELECT {columns} FROM runs WHERE id = ?", run.id) == [
            (
                self.halt and self.halt[0],
                *map(len, (model.steps, calls, model.tools)),
                *(sum(call[side] for call in calls) for side in ("input", "output")),
            )
        ]
        if self.halt:
            [event] = [e for e in events_of(self.db, run.id) if hasattr(e, "settled")]
            assert (event.reason, event.settled, event.held, event.requested) == self.halt
            self.halts[event.limit] += 1


def test_the_gate_agrees_with_a_naive_model_however_work_interleaves(sqlite_db, clock):
    halts = Counter()
    with Ledger(sqlite_db, prices=PRICES, clock=clock) as book:
        run_state_machine_as_test(
            lambda: Gate(book, sqlite_db, clock, halts),
            settings=settings(max_examples=120, stateful_step_count=50, phases=["generate"]),
        )
    assert set(halts) >= set(CHOICES) - {"max_output_tokens_per_call", "tools"} | {"max_calls"}
    assert findings(sqlite_db) == []
