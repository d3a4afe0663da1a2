"""A ledger's connections.

A caller who finds none open makes one, and so learns why that fails, and is back at work as soon
as the server is. psycopg's pool connects in the background, and can do neither.
"""

import os
import threading
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any

import psycopg

from ledger.errors import LedgerError
from ledger.log import deadline
from ledger.log.postgres.address import with_host_first
from ledger.log.postgres.connection import Connection


class _Permits:
    """A semaphore that is cheap, since `threading`'s is written in Python."""

    def __init__(self, count: int) -> None:
        self._free: SimpleQueue[None] = SimpleQueue()
        for _ in range(count):
            self.give_back()

    def try_to_take(self, seconds: float = 0) -> bool:
        try:
            self._free.get(timeout=seconds)
        except Empty:
            return False
        return True

    def give_back(self) -> None:
        self._free.put(None)


class Pool:
    def __init__(self, parameters: dict[str, Any], size: int) -> None:
        self._parameters, self._size, self._is_closed = parameters, size, False
        self._reset()

    def take(self, timeout_seconds: float) -> Connection:
        """Lend a connection, which the caller must give back."""
        if self._is_closed:
            raise LedgerError("this ledger is closed; open a new Ledger")
        if self._pid != os.getpid():
            self._reset()
        self._wait_for_room(timeout_seconds)
        try:
            connection = self._pop_idle() or self._connect(
                deadline.seconds_to_wait(timeout_seconds)
            )
        except BaseException:
            self._room.give_back()
            raise
        self._lent.add(connection)
        return connection

    def give_back(self, connection: Connection) -> None:
        """Whatever transaction is left open on it is rolled back."""
        try:
            connection.roll_back()
        finally:
            if connection in self._lent:  # not if it was taken before a fork
                self._lent.remove(connection)
                self._idle.append(connection)
                self._room.give_back()
            if self._is_closed:
                self.close()

    def close(self) -> None:
        self._is_closed = True
        # Closing an inherited connection would end the parent's session.
        if self._pid == os.getpid():
            while connection := self._pop_idle():
                connection.close()

    def _reset(self) -> None:
        self._room, self._first_in_line = _Permits(self._size), threading.Lock()
        self._idle: list[Connection] = []
        self._lent: set[Connection] = set()
        # Only half the connections may wait for locks, so that unrelated runs get the others.
        self.lock_waits = _Permits(self._size // 2)
        self._pid = os.getpid()

    def _pop_idle(self) -> Connection | None:
        """The open connection that was used last."""
        try:
            while (connection := self._idle.pop()).closed:
                pass
        except IndexError:
            return None
        return connection

    def _wait_for_room(self, timeout_seconds: float) -> None:
        # Without a line, a busy thread takes back the connection that others are waiting for.
        line = self._first_in_line
        if line.acquire(False) or line.acquire(timeout=deadline.seconds_to_wait(timeout_seconds)):
            try:
                if self._room.try_to_take(deadline.seconds_to_wait(timeout_seconds)):
                    return
            finally:
                line.release()
        raise psycopg.OperationalError(f"all {self._size} connections of the pool stayed busy")

    def _connect(self, seconds: float) -> Connection:
        """Connect on a thread: libpq cannot bound a name's look-up, or wait under two seconds."""
        made: Future[Connection] = Future()

        def connect() -> None:
            try:
                new = Connection.connect(
                    **self._parameters,
                    autocommit=True,
                    prepare_threshold=None,
                    cursor_factory=psycopg.RawCursor,
                )
                # Also if the caller has given up, since the next one may wait no longer.
                self._parameters = with_host_first(self._parameters, new.info.host, new.info.port)
                made.set_result(new)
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
