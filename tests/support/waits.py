"""Keep the product's own timeouts from depending on how busy the machine is."""

import threading
import time

from ledger.driver.executor import Executor
from tests.support.eventually import eventually
from tests.support.processes import PATIENCE_SECONDS

# Each is ample on a quiet machine. A test in which one has to run out sets it itself.
_UPPER_BOUNDS = (
    "ledger.background.outcomes.GRACE_SECONDS",
    "ledger.context._LEAST_WAIT_SECONDS",
    "ledger.driver.driver.GRACE_SECONDS",
)


def lengthen_upper_bounds(monkeypatch):
    for name in _UPPER_BOUNDS:
        monkeypatch.setattr(name, PATIENCE_SECONDS)


class _RetryClock(threading.local):
    """A pause between retries takes no time, and counts as a hundred times its length."""

    ahead_seconds = 0

    def monotonic(self):
        return time.monotonic() + self.ahead_seconds

    def sleep(self, seconds):
        self.ahead_seconds += 100 * seconds


def skip_retry_pauses(monkeypatch):
    """A store that keeps failing uses up a long timeout at once. A slow one has all of it."""
    monkeypatch.setattr("ledger.log.deadline.time", _RetryClock())


def start_tool_timeouts_when(monkeypatch, hangs):
    """A driven tool's time counts from when `hangs()` holds, or from when it has returned."""
    start = Executor.start

    def start_and_wait(executor, function):
        job = start(executor, function)
        eventually(lambda: job.done() or hangs(), True)
        return job

    monkeypatch.setattr(Executor, "start", start_and_wait)
