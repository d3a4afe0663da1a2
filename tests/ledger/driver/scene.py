"""Small parts from which the driver's tests build their runs."""

from ledger import Call, Complete, Driver, tool
from tests.support.ledger_reader import events_of, rows
from tests.support.raw_sql import execute

REFUND = Call("refund", {"order": "A1"})


def scripted(*decisions):
    """An agent that makes these decisions in turn, and completes with what it observed."""

    def agent(turn):
        if len(turn.steps) < len(decisions):
            return decisions[len(turn.steps)]
        return Complete([[o.kind, o.result] for step in turn.steps for o in step.observations])

    return agent


def refunding(book, ran, default_cents=500, **options):
    """A driver whose one call needs approval. What really runs is added to `ran`."""

    @tool(effect="remote_mutation")
    def refund(order: str, cents: int = default_cents) -> str:
        ran.append((order, cents))
        return "refunded"

    return Driver(book, scripted(REFUND), [refund], **options)


def lapse(db):
    execute(db, "UPDATE leases SET expires_ms = expires_ms - 31000")


def only_run(db):
    [(run_id,)] = rows(db, "SELECT id FROM runs")
    return run_id


def logged(db, run_id, kind):
    return [event for event in events_of(db, run_id) if event.type == kind]
