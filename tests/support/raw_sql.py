"""Reach a ledger's database around the product, as its administrator could."""

import sqlite3
from contextlib import closing, contextmanager

import psycopg

from tests.support.processes import PATIENCE_SECONDS


def is_postgres(db):
    return db.startswith("postgres")


def connect(db):
    if is_postgres(db):
        return closing(psycopg.connect(db, autocommit=True))
    return closing(
        sqlite3.connect(db, PATIENCE_SECONDS, isolation_level=None, check_same_thread=False)
    )


def execute(db, *statements):
    with connect(db) as connection:
        for statement in statements:
            connection.execute(statement)


@contextmanager
def writers_held(db):
    """Nothing can be appended while this block is open."""
    with connect(db) as connection:
        lock = "BEGIN; LOCK events IN EXCLUSIVE MODE" if is_postgres(db) else "BEGIN IMMEDIATE"
        connection.execute(lock)
        yield
        connection.execute("ROLLBACK")


@contextmanager
def writes_failing(db):
    """Each append fails at its last part, when its events are already inserted."""
    execute(db, "ALTER TABLE run_rows RENAME COLUMN steps TO gone")
    try:
        yield
    finally:
        execute(db, "ALTER TABLE run_rows RENAME COLUMN gone TO steps")
