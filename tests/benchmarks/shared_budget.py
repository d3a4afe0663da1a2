"""Time a budget's check with 100 and with 100,000 events in its history, on both stores.

python -m tests.benchmarks.shared_budget
"""

import os
import secrets
import tempfile
import time
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from statistics import median
from urllib.parse import quote

from ledger import Budget, Ledger, Limits
from projections.chain import encode
from projections.shared import events as shared
from tests.conftest import PRICES
from tests.ledger.gate.shared.work import holding, job
from tests.support import postgres, raw_sql
from tests.support.clock import Clock
from tests.support.processes import forking, run_children

SIZES = (100, 100_000)
WARM_ROUNDS, COLD_ROUNDS = 301, 41
WINDOW = timedelta(hours=1)
STREAM = "budget:all:1:"


def fill(db, events):
    """Write a history straight into the meter, over two windows that end at the clock's start."""
    start = Clock().now - 2 * WINDOW
    with Ledger(db) as book:
        book.set_budget(Budget("all", max_cost="1000000", window=WINDOW))
        (head, meter), records = book._context.streams.folded_meter(STREAM), []
        for number in range(events):
            kind = shared.SpendSettled if number % 2 else shared.SpendHeld
            at = start + 2 * WINDOW * (number + 1) / events
            event = meter.stamped(kind(at=at, call=number // 2, micros=10_000), WINDOW)
            records.append(encode(STREAM, head, event))
            head, meter = records[-1].head, meter.after(event)
        book._context.store.append(records, [])


def check_ms(book, clock):
    """From asking for a model call until its hold is durable."""
    clock.advance(seconds=1)
    with book.run("timed", Limits()) as run:
        before = time.perf_counter()
        with holding(run, 1) as call:
            taken = time.perf_counter() - before
            call.failed("not sent")
    return taken * 1_000


def first_check_ms(db):
    taken = forking.Value("d")

    def in_a_new_process():
        clock = Clock()
        with Ledger(db, prices=PRICES, clock=clock) as book:
            taken.value = check_ms(book, clock)

    assert run_children(in_a_new_process) == [0]
    return taken.value


def report(store, label, rounds):
    short, long = map(median, zip(*rounds, strict=True))
    print(f"| {store} | {label} | {short:.2f} ms | {long:.2f} ms | {long / short:.2f} |")


def measure(store, new_db):
    """Rounds alternate between the sizes, so that other load falls on both alike."""
    long = new_db()
    fill(long, SIZES[1])

    def short_ledgers(rounds, rounds_each=10):
        # Each check adds two events, so the short history is replaced before it grows much.
        for number in range(rounds):
            if number % rounds_each == 0:
                fill(db := new_db(), SIZES[0])
            yield db

    cold = [(first_check_ms(db), first_check_ms(long)) for db in short_ledgers(COLD_ROUNDS)]
    warm, books = [], {}
    with ExitStack() as opened:
        for short in short_ledgers(WARM_ROUNDS):
            for db in {short, long} - books.keys():
                clock = Clock()
                book = opened.enter_context(Ledger(db, prices=PRICES, clock=clock))
                assert job(book, 1) is None
                books[db] = book, clock
            warm.append((check_ms(*books[short]), check_ms(*books[long])))
    report(store, "warm", warm)
    report(store, "new process", cold)


@contextmanager
def new_schemas():
    def new_db():
        schema = f"bench_{secrets.token_hex(6)}"
        raw_sql.execute(server.url, f"CREATE SCHEMA {schema}")
        return f"{server.url}?options={quote(f'-csearch_path={schema}')}"

    with postgres.throwaway_server(postgres.find_binaries()) as server:
        yield new_db


if __name__ == "__main__":
    print(f"| Store | Check | {SIZES[0]:,} events | {SIZES[1]:,} events | Ratio |")
    with tempfile.TemporaryDirectory() as folder:
        measure("SQLite", lambda: os.path.join(folder, f"{secrets.token_hex(6)}.db"))
    with new_schemas() as new_db:
        measure("PostgreSQL", new_db)
