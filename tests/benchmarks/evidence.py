"""Time seal, verify and export on 10,000 runs: python -m tests.benchmarks.evidence"""

import os
import subprocess
import sys
import tempfile
from contextlib import chdir

from tests.benchmarks.reading import multiply, write_runs

RUNS = 10_000
COMMANDS = (
    "keygen key",
    "seal --key key --out seal",
    "seal --key key --out seal",
    "verify --checkpoint seal --key key.pub",
    "export last --checkpoint seal --out bundle",
)


def main():
    write_runs("haltledger.db")
    multiply("haltledger.db", RUNS)
    for command in COMMANDS:
        arguments = [sys.executable, "-m", "cli", "--db", "haltledger.db", *command.split()]
        _, status, usage = os.wait4(subprocess.Popen(arguments, stdout=subprocess.DEVNULL).pid, 0)
        assert status == 0
        print(f"{command}: {sum(usage[:2]):.1f} s CPU, {usage.ru_maxrss // 1024} MiB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        main()
