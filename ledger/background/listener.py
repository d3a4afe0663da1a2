"""Hand committed events to the application's `on_event`, on a thread that no run waits for."""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace

from ledger.background.threads import in_background
from projections import events as ev

MAX_WAITING_EVENTS = 10_000
_POLL_SECONDS = 0.005
_log = logging.getLogger("haltledger")


class CommittedEvent(SimpleNamespace):
    """`type`, `run_id`, `version` and the event's own fields."""


class Listener:
    """Calls one function with each event, in order. Adding takes no lock: a finalizer may do it."""

    _is_dropping: bool
    _delivering: threading.Lock

    def __init__(self, on_event: Callable[[CommittedEvent], object]) -> None:
        self._on_event = on_event
        self._reset()

    def add(self, run_id: str, version: int, event: ev.Event) -> None:
        if self._pid != os.getpid():  # what waited at the fork is the parent's to deliver
            self._reset()
        # Those that somebody may be alerting on still find room behind a flood of the others.
        is_alert = isinstance(event, ev.HaltEvent | ev.LimitNotice)
        if len(self._waiting) >= MAX_WAITING_EVENTS * (2 if is_alert else 1):
            if not self._is_dropping:
                _log.warning("on_event is too slow, so it misses events; the log has them all")
            self._is_dropping = True
            return
        self._waiting.append((run_id, version, event))
        if self._delivering.acquire(blocking=False):
            job = in_background(self._deliver)
            if job.done() and job.exception():  # no thread starts while Python exits
                self._deliver()

    def close(self, timeout_seconds: float) -> None:
        """Wait for what is left to be delivered, and log what could not be."""
        if self._pid != os.getpid() or self._thread == threading.get_ident():
            return
        deadline = time.monotonic() + timeout_seconds
        while (self._waiting or self._delivering.locked()) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        if missed := len(self._waiting):
            self._waiting.clear()
            _log.warning("on_event missed %d events at close; the log has them all", missed)

    def _reset(self) -> None:
        self._pid, self._is_dropping = os.getpid(), False
        self._waiting: deque[tuple[str, int, ev.Event]] = deque()
        self._delivering = threading.Lock()
        self._thread: int | None = None

    def _deliver(self) -> None:
        """Empty the queue. The caller has taken `_delivering`."""
        while True:
            self._thread = threading.get_ident()
            with suppress(IndexError):
                while True:
                    self._call(*self._waiting.popleft())
            self._thread, self._is_dropping = None, False
            self._delivering.release()
            if not (self._waiting and self._delivering.acquire(blocking=False)):
                return

    def _call(self, run_id: str, version: int, event: ev.Event) -> None:
        fields = vars(event) | {"type": event.type, "run_id": run_id, "version": version}
        try:
            self._on_event(CommittedEvent(**fields))
        except BaseException:  # even sys.exit must not end the deliveries
            _log.exception("on_event raised at %s of run %s", event.type, run_id)
