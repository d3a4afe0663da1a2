"""Run an earlier release's own code, and restore the ledgers that it wrote."""

import gzip
import json
import os
import subprocess
import sys
from pathlib import Path

import psycopg

HERE = Path(__file__).parent
FIRST_RELEASE = "9e3426b"


def is_in_clone(commit):
    command = ["git", "cat-file", "-e", f"{commit}^{{commit}}"]
    return subprocess.run(command, cwd=HERE, capture_output=True).returncode == 0


def unpack(commit, folder):
    command = ["git", "archive", commit, "cli", "ledger", "projections"]
    archive = subprocess.check_output(command, cwd=HERE.parents[1])
    subprocess.run(["tar", "x", "-C", folder], input=archive, check=True)


def start_python(source, *arguments, **options):
    """Start Python with the release that is unpacked in `source`."""
    environment = os.environ | {"PYTHONPATH": str(source)}
    return subprocess.Popen([sys.executable, *arguments], env=environment, text=True, **options)


def kept_files(format_version, db):
    store = "postgres" if db.startswith("postgres") else "sqlite"
    folder = HERE / f"format-{format_version}" / store
    return {path.stem: gzip.decompress(path.read_bytes()) for path in folder.glob("*.gz")}


def restore(format_version, db):
    """Put a kept ledger in `db`, and its files in the current folder. Return its answers."""
    files = kept_files(format_version, db)
    ledger, answers = files.pop("ledger"), files.pop("answers.json")
    if db.startswith("postgres"):
        with psycopg.connect(db, autocommit=True) as connection:
            connection.execute(ledger)
    else:
        Path(db).write_bytes(ledger)
    for name, content in files.items():
        Path(name).write_bytes(content)
    return json.loads(answers)
