"""Find the runs of generators that were dropped without being closed.

A web server drops a generator when its client hangs up, often inside a reference cycle. Only the
garbage collector closes it then, and in an idle process that never runs.
"""

import gc
import os
import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

QUIET_SECONDS = 5


class _Watched(Protocol):
    """A run's writer, as far as is needed to tell that it has gone quiet."""

    last_active: float  # on the monotonic clock


class _Entry(NamedTuple):
    """A watched run, how to end it, and the process that it belongs to."""

    run: _Watched
    report_hang_up: Callable[[], object]
    pid: int


class GeneratorRuns:
    """One ledger's live runs whose blocks are in generators."""

    def __init__(self) -> None:
        self._runs: dict[str, _Entry] = {}
        self._collected_at = 0.0

    def add(self, owner: str, run: _Watched, report_hang_up: Callable[[], object]) -> None:
        self._runs[owner] = _Entry(run, report_hang_up, os.getpid())

    def remove(self, owner: str) -> None:
        self._runs.pop(owner, None)

    def collect_if_quiet(self) -> None:
        """Collect once a run has been quiet for a while, and ever more seldom if it stays so."""
        now = time.monotonic()
        quiet_seconds = [now - entry.run.last_active for entry in self._runs.copy().values()]
        since_seconds = now - self._collected_at
        if gc.isenabled() and any(QUIET_SECONDS <= s <= 2 * since_seconds for s in quiet_seconds):
            self.collect()

    def collect_for(self, owner: str | None) -> None:
        """Find out now whether this owner's generator was dropped."""
        if owner in self._runs:
            self.collect()

    def collect(self) -> None:
        if self._runs:
            self._collected_at = time.monotonic()
            gc.collect()

    def close(self) -> None:
        """Python may close a generator only after the ledger, too late to record anything."""
        self.collect()
        for owner, entry in self._runs.copy().items():
            if entry.pid == os.getpid():  # a forked child leaves its parent's runs alone
                self.remove(owner)
                entry.report_hang_up()
