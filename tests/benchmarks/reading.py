"""Time the commands on 100 runs and on 100,000, which hold a million events.

python -m tests.benchmarks.reading [--runs N] [--only sqlite|postgres]

The large ledger is the small one's runs, copied under new ids and hashed again. Commands run as
whole processes, in turns, and each ratio is the median of the ratios within a turn.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from contextlib import closing, suppress
from functools import partial
from statistics import median

from ledger import Halted, Ledger, Limits
from ledger.log.connect import open_store
from ledger.log.ids import new_run_id
from ledger.log.schema import READ_MODELS
from ledger.log.statements import Statement, placeholders
from ledger.log.streams import read_stream, read_streams
from projections.chain import Head, link_hash
from tests.benchmarks.contenders import PRICES, USAGE
from tests.benchmarks.stores import Postgres, SQLite, postgres_server

SMALL_RUNS, TURNS = 100, 7
QUICK = (["runs"], ["show", "last"], ["why", "last"], ["cost"], ["stats"])
WHOLE_LOG = (["audit"], ["whatif", "--set", "max_cost=0.005"], ["search", "question 42"])
BARE = "from pydantic import BaseModel; import click, rich.table"
# Linux's own peak for the process: the one that wait() reports includes the parent's memory.
COMMAND = """import sys, cli.main
assert cli.main.main() == 0
sys.stderr.write(open("/proc/self/status").read())"""


def write_runs(db):
    """Each has ten events or more, and one in ten is halted."""
    with Ledger(db, prices=PRICES) as book:
        for number in range(SMALL_RUNS):
            limits = Limits(max_steps=1 + bool(number % 10), max_output_tokens_per_call=512)
            with suppress(Halted), book.run(f"job-{number % 3}", limits) as run:
                with run.step():
                    with run.model_call("house", {"messages": [f"question {number}"]}) as call:
                        call.record("answer", USAGE)
                    with run.tool_call("search", {"page": number}) as call:
                        call.record("found")
                    if not number % 10:
                        run.invalid_decision("no such tool")
                with run.step():
                    pass


def multiply(db, runs):
    with closing(open_store(db, "write")) as store:
        ids = [run_id for (run_id,) in store.select("SELECT id FROM run_rows")]
        streams = {run_id: list(read_stream(store, run_id)) for run_id in ids}
        tables = {t: store.select(f"SELECT * FROM {t}") for t in (*READ_MODELS, "content")}
        tables["secrets"] = store.select("SELECT * FROM secrets")
        for _ in range(runs // SMALL_RUNS - 1):
            new_id = {run_id: new_run_id() for run_id in ids}
            copies = {t: [(new_id[row[0]], *row[1:]) for row in rows] for t, rows in tables.items()}
            copies["events"] = [row for old in ids for row in chained(new_id[old], streams[old])]
            store.execute(insert(table, rows) for table, rows in copies.items() if rows)
        store.execute([Statement("ANALYZE")] if db.startswith("postgres") else [])


def chained(run_id, records):
    previous = Head().hash
    for _, version, type_, data, _ in records:
        previous = link_hash(previous, run_id, version, type_, data)
        yield run_id, version, type_, data, previous


def insert(table, rows):
    marks = ", ".join([f"({placeholders(len(rows[0]))})"] * len(rows))
    return Statement(f"INSERT INTO {table} VALUES {marks}", [v for row in rows for v in row])


def process(program, *arguments):
    """Return its seconds, and what it wrote to standard error."""
    began = time.perf_counter()
    line = [sys.executable, "-c", program, *arguments]
    done = subprocess.run(line, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, check=True)
    return time.perf_counter() - began, done.stderr.decode()


def command(db, words):
    """Return its seconds and its peak memory in MB."""
    seconds, status = process(COMMAND, "--db", db, *words)
    return seconds, int(status.partition("VmHWM:")[2].split()[0]) / 1_000


def beside(label, base, work):
    pairs = [(base()[0], work()[0]) for _ in range(TURNS)]
    base_seconds, seconds = map(median, zip(*pairs, strict=True))
    ratio = median(ours / theirs for theirs, ours in pairs)
    print(f"{label:34} {base_seconds:7.2f} s {seconds:7.2f} s {ratio:6.2f} x", flush=True)


def read_parse_and_hash(db):
    began, events = time.perf_counter(), 0
    with closing(open_store(db, "read")) as store:
        for _, records in read_streams(store):
            for record in records:
                json.loads(record.data)
                link_hash(record.hash, *record[:4])
                events += 1
    return time.perf_counter() - began, events


def measure(new_store, runs):
    with closing(new_store()) as small, closing(new_store()) as large:
        for store in small, large:
            write_runs(store.db)
        multiply(large.db, runs)
        print(f"\n{small.kind}: {SMALL_RUNS} runs, then {runs:,}")
        for words in QUICK:
            beside(words[0], partial(command, small.db, words), partial(command, large.db, words))
        cold = partial(command, small.db, ["runs"])
        beside("bare imports, then runs", partial(process, BARE), cold)
        for words in WHOLE_LOG:
            base_seconds, events = read_parse_and_hash(large.db)
            (seconds, peak_mb), (_, small_mb) = command(large.db, words), command(small.db, words)
            print(
                f"{f'read {events:,} events, then {words[0]}':34} {base_seconds:7.2f} s "
                f"{seconds:7.2f} s {seconds / base_seconds:6.2f} x  "
                f"{peak_mb:.0f} MB ({small_mb:.0f} MB on the small ledger)",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=100_000)
    parser.add_argument("--only", choices=["sqlite", "postgres"])
    options = parser.parse_args()
    # Compiling at each start would swell both sides of a ratio, and so flatter it.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    if options.only != "postgres":
        measure(SQLite, options.runs)
    if options.only != "sqlite":
        with postgres_server() as url:
            if url:
                measure(partial(Postgres, url), options.runs)


if __name__ == "__main__":
    main()
