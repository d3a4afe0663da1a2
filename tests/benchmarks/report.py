"""The size, time and memory of a report: python -m tests.benchmarks.report [RUNS]

Four real runs are copied straight into the log, under new ids and dates.
"""

import os
import subprocess
import sys
from datetime import date, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

from ledger import Ledger, Limits, Price, Usage
from ledger.log.ids import spelled
from ledger.log.streams import read_stream
from projections.chain import Head, link_hash
from tests.cli.scenes import ask, play
from tests.support.clock import Clock
from tests.support.raw_sql import connect


def models(db):
    with Ledger(db, prices={"house": Price(input="1", output="10")}, clock=Clock()) as book:
        run_ids = [
            play(book, ask, Limits(max_cost=1, max_active_time=60)),
            play(book, ask),
            play(book, lambda run: (ask(run), ask(run)), Limits(max_model_calls=1)),
            play(book, lambda run: ask(run, usage=Usage(input=900, output=9))),
        ]
        return [list(read_stream(book._context.store, run_id)) for run_id in run_ids]


def copies(streams, runs):
    for number in range(runs):
        run_id, link = spelled(number), Head().hash
        day = date(2026, 1, 1) + timedelta(days=number * 300 // runs)
        for record in streams[number % len(streams)]:
            data = record.data.replace(str(Clock().now.date()).encode(), str(day).encode())
            link = link_hash(link, run_id, record.version, record.type, data)
            yield run_id, record.version, record.type, data, link


def main(runs):
    with TemporaryDirectory() as folder:
        db, page = f"{folder}/runs.db", Path(folder, "report.html")
        Ledger(db).close()
        with connect(db) as connection:
            streams = models(f"{folder}/models.db")
            connection.execute("ATTACH ? AS models", (f"{folder}/models.db",))
            connection.execute("BEGIN")
            connection.executemany(
                "INSERT INTO events (originator_id, originator_version, topic, state, hash) "
                "VALUES (?, ?, ?, ?, ?)",
                copies(streams, runs),
            )
            # Without its content and its secret, each run would be a finding.
            ids = [(spelled(n), streams[n % len(streams)][0].stream) for n in range(runs)]
            for copy in (
                "content SELECT ?, digest, form, data FROM models.content WHERE run_id = ?",
                "secrets SELECT ?, secret, user_key FROM models.secrets WHERE owner = ?",
            ):
                connection.executemany(f"INSERT INTO {copy}", ids)
            connection.execute("COMMIT")
        child = subprocess.Popen([sys.executable, "-m", "cli", "--db", db, "report", "--out", page])
        used = os.wait4(child.pid, 0)[2]
        print(
            f"{page.stat().st_size / 1_000:.0f} kB, {used.ru_utime + used.ru_stime:.0f} s of CPU, "
            f"{used.ru_maxrss / 1_024:.0f} MiB at the peak"
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 100_000)
