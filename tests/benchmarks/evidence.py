"""Time seal, verify and export on many copies of one run: python -m tests.benchmarks.evidence"""

import os
import subprocess
import sys
import tempfile
from contextlib import chdir

from ledger import Ledger
from ledger.log.ids import new_run_id
from ledger.log.streams import read_stream
from projections.chain import Head, Record, link_hash
from tests.cli.scenes import play
from tests.conftest import PRICES

RUNS, BATCH_RUNS = 100_000, 1_000
COMMANDS = (
    "keygen key",
    "seal --key key --out seal",
    "seal --key key --out seal",
    "verify --checkpoint seal --key key.pub",
    "export last --checkpoint seal --out bundle",
)


def copy_of(records):
    run_id, link = new_run_id(), Head().hash
    for record in records:
        link = link_hash(link, run_id, *record[1:4])
        yield Record(run_id, *record[1:4], link)


def main():
    with Ledger("haltledger.db", prices=PRICES) as book:
        store = book._context.store
        records = list(read_stream(store, play(book)))
        for _ in range(RUNS // BATCH_RUNS):
            store.append([each for _ in range(BATCH_RUNS) for each in copy_of(records)], [])
    for command in COMMANDS:
        arguments = [sys.executable, "-m", "cli", "--db", "haltledger.db", *command.split()]
        _, status, usage = os.wait4(subprocess.Popen(arguments, stdout=subprocess.DEVNULL).pid, 0)
        assert status == 0
        print(f"{command}: {sum(usage[:2]):.1f} s CPU, {usage.ru_maxrss // 1024} MiB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        main()
