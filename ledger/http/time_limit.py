"""Bound a whole blocking HTTP call. An HTTP client's own timeouts bound only each read."""

import queue
import threading
import time
from collections.abc import Callable, Generator
from contextlib import closing
from typing import TypeVar

from ledger.gate.scope import scoped_context

T = TypeVar("T")


def within(seconds: float, items: Generator[T], timed_out: Callable[[], Exception]) -> Generator[T]:
    """Yield `items` until the time is up. A thread fetches them, as no read can be cut short."""
    deadline = time.monotonic() + seconds
    arrived: queue.SimpleQueue[list[T] | BaseException] = queue.SimpleQueue()
    unwanted = threading.Event()

    def read_ahead() -> None:
        try:
            with closing(items):
                for item in items:
                    if unwanted.is_set():
                        return
                    if time.monotonic() >= deadline:
                        raise timed_out()
                    arrived.put([item])
            arrived.put([])
        except BaseException as error:
            arrived.put(error)

    threading.Thread(target=scoped_context().run, args=(read_ahead,), daemon=True).start()
    try:
        while True:
            try:
                wait_seconds = min(max(0, deadline - time.monotonic()), threading.TIMEOUT_MAX)
                got = arrived.get(timeout=wait_seconds)
            except queue.Empty:
                raise timed_out() from None
            if isinstance(got, BaseException):
                raise got
            if not got:
                return
            yield got[0]
    finally:
        unwanted.set()
