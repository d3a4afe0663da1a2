"""Keep a ledger on each store, as written by the code of one commit.

    HALTLEDGER_TEST_POSTGRES=URL python -m tests.formats.write_fixture COMMIT

It writes the folder format-N for that commit's format. Run it once, when a format is released.
"""

import gzip
import os
import re
import secrets
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.formats.releases import HERE, start_python, unpack
from tests.support.postgres import URL_VARIABLE
from tests.support.raw_sql import execute

KEPT = ("answers.json", "first-checkpoint", "checkpoint", "key.pub", "bundle")


def play(source, db, folder):
    folder.mkdir()
    assert start_python(source, HERE / "scenario.py", db, cwd=folder).wait() == 0
    return {name: (folder / name).read_bytes() for name in KEPT}


def on_postgres(source, url):
    schema = f"fixture_{secrets.token_hex(6)}"
    execute(url, f"CREATE SCHEMA {schema}")
    try:
        db = f"{url}{'&' if '?' in url else '?'}options=-csearch_path%3D{schema}"
        files = play(source, db, source / "postgres")
        options = ["--schema", schema, "--no-owner", "--rows-per-insert=1000"]
        dump = subprocess.check_output(["pg_dump", *options, url], text=True)
    finally:
        execute(url, f"DROP SCHEMA {schema} CASCADE")
    # Without its settings and the schema's name, the dump loads into any schema.
    dump = re.sub(r"(?m)^(--|\\|SET |SELECT pg_catalog.set_config|CREATE SCHEMA).*\n", "", dump)
    return files | {"ledger": dump.replace(f"{schema}.", "").encode()}


def main(commit):
    with TemporaryDirectory() as folder:
        source = Path(folder)
        unpack(commit, source)
        path = source / "runs.db"
        stores = {"sqlite": play(source, str(path), source / "sqlite")}
        with closing(sqlite3.connect(path)) as connection:
            [(version,)] = connection.execute("SELECT format FROM haltledger")
        stores["sqlite"]["ledger"] = path.read_bytes()
        stores["postgres"] = on_postgres(source, os.environ[URL_VARIABLE])
    target = HERE / f"format-{version}"
    target.mkdir()  # a released format's fixture is never written again
    for store, files in stores.items():
        (target / store).mkdir()
        for name, content in files.items():
            (target / store / f"{name}.gz").write_bytes(gzip.compress(content, mtime=0))
    (target / "commit").write_bytes(subprocess.check_output(["git", "rev-parse", commit], cwd=HERE))


if __name__ == "__main__":
    main(*sys.argv[1:])
