"""A primary and its replica, which a trial takes for one server that crashes once."""

import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from tests.support import postgres, raw_sql

# Long enough for writers to commit on the primary what the replica will never get, and time out.
CUT_OFF_SECONDS = 3


class Pair:
    def __init__(self, primary, replica):
        self.primary, self.replica, self.port = primary, replica, primary.port
        self.url = url_at(replica.port, primary.port) + "&target_session_attrs=read-write"

    def stop(self):
        _set(self.replica, "primary_conninfo", "")
        time.sleep(CUT_OFF_SECONDS)
        self.primary.stop()

    def start(self):
        self.replica.call("pg_ctl", "-w", "promote")


def url_at(*ports):
    hosts = ",".join(f"127.0.0.1:{port}" for port in ports)
    return f"postgresql://tester@{hosts}/postgres?sslmode=disable"


def _set(server, name, value):
    raw_sql.execute(server.url, f"ALTER SYSTEM SET {name} = '{value}'", "SELECT pg_reload_conf()")


@contextmanager
def replicated(binaries, *, is_synchronous=True):
    with (
        postgres.throwaway_server(binaries) as primary,
        tempfile.TemporaryDirectory(prefix="haltledger-pg-") as folder,
    ):
        pair = Pair(primary, postgres.Server(binaries, Path(folder)))
        pair.replica.call("pg_basebackup", "-d", primary.url, "-R", "-N", "-c", "fast")
        pair.replica.start()
        try:
            _set(primary, "synchronous_standby_names", "*" if is_synchronous else "")
            state = "sync" if is_synchronous else "async"
            is_ready = f"SELECT 1 FROM pg_stat_replication WHERE sync_state = '{state}'"
            with raw_sql.connect(primary.url) as connection:
                while not connection.execute(is_ready).fetchall():
                    time.sleep(0.01)
            yield pair
        finally:
            pair.replica.stop()
