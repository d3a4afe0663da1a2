"""What shared limits cost on PostgreSQL: round trips for one caller, and throughput for a fleet.

python -m tests.benchmarks.budget_fleet [--rounds 5] [--seconds 3]
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from statistics import median

from ledger import Breaker, Budget, Ledger, Limits
from tests.benchmarks.stores import Postgres, postgres_server
from tests.conftest import PRICES
from tests.ledger.gate.shared.work import spend
from tests.support.processes import forking, run_children
from tests.support.relay import relay_to

PROCESSES, THREADS, DELAY_SECONDS, WARM_UP_SECONDS = 4, 8, 0.002, 1.0
LIMITS = Limits(max_steps=10**6, max_cost=None)
GLOBAL = Budget("all", max_cost="1000000", window="1h")


@contextmanager
def new_ledger(server, has_budget):
    with closing(Postgres(server)) as store:
        with Ledger(store.db) as book:
            if has_budget:
                book.set_budget(GLOBAL)
        yield store


def trips_a_call(server, has_limits, calls=50):
    with (
        new_ledger(server, has_limits) as store,
        relay_to(store.db) as relay,
        Ledger(relay.url, prices=PRICES) as book,
        ExitStack() as runs,
    ):
        parent = None
        if has_limits:
            book.set_budget(Budget("each", max_cost="1000", window="1h", per="user"))
            book.set_breaker(Breaker(max_cost_per_hour="1000000"))
            parent = runs.enter_context(book.run("parent", LIMITS, user="ann"))
        run = runs.enter_context(book.run("timed", LIMITS, parent=parent))
        spend(run, 1)
        before = relay.round_trips
        for _ in range(calls):
            spend(run, 1)
        return (relay.round_trips - before) / calls


def calls_a_second(server, has_budget, seconds):
    """Each process's rate. Every thread has a run of its own, and its model answers at once."""
    ready, rates, made = forking.Barrier(PROCESSES), forking.SimpleQueue(), forking.SimpleQueue()

    def call_until(book, starts):
        ends = []
        with book.run("timed", LIMITS) as run:
            while time.monotonic() < starts + seconds:
                spend(run, 1)
                ends.append(time.monotonic())
        return ends

    def work():
        with Ledger(relay.url, prices=PRICES) as book, ThreadPoolExecutor(THREADS) as threads:
            ready.wait()
            starts = time.monotonic() + WARM_UP_SECONDS
            jobs = [threads.submit(call_until, book, starts) for _ in range(THREADS)]
            ends = [end for job in jobs for end in job.result()]
        made.put(len(ends))
        rates.put(sum(starts <= end < starts + seconds for end in ends) / seconds)

    with new_ledger(server, has_budget) as store, relay_to(store.db) as relay:
        relay.delay_seconds = DELAY_SECONDS
        assert run_children(work, PROCESSES) == [0] * PROCESSES
        with store.connect() as connection:
            [(booked,)] = connection.execute("SELECT SUM(cost_micros) FROM model_calls")
    assert booked == 10_000 * sum(made.get() for _ in range(PROCESSES))
    return [rates.get() for _ in range(PROCESSES)]


def main(server, rounds, seconds):
    trips = [trips_a_call(server, has_limits) for has_limits in (False, True)]
    pairs = [[calls_a_second(server, has, seconds) for has in (False, True)] for _ in range(rounds)]
    rates = [median(map(sum, side)) for side in zip(*pairs, strict=True)]
    ratio = median(sum(bound) / sum(free) for free, bound in pairs)
    shares = [median(min(r) / max(r) for r in side) for side in zip(*pairs, strict=True)]
    print("| | No shared limit | With shared limits | Ratio |\n|---|--:|--:|--:|")
    print(f"| Round trips a call | {trips[0]:.1f} | {trips[1]:.1f} | {trips[1] / trips[0]:.2f} |")
    print(f"| Calls a second | {rates[0]:.0f} | {rates[1]:.0f} | {ratio:.2f} |")
    print(f"| Slowest process, over the fastest | {shares[0]:.2f} | {shares[1]:.2f} | |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=3)
    with postgres_server() as url:
        if url is not None:
            main(url, **vars(parser.parse_args()))
