"""How long the calling thread may still wait for the database.

One deadline covers all that a request needs: locks, a connection, each statement and its retries.
"""

import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TypeVar

from ledger.errors import StoreUnavailable

T = TypeVar("T")

DEFAULT_TIMEOUT_SECONDS = 30.0
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.01, 0.5


class _Deadline(threading.local):
    at: float | None = None  # on the monotonic clock
    retry_until: float | None = None


_deadline = _Deadline()


class _Within:
    """A class, because each commit enters several and a generator costs more."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    def __enter__(self) -> None:
        self._outer, at = _deadline.at, time.monotonic() + self._seconds
        if self._outer is None or at < self._outer:
            _deadline.at = at

    def __exit__(self, *_: object) -> None:
        _deadline.at = self._outer


def within(seconds: float) -> AbstractContextManager[None]:
    """Bound this thread's waits for the database. An earlier deadline around it still holds."""
    return _Within(seconds)


def seconds_left() -> float | None:
    """The time until this thread's deadline, never below zero. None outside `within`."""
    return None if _deadline.at is None else max(0.0, _deadline.at - time.monotonic())


def seconds_to_wait(timeout_seconds: float) -> float:
    """How long to wait for a connection or a lock: to the deadline, timeout or last retry."""
    seconds, now = min(timeout_seconds, threading.TIMEOUT_MAX), time.monotonic()
    for at in _deadline.at, _deadline.retry_until:
        if at is not None and at - now < seconds:
            seconds = at - now
    return seconds if seconds > 0 else 0.0


def retrying(work: Callable[[], T], timeout_seconds: float) -> T:
    """Call `work` again after each `StoreUnavailable`, until the deadline or the timeout.

    A write that failed may have been committed all the same, so `work` must be safe to repeat.
    """
    give_up_at, pause_seconds = time.monotonic() + timeout_seconds, _FIRST_PAUSE_SECONDS
    if _deadline.at is not None:
        give_up_at = min(give_up_at, _deadline.at)
    outer = _deadline.retry_until
    while True:
        _deadline.retry_until = give_up_at
        try:
            return work()
        except StoreUnavailable:
            if time.monotonic() + pause_seconds >= give_up_at:
                raise
        finally:
            _deadline.retry_until = outer
        time.sleep(pause_seconds)
        pause_seconds = min(2 * pause_seconds, _LONGEST_PAUSE_SECONDS)
