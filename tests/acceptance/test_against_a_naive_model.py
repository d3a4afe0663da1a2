"""The gate and the audit share their rules, so only a separate model can show them to be right."""

from collections import Counter
from contextvars import Context
from datetime import timedelta
from random import Random

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from ledger import Halted, Ledger, Limits, Price, Usage
from tests.support.ledger_reader import events_of, findings, rows
from tests.support.naive import NaiveRun, price

PRICES = {"house": Price(input=1, output=10), "free": Price(input=0, output=0)}
TOOL_PRICES = {"p": "0.000055"}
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
LOOSE = dict.fromkeys(CHOICES, 0) | {
    "max_steps": 50,
    "max_consecutive_tool_failures": 9,
    "loop_threshold": 9,
    "tools": {},
}
SHARED_WITH_SUB_RUNS = {
    "max_active_time",
    "max_elapsed_time",
    "max_model_calls",
    "max_total_tokens",
    "max_cost",
    "max_tool_calls",
    "max_calls",
}
# Moves are drawn evenly from a seed: Hypothesis's own draws favour the first of each choice.
DICE = st.integers(0, 2**32).map(Random)


class Pair:
    """A real run, its naive twin, and the work that is open in both."""

    def __init__(self, book, chosen, parent=None):
        units = {f"max_{k}_time": chosen[f"max_{k}_time"] / 1000 for k in ("active", "elapsed")}
        limits = Limits(**chosen | units | {"max_cost": chosen["max_cost"] / 1e6})
        self.run = book.run("machine", limits, parent=parent and parent.run)
        self.model, self.parent = NaiveRun(chosen, parent and parent.model), parent
        self.steps, self.calls, self.tools, self.raised = [], [], [], None
        self.is_open = self.attempt(self.model.start, self.run.__enter__)

    def attempt(self, predict, action):
        """Put one request to both, and say whether it was admitted."""
        if self.model.halt is None and (halt := predict()):
            self.model.stop(halt)
        if self.model.halt is None:
            Context().run(action)
            return True
        with pytest.raises(Halted) as raised:
            Context().run(action)
        assert raised.value.reason == self.model.reason
        self.raised = raised.value
        return False

    def leave(self, halted_child=None):
        self.is_open, error = False, halted_child and halted_child.raised
        self.model.leave(halted_child and halted_child.model)
        try:
            Context().run(self.run.__exit__, error and type(error), error, None)
        except Halted as halted:
            self.raised = halted

    def compare(self, db):
        """Check what the ledger says of the ended run, and return its halt if it has one."""
        model, calls = self.model, self.model.calls
        columns = "reason, steps, model_calls, tool_calls, input_tokens, output_tokens"
        assert rows(db, f"SELECT {columns} FROM runs WHERE id = ?", self.run.id) == [
            (
                model.reason,
                *map(len, (model.steps, calls, model.tools)),
                *(sum(call[side] for call in calls) for side in ("input", "output")),
            )
        ]
        costs = [price(call["model"], call["input"], call["output"]) or 0 for call in calls]
        sql = "SELECT reported_micros + estimated_micros, held_micros FROM runs WHERE id = ?"
        assert rows(db, sql, self.run.id) == [
            (sum(costs) + sum(bill["micros"] for bill in model.bills), 0)
        ]
        if model.halt is None:
            return None
        [event] = [e for e in events_of(db, self.run.id) if hasattr(e, "settled")]
        assert (event.reason, event.settled, event.held, event.requested) == model.halt
        return event


class Gate(RuleBasedStateMachine):
    """One run at a time. Each rule acts on `self.pair`."""

    CLOCK_MOVES_MS = (10, 10, 20, -10)
    TOOL_BATCHES = ("a", "b", "aa", "aaa", "baa", "abab")
    STATED_MICROS = None  # the cost that is given with a rare result

    def __init__(self, book, db, clock, halts):
        super().__init__()
        self.book, self.db, self.clock, self.halts, self.pairs = book, db, clock, halts, []

    @initialize(dice=DICE)
    def begin(self, dice):
        self.began, self.pair = self.clock.now, Pair(self.book, self.draw_limits(dice))
        self.pairs = [self.pair]

    def draw_limits(self, dice):
        return {name: dice.choice(values) for name, values in CHOICES.items()}

    @rule(dice=DICE)
    def start_step(self, dice):
        step = self.pair.run.step()
        if self.pair.attempt(self.pair.model.start_step, step.__enter__):
            self.pair.steps.append((step, self.pair.model.steps[-1]))
        else:
            self.next_run(dice)

    @rule(dice=DICE)
    def finish_step(self, dice):
        if self.pair.steps:
            step, twin = self.pair.steps.pop(dice.randrange(len(self.pair.steps)))
            Context().run(step.__exit__, None, None, None)
            if twin[1] is None:
                twin[1] = self.pair.model.now

    @rule(dice=DICE)
    def start_calls(self, dice):
        for _ in range(dice.randint(1, 2)):
            name, cap = dice.choice(["house"] * 6 + ["free", ""]), dice.choice([10, 10, 20, None])
            call = self.pair.run.model_call(name, {}, max_output_tokens=cap, input_tokens=10)
            if self.pair.attempt(
                lambda n=name, c=cap: self.pair.model.start_call(n, 10, c), call.__enter__
            ):
                twin = self.pair.model.calls[-1]
                assert call.max_output_tokens == (twin["output"] or None)
                assert call.timeout == self.pair.model.timeout()
                self.pair.calls.append((call, twin))

    @rule(dice=DICE)
    def finish_call(self, dice):
        if not self.pair.calls:
            return
        call, twin = self.pair.calls.pop(dice.randrange(len(self.pair.calls)))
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
            self.pair.attempt(lambda: halt, lambda: call.record("reply", usage))
        call.__exit__(None, TimeoutError() if outcome == "lost" else None, None)

    @rule(dice=DICE)
    def start_tools(self, dice):
        for name in dice.choice(self.TOOL_BATCHES):
            call = self.pair.run.tool_call(name, {})
            if self.pair.attempt(
                lambda name=name: self.pair.model.start_tool(name), call.__enter__
            ):
                assert call.timeout == self.pair.model.timeout()
                self.pair.tools.append(
                    (call, name, len(self.pair.model.seen) - 1, self.pair.model.bills[-1])
                )
        self.finish_tools(dice)

    @rule(dice=DICE)
    def finish_tools(self, dice):
        for _ in range(min(len(self.pair.tools), dice.choice([0, 1, 2, 9]))):
            call, name, place, bill = self.pair.tools.pop(dice.randrange(len(self.pair.tools)))
            kind = dice.choice(["tool_result"] * 4 + ["tool_error"])
            result = dice.choice("xxxxxxxy")
            stated = self.STATED_MICROS if result == "y" else None
            (call.record if kind == "tool_result" else call.failed)(
                result, cost=stated and stated / 1e6
            )
            bill.update(held=False, micros=stated or bill["micros"])
            self.pair.model.seen[place] = (name, kind, result)

    @rule(dice=DICE)
    def go_round(self, dice):
        for name in dice.choice(["a", "ac", "acd", "aac"]) * dice.randint(1, 3):
            call = self.pair.run.tool_call(name, {})
            if self.pair.attempt(
                lambda name=name: self.pair.model.start_tool(name), call.__enter__
            ):
                call.record("x")
                self.pair.model.seen[-1] = (name, "tool_result", "x")
        self.start_step(dice)

    @rule()
    def decide_badly(self):
        if self.pair.attempt(lambda: None, lambda: self.pair.run.invalid_decision("unknown tool")):
            self.pair.model.seen.append((None, "invalid_decision", None))

    @rule(dice=DICE)
    def move_clock(self, dice):
        self.clock.advance(milliseconds=dice.choice(self.CLOCK_MOVES_MS))
        # The ledger knows of a time only once an event holds it, so write one.
        shown_ms = (self.clock.now - self.began) // timedelta(milliseconds=1)
        self.pair.model.clock.now = max(self.pair.model.now, shown_ms)
        self.start_step(dice)

    def next_run(self, dice):
        self.teardown()
        self.begin(dice)

    def teardown(self):
        pairs, self.pairs = self.pairs, []
        for pair in pairs:
            if pair.is_open:
                pair.leave()
        run_ids = {pair.model: pair.run.id for pair in pairs}
        for pair in pairs:
            if halt := pair.compare(self.db):
                by = pair.model.refused_by
                if by not in (None, pair.model):
                    assert halt.scope == f"ancestor:{run_ids[by]}"
                    self.halts["an ancestor's", halt.limit] += 1
                    self.halts["generations up", pair.model.line.index(by)] += 1
                    self.halts["an ancestor that had ended"] += by.ended < pair.model.ended
                self.halts["a sub-run's halt"] += halt.via is not None
                self.halts[halt.limit or halt.cause] += 1
                self.halts["a paid tool"] += (halt.request.kind, halt.unit) == ("tool", "micros")


class GateWithSubRuns(Gate):
    """A run and its descendants take turns, and end in any order."""

    CLOCK_MOVES_MS = (10, 10, 20)

    def draw_limits(self, dice):
        """Only a few, so that a run lives long enough to meet its ancestors' limits."""
        names = dice.sample(list(CHOICES), 2 if self.pairs else 3)
        return LOOSE | {name: dice.choice([v for v in CHOICES[name] if v]) for name in names}

    def move(self, dice):
        calls = [self.start_calls, self.finish_call, self.start_tools, self.finish_tools]
        steps = [self.start_step, self.finish_step, self.move_clock]
        runs = [self.start_sub_run, self.switch_run, self.leave_early]
        dice.choice(calls + steps + runs)(dice)

    def start_sub_run(self, dice):
        self.pairs.append(Pair(self.book, self.draw_limits(dice), self.pair))
        if self.pairs[-1].is_open:
            self.pair = self.pairs[-1]
        else:
            self.next_run(dice)

    def switch_run(self, dice):
        self.pair = dice.choice([pair for pair in self.pairs if pair.is_open])
        dice.choice([self.start_calls, self.move_clock])(dice)

    def leave_early(self, dice):
        if len(still_open := [pair for pair in self.pairs if pair.is_open]) > 1:
            self.pair = dice.choice(still_open)
            self.next_run(dice)

    def next_run(self, dice):
        pair = self.pair
        pair.leave()
        while pair.raised and pair.parent and pair.parent.is_open and dice.random() < 0.4:
            pair.parent.leave(halted_child=pair)
            pair = pair.parent
        if still_open := [pair for pair in self.pairs if pair.is_open]:
            self.pair = dice.choice(still_open)
        else:
            super().next_run(dice)
            self.start_sub_run(dice)


class GateWithPaidTools(GateWithSubRuns):
    TOOL_BATCHES = ("p", "pp", "ap", "ppp")
    STATED_MICROS = 110

    def draw_limits(self, dice):
        return LOOSE | {"max_cost": dice.choice([0, 330, 440]), "max_output_tokens_per_call": 10}


@pytest.mark.filterwarnings("ignore:.*turns that limit off")
def test_the_gate_agrees_with_a_naive_model_on_paid_tools(sqlite_db, clock):
    halts, dice = Counter(), Random(0)
    with Ledger(sqlite_db, prices=PRICES, tool_prices=TOOL_PRICES, clock=clock) as book:
        for _ in range(12):
            gate = GateWithPaidTools(book, sqlite_db, clock, halts)
            gate.begin(dice)
            gate.start_sub_run(dice)
            for _ in range(20):
                dice.choice([gate.move, gate.move, gate.start_tools])(dice)
            gate.teardown()
    assert set(+halts) >= {"a paid tool", ("an ancestor's", "max_cost")}
    assert findings(sqlite_db) == []


@pytest.mark.filterwarnings("ignore:.*turns that limit off")
def test_the_gate_agrees_with_a_naive_model_however_work_interleaves(sqlite_db, clock):
    halts = Counter()
    with Ledger(sqlite_db, prices=PRICES, clock=clock) as book:
        run_state_machine_as_test(
            lambda: Gate(book, sqlite_db, clock, halts),
            settings=settings(max_examples=120, stateful_step_count=50, phases=["generate"]),
        )
    assert set(halts) >= set(CHOICES) - {"max_output_tokens_per_call", "tools"} | {"max_calls"}
    assert findings(sqlite_db) == []


def test_the_gate_agrees_with_a_naive_model_on_sub_runs(sqlite_db, clock):
    # One seed of our own: Hypothesis's draws change with the source, and some halts are rare.
    halts, dice = Counter(), Random(0)
    with Ledger(sqlite_db, prices=PRICES, clock=clock) as book:
        for _ in range(45):
            gate = GateWithSubRuns(book, sqlite_db, clock, halts)
            gate.begin(dice)
            gate.start_sub_run(dice)
            for _ in range(35):
                gate.move(dice)
            gate.teardown()
    met = set(+halts)
    assert met >= {("an ancestor's", limit) for limit in SHARED_WITH_SUB_RUNS}
    assert met >= {("generations up", 2), "an ancestor that had ended"}
    assert met >= {"ancestor_ended", "a sub-run's halt"}
    assert findings(sqlite_db) == []
