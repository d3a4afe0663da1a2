"""Runs for an operator to act on. Commands read the wall clock, so these are set by it."""

import json
from datetime import UTC, datetime, timedelta

from ledger import Call, Complete, Driver, tool


def ago(clock, **length):
    clock.now = datetime.now(UTC) - timedelta(**length)


def refunder(book, note="none", effect=lambda note: "refunded"):
    """A driver whose one tool needs an approval."""

    @tool(effect="remote_mutation")
    def refund(cents: int, note: str) -> str:
        return effect(note)

    def agent(turn):
        return Complete("done") if turn.steps else Call("refund", {"cents": 500, "note": note})

    return Driver(book, agent, [refund])


def pick(facts, keys):
    return tuple(facts[key] for key in keys.split())


def instead_of_sleeping(monkeypatch, command, *actions):
    """Each wait does the next action, and the one after the last is Ctrl-C."""
    left = list(actions)

    def sleep(seconds):
        if not left:
            raise KeyboardInterrupt
        left.pop(0)()

    monkeypatch.setattr(f"cli.commands.{command}.sleep", sleep)
    return left


def lines(result):
    assert result.code == 0, result
    return [json.loads(line) for line in result.out.splitlines()]
