"""A ledger's connections.

A caller who finds none open makes one, and so learns why that fails, and is back at work as soon
as the server is. psycopg's pool connects in the background, and can do neither.
"""

import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from queue import Empty, LifoQueue
from typing import Any

import psycopg

from ledger.errors import LedgerError
from ledger.log import deadline
from ledger.log.postgres.connection import Connection


class Pool:
    def __init__(self, parameters: dict[str, Any], size: int) -> None:
        self._parameters, self._size, self._is_closed = parameters, size, False
        self._reset()

    @contextmanager
    def connection(self, timeout_seconds: float) -> Iterator[Connection]:
        """Lend a connection. Whatever transaction is left open on it is rolled back."""
        if self._is_closed:
            raise LedgerError("this ledger is closed; open a new Ledger")
        if self._pid != os.getpid():
            self._reset()
        free, connection = self._free, self._take(timeout_seconds)
        try:
            if connection is None or connection.closed:
                connection = self._connect(deadline.seconds_to_wait(timeout_seconds))
            try:
                yield connection
            finally:
                connection.roll_back()
        finally:
            free.put(connection)
            if self._is_closed:
                self.close()

    def close(self) -> None:
        self._is_closed = True
        # Closing an inherited connection would end the parent's session.
        if self._pid == os.getpid():
            taken = []
            with suppress(Empty):
                while True:
                    taken.append(self._free.get_nowait())
            for connection in taken:
                if connection is not None:
                    connection.close()
                self._free.put(None)

    def _reset(self) -> None:
        free: LifoQueue[Connection | None] = LifoQueue()  # None is room for a connection
        for _ in range(self._size):
            free.put(None)
        self._free, self._first_in_line = free, threading.Lock()
        # Only half the connections may wait for locks, so that unrelated runs get the others.
        self.lock_waits = threading.Semaphore(self._size // 2)
        self._pid = os.getpid()

    def _take(self, timeout_seconds: float) -> Connection | None:
        # Without a line, a busy thread takes back the connection that others are waiting for.
        if self._first_in_line.acquire(timeout=deadline.seconds_to_wait(timeout_seconds)):
            try:
                with suppress(Empty):
                    return self._free.get(timeout=deadline.seconds_to_wait(timeout_seconds))
            finally:
                self._first_in_line.release()
        raise psycopg.OperationalError(f"all {self._size} connections of the pool stayed busy")

    def _connect(self, seconds: float) -> Connection:
        """Connect on a thread: libpq cannot bound a name's look-up, or wait under two seconds."""
        made: Future[Connection] = Future()

        def connect() -> None:
            try:
                made.set_result(
                    Connection.connect(
                        **self._parameters,
                        autocommit=True,
                        prepare_threshold=None,
                        cursor_factory=psycopg.RawCursor,
                    )
                )
            except Exception as error:
                made.set_exception(error)

        try:
            threading.Thread(target=connect, name="haltledger-connect", daemon=True).start()
        except RuntimeError:  # Python starts no thread while it exits
            connect()
        try:
            with deadline.within(seconds):
                connection = made.result(seconds)
                connection.get_ready()
        except BaseException as error:
            made.add_done_callback(_hang_up)  # or it would stay open, beyond the pool's size
            if isinstance(error, TimeoutError):
                raise psycopg.OperationalError("the server did not answer in time") from None
            raise
        return connection


def _hang_up(made: Future[Connection]) -> None:
    if made.exception() is None:
        made.result().close()
