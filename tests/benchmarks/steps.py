"""Time a step beside DBOS, LangGraph and raw commits, and measure what it stores.

python -m tests.benchmarks.steps [--rounds N] [--processes]

Each contender gets a new database and an untimed run. They then take turns in shuffled order, and
a ratio is the median of the ratios within a round.
"""

import argparse
import gc
import multiprocessing
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from operator import call
from statistics import median

from tests.benchmarks.contenders import CONTENDERS, GATED_TOOL, PEER
from tests.benchmarks.stores import Postgres, SQLite, postgres_server
from tests.benchmarks.workload import messages_of

STEPS, LONG_STEPS, LANES, LANE_STEPS = 50, 500, 8, 20


def prepared(go, steps):
    """Do what a contender wants done before its clock starts."""
    if hasattr(go, "prepare"):
        go.prepare(steps)
    return partial(go, steps)


@contextmanager
def in_threads(name, store, lanes=1, steps=STEPS):
    """Yield a function that makes one run in each lane, and returns the milliseconds of a step."""
    with CONTENDERS[name](store, lanes) as runs, ThreadPoolExecutor(lanes) as pool:

        def sample(steps=steps):
            ready = [prepared(go, steps) for go in runs]
            began = time.perf_counter()
            lengths = list(pool.map(call, ready))
            taken_ms = (time.perf_counter() - began) * 1_000
            assert lengths == [2 * steps + 1] * lanes, f"{name} did not finish its work"
            return taken_ms / (steps * lanes)

        sample()
        yield sample


@contextmanager
def in_processes(name, store):
    """As `in_threads`, with new processes for each sample."""
    forking = multiprocessing.get_context("fork")
    together, set_up = forking.Barrier(LANES + 1, timeout=300), forking.Lock()

    def lane():
        set_up.acquire()  # not every contender can make its tables from many processes at once
        with CONTENDERS[name](store, 1) as [go]:
            set_up.release()
            prepared(go, LANE_STEPS)()
            ready = prepared(go, STEPS)
            together.wait()
            assert ready() == 2 * STEPS + 1
            together.wait()

    def sample():
        children = [forking.Process(target=lane) for _ in range(LANES)]
        for child in children:
            child.start()
        together.wait()
        began = time.perf_counter()
        together.wait()
        taken_ms = (time.perf_counter() - began) * 1_000
        for child in children:
            child.join()
        return taken_ms / (STEPS * LANES)

    yield sample


def compare(new_store, sampler, rounds):
    """Each contender's cell: its milliseconds, and how many times as fast as the peer it is."""
    dice, times = random.Random(1), {name: [] for name in CONTENDERS}
    with ExitStack() as stack:
        stores = {name: stack.enter_context(closing(new_store())) for name in CONTENDERS}
        samples = {name: stack.enter_context(sampler(name, stores[name])) for name in CONTENDERS}
        gc.collect()
        gc.freeze()  # or whoever is running would pay for a search of everyone's libraries
        for _ in range(rounds):
            for name in dice.sample(list(CONTENDERS), len(CONTENDERS)):
                times[name].append(samples[name]())
    cells = {}
    for name, own in times.items():
        lead = median(peer / ms for ms, peer in zip(own, times[PEER], strict=True))
        cells[name] = f"{median(own):.2f}" + ("" if name == PEER else f" ({lead:.2f})")
    return cells


def bytes_a_step(new_store, steps):
    with closing(new_store()) as store, in_threads(GATED_TOOL, store, steps=10) as sample:
        size_before = store.size_bytes()
        sample(steps)
        return f"{(store.size_bytes() - size_before) / steps:,.0f}"


def print_table(title, columns):
    print(f"\n| {title} | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for row in next(iter(columns.values())):
        print(f"| {row} | {' | '.join(cells[row] for cells in columns.values())} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=15, help="a third of them for many runs")
    parser.add_argument("--processes", action="store_true", help="add a column, in some minutes")
    options = parser.parse_args()
    for step in range(LONG_STEPS):
        messages_of(step)
    with postgres_server() as url:
        stores = {"SQLite": SQLite} | ({"PostgreSQL": partial(Postgres, url)} if url else {})
        times = {kind: compare(new, in_threads, options.rounds) for kind, new in stores.items()}
        ways = {"threads": partial(in_threads, lanes=LANES, steps=LANE_STEPS)}
        ways |= {"processes": in_processes} if options.processes else {}
        for way, sampler in ways.items() if url else ():
            rounds = max(1, options.rounds // 3)
            times[f"{LANES} {way}"] = compare(stores["PostgreSQL"], sampler, rounds)
        print_table(f"Milliseconds a step (speed over {PEER})", times)
        sizes = {
            f"At {steps} steps": {kind: bytes_a_step(new, steps) for kind, new in stores.items()}
            for steps in (STEPS, LONG_STEPS)
        }
        print_table("Bytes a step", sizes)


if __name__ == "__main__":
    main()
