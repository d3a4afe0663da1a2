"""Threads for the work that an event loop or a finalizer must not do itself.

Each piece of work gets a thread at once, so work that waits for one stuck budget delays no other.
Handing it over takes no lock, because the collector can strike while this thread holds any.
"""

import _thread
import asyncio
import gc
import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import TypeVar

from ledger.forks import on_fork
from ledger.log.deadline import seconds_left

T = TypeVar("T")

_IDLE_SECONDS = 30

# The inbox of each thread that has nothing to do.
_idle: deque[SimpleQueue[Callable[[], None]]] = deque()


class _Collector(threading.local):
    """Whether the garbage collector is running on this thread."""

    is_running = False


_collector = _Collector()


def in_background(work: Callable[[], T]) -> Future[T]:
    """Run `work` on an idle thread, or on a new one if none is idle."""
    job: Future[T] = Future()
    job.set_running_or_notify_cancel()  # a thread cannot be cancelled, so nor can its future
    task = partial(_complete, job, work)
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        try:
            _thread.start_new_thread(_serve, (inbox,))  # `threading` would take its own locks
        except RuntimeError as error:  # the interpreter is shutting down
            job.set_exception(error)
    inbox.put(task)
    return job


def on_event_loop() -> bool:
    """Whether a wait here would block an event loop."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def is_collecting() -> bool:
    """Whether the garbage collector is what runs the calling code."""
    return _collector.is_running


def may_hold_our_locks() -> bool:
    """Whether the caller is a finalizer that may have interrupted a write on its own thread."""
    is_closing_a_generator = isinstance(sys.exception(), GeneratorExit)
    return is_collecting() or (is_closing_a_generator and seconds_left() is not None)


def _complete(job: Future[T], work: Callable[[], T]) -> None:
    try:
        result = work()
    except BaseException as error:
        job.set_exception(error)
    else:
        job.set_result(result)


def _serve(inbox: SimpleQueue[Callable[[], None]]) -> None:
    while True:
        try:
            inbox.get(timeout=_IDLE_SECONDS)()
            _idle.append(inbox)
        except Empty:
            # If it is no longer listed, somebody has just taken it, and work is on its way.
            with suppress(ValueError):
                _idle.remove(inbox)
                return


gc.callbacks.append(lambda phase, _: setattr(_collector, "is_running", phase == "start"))
on_fork(after_in_child=_idle.clear)
