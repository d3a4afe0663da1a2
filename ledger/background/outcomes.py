"""Outcomes on their way to the log: replies, tool results, and the ends of steps and runs.

A request that cannot be written is refused, and nothing is lost. An outcome has already happened,
so it is kept until the store takes it.
"""

import asyncio
import logging
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Protocol

from ledger.background.threads import (
    in_background,
    is_collecting,
    may_hold_our_locks,
    on_event_loop,
)
from ledger.errors import LedgerError, StoreUnavailable
from ledger.forks import on_fork
from ledger.log.deadline import within

RETRY_SECONDS = 0.25
# How long code that is cancelled, or is failing, still waits for its outcomes. It is ample for a
# healthy store, and a stalled one must not hold such code up.
GRACE_SECONDS = 1.0

_log = logging.getLogger("haltledger")


class OutcomeWriter(Protocol):
    """What an outcome needs of its run's writer."""

    run_id: str

    @property
    def streams(self) -> list[str]: ...

    @property
    def is_behind(self) -> bool: ...

    @property
    def oldest_report_time(self) -> float: ...

    def write_outcomes(self) -> None: ...

    def refusal(self) -> Exception: ...


class PendingOutcome:
    """An outcome in its run's queue. Making one takes no lock, so a finalizer may."""

    def __init__(self, writer: OutcomeWriter, about: str | Callable[[], str]) -> None:
        self.writer, self._about = writer, about
        self.reported_at = time.monotonic()
        self.written: Future[None] = Future()
        self.written.set_running_or_notify_cancel()  # so that no waiter can cancel it
        self.is_refused = False  # the run has ended, perhaps by this very outcome
        # Nobody will act on it: a reply's tools will not run, and no retry will follow.
        self.caller_has_left = False
        self.ends_the_run = False
        # A request follows at once, with none of the application's code between, and carries it.
        self.shares_next_commit = False
        self._job: Future[None] | None = None

    def __str__(self) -> str:
        about = self._about if isinstance(self._about, str) else self._about()
        return f"run {self.writer.run_id}: {about}"

    def settle(self, failure: Exception | None, *, is_refused: bool) -> None:
        """Tell those who wait that it is written, or never will be."""
        # Its description refers to its call, which would last until the garbage collector ran.
        self.is_refused, self._about = is_refused, "an outcome"
        if failure is None:
            self.written.set_result(None)
        else:
            self.written.set_exception(failure)

    def wait(self) -> None:
        """Return once it is durable. If that takes too long it raises, and is kept."""
        if may_hold_our_locks():
            self.leave()
            return
        try:
            self.writer.write_outcomes()
        except BaseException as error:
            # What failed may be an outcome that was queued behind this one.
            if not (isinstance(error, LedgerError) and self.written.done()):
                self.caller_has_left = True
                raise
        self.raise_if_refused()

    async def wait_async(self) -> None:
        """`wait`, for an event loop. If the task is cancelled, the outcome is still written."""
        try:
            if not self.written.done():
                await asyncio.wrap_future(self.start())
        except asyncio.CancelledError:
            await self.leave_async()
            raise
        except LedgerError:
            if not self.written.done():
                self.caller_has_left = True
                raise
        self.raise_if_refused()

    def wait_on_exit(self, error: BaseException | None) -> None:
        """As `wait`, for code that `error` may be unwinding. Some errors allow only a moment."""
        if not self._is_hurried(error):
            self.wait()
            return
        job = self.leave()
        is_dropped_by_a_loop = isinstance(error, GeneratorExit) and on_event_loop()
        if not (may_hold_our_locks() or is_dropped_by_a_loop):
            wait([job], self._grace_seconds())
            self._raise_if_halted(error)

    async def wait_on_exit_async(self, error: BaseException | None, *, may_await: bool) -> None:
        """`wait_on_exit`, for an async block."""
        if not self._is_hurried(error):
            await self.wait_async()
        elif may_await and on_event_loop() and not is_collecting():
            await self.leave_async()
            self._raise_if_halted(error)
        else:
            self.leave()

    def start(self) -> Future[None]:
        """Write it from another thread."""
        if self._job is None or self._job.done():
            self._job = in_background(self.writer.write_outcomes)
        return self._job

    def leave(self) -> Future[None]:
        """Write it from another thread, for a caller who does not stay for the result."""
        self.caller_has_left = True
        return self.start()

    async def leave_async(self) -> None:
        """As `leave`, but wait a moment for it. A cancellation takes effect only afterwards."""
        loop, cancellation = asyncio.get_running_loop(), None
        job, ends = asyncio.wrap_future(self.leave()), loop.time() + self._grace_seconds()
        while not job.done() and loop.time() < ends:
            try:
                await asyncio.wait([job], timeout=ends - loop.time())
            except asyncio.CancelledError as error:
                cancellation = error
        if not job.cancel():
            job.exception()  # retrieved, so that asyncio does not log it
        if cancellation is not None:
            raise cancellation

    def raise_if_refused(self) -> None:
        self.written.result()
        if self.is_refused:
            raise self.writer.refusal()

    def _is_hurried(self, error: BaseException | None) -> bool:
        return (
            not isinstance(error, Exception | None)  # a cancellation, a hang-up, Ctrl-C or an exit
            or isinstance(error, StoreUnavailable)
            or (error is not None and self.writer.is_behind)
            or is_collecting()
        )

    def _grace_seconds(self) -> float:
        """Nested blocks share one grace. A run's end gets its own, as the store may be back."""
        if self.ends_the_run:
            return GRACE_SECONDS
        return max(0, GRACE_SECONDS - (time.monotonic() - self.writer.oldest_report_time))

    def _raise_if_halted(self, error: BaseException | None) -> None:
        if isinstance(error, Exception) and self.written.done():
            self.raise_if_refused()


class Backlog:
    """One ledger's outcomes that are not yet in the log."""

    def __init__(self) -> None:
        self._outcomes: dict[PendingOutcome, None] = {}  # in order
        # The runs whose outcomes the store has failed to take, each with its retrying thread.
        self._kept: dict[OutcomeWriter, object] = {}
        self._is_closed = False
        _backlogs.add(self)

    def add(self, outcome: PendingOutcome) -> None:
        self._outcomes[outcome] = None

    def remove(self, outcome: PendingOutcome) -> None:
        self._outcomes.pop(outcome, None)

    def is_keeping(self, writer: OutcomeWriter) -> bool:
        return writer in self._kept

    def keep(self, writer: OutcomeWriter, error: BaseException) -> None:
        """Go on trying to write a run's outcomes until the store takes them."""
        if self._is_closed:
            self._report_lost(writer, error)
        elif self._kept.setdefault(writer, token := object()) is token:
            # Said now, since a process that is killed later can say nothing.
            for outcome in self._of(writer):
                _log.warning("kept until the ledger can take it: %s (%s)", outcome, error)
            in_background(lambda: self._retry(writer, token))

    def stop_keeping(self, writer: OutcomeWriter) -> None:
        self._kept.pop(writer, None)

    def write_related(self, writer: OutcomeWriter) -> None:
        """Record what counts against a run's shared limits before the run asks for more."""
        for other in self._kept.copy():
            if other is not writer and not set(other.streams).isdisjoint(writer.streams):
                try:
                    other.write_outcomes()
                except StoreUnavailable:
                    raise
                except LedgerError:
                    continue  # a fault of that run alone must not stop every other for good

    def write_outcomes_of(self, run_id: str) -> None:
        """Record what an earlier turn has left on its way, its end included."""
        for writer in dict.fromkeys(outcome.writer for outcome in self._outcomes.copy()):
            if writer.run_id == run_id:
                writer.write_outcomes()

    def close(self, timeout_seconds: float) -> None:
        """Try once more, and then say what was not recorded."""
        writers = dict.fromkeys(outcome.writer for outcome in self._outcomes.copy())
        cause: BaseException = LedgerError("the ledger was closed")
        try:
            with within(timeout_seconds):
                for writer in writers:
                    try:
                        writer.write_outcomes()
                    except LedgerError as error:
                        cause = error
        except BaseException as error:  # Ctrl-C
            cause = error
            raise
        finally:
            # Only now, or a retrying thread would report as lost what is then booked after all.
            self._is_closed = True
            for writer in writers:
                self._report_lost(writer, cause)

    def reset_after_fork(self) -> None:
        """Forget the parent's outcomes, in the child."""
        self._outcomes.clear()
        self._kept.clear()

    def _of(self, writer: OutcomeWriter) -> list[PendingOutcome]:
        return [outcome for outcome in self._outcomes.copy() if outcome.writer is writer]

    def _report_lost(self, writer: OutcomeWriter, error: BaseException) -> None:
        for outcome in self._of(writer):
            with suppress(KeyError):  # another thread has reported it
                del self._outcomes[outcome]
                _log.error("not booked: %s (%s)", outcome, str(error) or type(error).__name__)

    def _retry(self, writer: OutcomeWriter, token: object) -> None:
        while self._kept.get(writer) is token and not self._is_closed:
            try:
                writer.write_outcomes()
            except LedgerError:
                time.sleep(RETRY_SECONDS)


_backlogs: weakref.WeakSet[Backlog] = weakref.WeakSet()


def _leave_outcomes_to_the_parent() -> None:
    for backlog in _backlogs:
        backlog.reset_after_fork()


on_fork(after_in_child=_leave_outcomes_to_the_parent)
