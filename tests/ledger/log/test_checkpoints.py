"""An SQLite with the WAL-reset bug must not checkpoint while another connection can commit."""

import os
import sqlite3
from contextlib import closing

import pytest

from ledger.log.connect import open_store
from ledger.log.sqlite_connection import has_wal_reset_bug
from projections.chain import Record


def test_the_versions_with_the_bug_are_known():
    assert all(map(has_wal_reset_bug, [(3, 40, 1), (3, 44, 5), (3, 45, 9), (3, 50, 6), (3, 51, 2)]))
    assert not any(map(has_wal_reset_bug, [(3, 44, 6), (3, 50, 7), (3, 51, 3), (3, 53, 0)]))


def test_checkpoints_keep_writers_out_and_the_wal_small(sqlite_db, monkeypatch):
    monkeypatch.setattr("sqlite3.sqlite_version_info", (3, 40, 1))
    connect, refusals = sqlite3.connect, []

    class Watched(sqlite3.Connection):
        def execute(self, sql, *parameters):
            if "wal_checkpoint" in sql:
                with closing(connect(sqlite_db, timeout=0)) as rival:
                    with pytest.raises(sqlite3.OperationalError, match="locked") as refusal:
                        rival.execute("BEGIN IMMEDIATE")
                    refusals.append(refusal)
            return super().execute(sql, *parameters)

    monkeypatch.setattr("sqlite3.connect", lambda *a, **k: connect(*a, **k, factory=Watched))
    with closing(open_store(sqlite_db, "create")) as store:
        for version in range(1, 21):
            store.append([Record("a", version, "x", bytes(2**20), "hash")], [])
            assert os.path.getsize(f"{sqlite_db}-wal") < 8 * 2**20
        assert store.select("PRAGMA wal_autocheckpoint") == [(0,)]
    assert 3 <= len(refusals) <= 7
