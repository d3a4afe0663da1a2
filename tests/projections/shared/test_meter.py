"""The sliding window against a plain list of everything that was ever counted."""

import random
from datetime import timedelta
from functools import partial

import pytest

from projections.shared import events as shared
from projections.shared.meter import CHECKPOINT_EVERY, Meter, Reading
from tests.support.clock import Clock

TICK = timedelta(microseconds=1)


class Naive:
    def __init__(self, now):
        self.now, self.entries = now, {}  # each is (time, kind, amount)

    def take(self, number, event, window):
        if not getattr(event, "provisional", False):  # that may come from an operator's clock
            self.now = max(self.now, event.at)
        if isinstance(event, shared.RunCounted):
            self.entries[number] = (self.now, "run", 1)
        elif isinstance(event, shared.StepCounted):
            self.entries[number] = (self.now, "step", 1)
        elif isinstance(event, shared.SpendHeld):
            self.entries[event.call] = (self.now, "held", event.micros)
        elif not event.provisional:
            self.entries[event.call] = (self.now, "settled", event.micros)
        elif event.call in self.entries:
            self.entries[event.call] = (self.entries[event.call][0], "estimated", event.micros)
        # A hold that a checkpoint finds outside its window is gone, even for a wider one later.
        for key, (at, kind, _) in list(self.entries.items()):
            is_stale = kind in ("held", "estimated") and at <= self.now - window
            if is_stale and number % CHECKPOINT_EVERY == 0:
                del self.entries[key]

    def reading(self, at, window):
        inside = [e for e in self.entries.values() if e[0] > max(at, self.now) - window]
        kinds = ("run",), ("step",), ("settled", "estimated"), ("held",)
        return Reading(*(sum(n for _, kind, n in inside if kind in each) for each in kinds))


def next_event(chance, number, at, open_calls):
    kind = chance.choice(["run", "step", "hold", "hold", "settle", "settle"])
    if kind == "hold":
        open_calls[number] = False
        return shared.SpendHeld(at=at, call=number, micros=chance.randrange(100))
    if kind == "settle" and open_calls:
        call = chance.choice(list(open_calls))
        provisional = not open_calls.pop(call) and chance.random() < 0.4
        if provisional:
            open_calls[call] = True
        micros = chance.randrange(100)
        return shared.SpendSettled(at=at, call=call, micros=micros, provisional=provisional)
    return (shared.RunCounted if kind == "run" else shared.StepCounted)(at=at)


def is_within(micros, runs, reading):
    return reading.settled_micros + reading.held_micros <= micros and reading.runs <= runs


@pytest.mark.parametrize("seed", range(12))
def test_a_meter_agrees_with_a_naive_list_and_names_the_first_moment_with_room(seed):
    chance, clock, stored, open_calls = random.Random(seed), Clock(), [], {}
    meter, naive = Meter(lambda version: stored[version - 1]), Naive(clock.now - timedelta(1))
    window, refusals = timedelta(seconds=30), 0
    for number in range(3 * CHECKPOINT_EVERY + 9):
        if chance.random() < 0.05:
            window = timedelta(seconds=chance.choice([1, 10, 30, 500]))
        clock.advance(seconds=chance.choice([0, 0, 0, 1, 1, 2, 10, -7]))
        event = next_event(chance, number, clock.now, open_calls)
        stored.append(meter.stamped(event, window))
        if stored[-1].checkpoint:  # as a new process would begin
            meter = Meter(meter.earlier, number)
        meter = meter.after(stored[-1])
        naive.take(number, event, window)

        at = clock.now + timedelta(seconds=chance.choice([-20, 0, 0, 1, 10, 30]))
        assert meter.reading(at, window) == naive.reading(at, window)

        fits = partial(is_within, chance.randrange(300), chance.randrange(9))
        if not fits(naive.reading(at, window)):
            room_at, refusals = meter.room_at(window, fits), refusals + 1
            assert room_at > max(at, naive.now)
            assert fits(naive.reading(room_at, window))
            assert not fits(naive.reading(room_at - TICK, window))
    assert refusals > 10
