"""End spans on a thread of their own, because ending one can call a slow or stuck exporter."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial

from ledger.background.threads import in_background
from ledger.forks import on_fork

MAX_WAITING = 10_000
MAX_WAIT_SECONDS = 0.5

_log = logging.getLogger("haltledger")


class _SpanEnds:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._waiting: deque[Callable[[], object]] = deque()
        self._working = threading.Lock()
        self._busy_since, self._is_dropping = 0.0, False

    def add(self, end: Callable[[], object]) -> None:
        """It waits for no lock, so a finalizer may call it."""
        if len(self._waiting) >= MAX_WAITING:
            if not self._is_dropping:
                _log.warning("spans are lost, as their exporter is slow; use a BatchSpanProcessor")
            self._is_dropping = True
            return
        self._waiting.append(end)
        if self._working.acquire(blocking=False):
            self._busy_since = time.monotonic()
            job = in_background(self._work)
            if job.done() and job.exception():  # no thread starts while Python exits
                self._work()

    def wait(self) -> None:
        """Let a flush that follows find the spans. An exporter that is behind is not waited for."""
        done: Future[None] = Future()
        self.add(partial(done.set_result, None))
        wait([done], max(0, self._busy_since + MAX_WAIT_SECONDS - time.monotonic()))

    def _work(self) -> None:
        while True:
            while self._waiting:
                try:
                    self._waiting.popleft()()
                except BaseException:  # even sys.exit must not stop the rest
                    _log.exception("a span could not be ended")
            self._is_dropping = False
            self._working.release()
            if not (self._waiting and self._working.acquire(blocking=False)):
                return


span_ends = _SpanEnds()
on_fork(after_in_child=span_ends.reset)
