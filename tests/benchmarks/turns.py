"""What a keyed run costs: entering a late turn in a new process, and storing a conversation.

python -m tests.benchmarks.turns
"""

import multiprocessing
import time
from contextlib import closing
from statistics import median

from ledger import Ledger, Limits, Usage
from tests.benchmarks.stores import Postgres, SQLite, postgres_server

ROUNDS = 9
LIMITS = Limits(max_steps=100)


def say(run, history):
    history.append({"role": "user", "content": f"question {len(history)} " + "words " * 40})
    with run.model_call("gpt-4o-mini", {"messages": history}, max_output_tokens=200) as call:
        history.append({"role": "assistant", "content": f"answer {len(history)} " + "text " * 120})
        call.record(history[-1], Usage(input=100, output=150))


def converse(db, key, turns):
    history = []
    with Ledger(db) as book:
        for _ in range(turns):
            with book.run("chat", LIMITS, key=key) as run:
                say(run, history)


def entry_ms(db, key):
    """Wall time and CPU time. Imports and opening the ledger are not timed."""
    with Ledger(db) as book:
        wall, cpu = time.perf_counter(), time.process_time()
        with book.run("chat", LIMITS, key=key):
            return (time.perf_counter() - wall) * 1_000, (time.process_time() - cpu) * 1_000


def report(new_store):
    with closing(new_store()) as store:
        converse(store.db, "short", 4)
        converse(store.db, "long", 499)
        times = {"short": [], "long": []}
        for key in [*times] * ROUNDS:
            with multiprocessing.get_context("fork").Pool(1) as child:
                times[key].append(child.apply(entry_ms, (store.db, key)))
    for place, clock in enumerate(("wall", "CPU")):
        short, long = (median(each[place] for each in taken) for taken in times.values())
        print(f"{store.kind}, {clock}: turn 5 {short:.1f} ms, turn 500 {long:.1f} ms")
    for is_keyed in (False, True):
        with closing(new_store()) as store:
            Ledger(store.db).close()
            before, history = store.size_bytes(), []
            if is_keyed:
                converse(store.db, "chat", 40)
            else:
                with Ledger(store.db) as book, book.run("chat", LIMITS) as run:
                    for _ in range(40):
                        say(run, history)
            size_kb = (store.size_bytes() - before) / 1_000
        print(f"  40 {'turns' if is_keyed else 'steps of one run'}: {size_kb:.0f} kB")


if __name__ == "__main__":
    report(SQLite)
    with postgres_server() as url:
        if url:
            report(lambda: Postgres(url))
