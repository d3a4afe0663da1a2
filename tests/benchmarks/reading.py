"""Time `audit` of many sub-runs and of a large ledger, or with --all the other commands too.

python -m tests.benchmarks.reading [--runs N] [--only sqlite|postgres] [--all] [--keep FOLDER]

The large ledger is a small one's runs of ten events, copied under new ids and hashed again. --keep
leaves it in a folder for the next time, on SQLite. Commands run as whole processes.
"""

import argparse
import json
import os
import resource
import sqlite3
import subprocess
import sys
import time
from contextlib import ExitStack, closing, suppress
from contextvars import copy_context
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from ledger import Budget, Halted, Ledger, Limits
from ledger.log.connect import open_store
from ledger.log.ids import new_run_id
from ledger.log.schema import READ_MODELS
from ledger.log.statements import Statement, placeholders
from ledger.log.streams import read_stream, read_streams
from projections.audit.run import audit_run
from projections.chain import Head, decode, link_hash
from projections.state import fold
from tests.benchmarks.contenders import PRICES, USAGE
from tests.benchmarks.stores import Postgres, SQLite, postgres_server

SMALL_RUNS, TURNS = 100, 7
QUICK = (["runs"], ["show", "last"], ["why", "last"], ["cost"], ["stats"])
WHOLE_LOG = (["whatif", "--set", "max_cost=0.005"], ["search", "question 42"])
BARE = "from pydantic import BaseModel; import click, rich.table"
# Linux's own peak for the process: the one that wait() reports includes the parent's memory.
COMMAND = """import sys, cli.main
assert cli.main.main() == 0
sys.stderr.write(open("/proc/self/status").read())"""
ON_ONE_CORE = f"import os; os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])\n{COMMAND}"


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


def write_sub_runs(db, count):
    """They are all open at once under one budget, and take turns."""
    with Ledger(db, prices=PRICES) as book:
        book.set_budget(Budget("all", max_cost=1_000, window="1h"), by="bench")
        limits = Limits(max_output_tokens_per_call=512)
        with book.run("batch", limits) as parent, ExitStack() as stack:
            children = []
            for _ in range(count):
                context, block = copy_context(), book.run("item", limits, parent=parent)
                children.append((context, context.run(block.__enter__)))
                stack.callback(context.run, block.__exit__, None, None, None)
            for context, child in children:
                context.run(ask, child)


def ask(run):
    with run.model_call("house", "question") as call:
        call.record("answer", USAGE)


class Timing(NamedTuple):
    seconds: float
    cpu_seconds: float  # with that of its workers
    error_output: str

    @property
    def peak_mb(self):
        return int(self.error_output.partition("VmHWM:")[2].split()[0]) / 1_000


def process(program, *arguments):
    def cpu_seconds():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    began, cpu_before = time.perf_counter(), cpu_seconds()
    line = [sys.executable, "-c", program, *arguments]
    done = subprocess.run(line, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, check=True)
    return Timing(time.perf_counter() - began, cpu_seconds() - cpu_before, done.stderr.decode())


def command(db, words):
    return process(COMMAND, "--db", db, *words)


def row(*cells):
    print(
        "|", " | ".join(f"{c:.2f}" if isinstance(c, float) else c for c in cells), "|", flush=True
    )


def table(title, *columns):
    print()
    row(title, *columns)
    print("|---|" + "--:|" * len(columns))


def sub_runs():
    def cpu_seconds(count):
        with closing(SQLite()) as store:
            write_sub_runs(store.db, count)
            return min(command(store.db, ["audit"]).cpu_seconds for _ in range(3))

    one, few, many = map(cpu_seconds, (1, 100, 400))
    table("CPU seconds, beyond those for one", "100 sub-runs", "400 sub-runs", "Ratio")
    row("`audit`", few - one, many - one, (many - one) / (few - one))


def parse(records):
    for record in records:
        json.loads(record.data)
        link_hash(record.hash, *record[:4])


def validate_and_fold(records):
    fold(decode(record) for record in records if link_hash(record.hash, *record[:4]))


def replay(records):
    records = list(records)
    assert not audit_run(records[0].stream, records).findings


def read_log(db, read):
    began, cpu_before = time.perf_counter(), time.process_time()
    with closing(open_store(db, "read")) as store:
        for _, records in read_streams(store):
            read(records)
    return Timing(time.perf_counter() - began, time.process_time() - cpu_before, "")


def whole_log(kind, db, runs, commands):
    def show(label, timing):
        ratios = timing.seconds / base.seconds, timing.cpu_seconds / base.cpu_seconds
        peak = f"{timing.peak_mb:.0f}" if timing.error_output else ""
        row(label, timing.seconds, ratios[0], timing.cpu_seconds, ratios[1], peak)

    table(f"{kind}, {runs:,} runs", "Seconds", "Ratio", "CPU seconds", "Ratio", "Peak MB")
    base = read_log(db, parse)
    show("Read, parse and hash", base)
    show("Read, validate, hash and fold", read_log(db, validate_and_fold))
    show("Also make each decision and charge again", read_log(db, replay))
    show(
        "Also check content and read models: `audit` on one core",
        process(ON_ONE_CORE, "--db", db, "audit"),
    )
    for words in commands:
        show(f"`{words[0]}`", command(db, words))


def quick_commands(new_store, large_db):
    def beside(label, base, work):
        pairs = [(base().cpu_seconds, work().cpu_seconds) for _ in range(TURNS)]
        ratio = median(ours / theirs for theirs, ours in pairs)
        row(label, *map(median, zip(*pairs, strict=True)), ratio)

    with closing(new_store()) as small:
        write_runs(small.db)
        table(f"{small.kind}, CPU seconds", f"{SMALL_RUNS} runs", "The large ledger", "Ratio")
        for words in QUICK:
            beside(f"`{words[0]}`", *(partial(command, db, words) for db in (small.db, large_db)))
        cold = partial(command, small.db, ["runs"])
        beside("Bare imports, then `runs`", partial(process, BARE), cold)


def measure(new_store, options):
    with closing(new_store()) as large:
        kept = (
            options.keep / f"{options.runs}.db" if options.keep and large.kind == "sqlite" else None
        )
        if not (kept and kept.exists()):
            write_runs(large.db)
            multiply(large.db, options.runs)
            if kept:
                kept.parent.mkdir(parents=True, exist_ok=True)
                with closing(large.connect()) as built, closing(sqlite3.connect(kept)) as copy:
                    built.backup(copy)
        db = str(kept or large.db)
        whole_log(large.kind, db, options.runs, [["audit"], *(WHOLE_LOG if options.all else ())])
        if options.all:
            quick_commands(new_store, db)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=10_000)
    parser.add_argument("--only", choices=["sqlite", "postgres"])
    parser.add_argument("--all", action="store_true")
    parser.add_argument("--keep", type=Path)
    options = parser.parse_args()
    # Compiling at each start would swell both sides of a ratio, and so flatter it.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    if options.only != "postgres":
        sub_runs()
        measure(SQLite, options)
    if options.only != "sqlite":
        with postgres_server() as url:
            if url:
                measure(partial(Postgres, url), options)


if __name__ == "__main__":
    main()
