"""The one way to append to a run's stream.

An operation writes its events on a draft, which is a copy of the run's state. The writer puts
requests and outcomes in order, and has `RunStream` make each durable.

No caller waits past the ledger's timeout or the run's time limits. Until then a write is tried
again.
"""

import logging
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Any, Self, TypeVar

from ledger.background.cancellation import on_cancellation
from ledger.background.outcomes import PendingOutcome
from ledger.background.threads import may_hold_our_locks
from ledger.context import LedgerContext
from ledger.errors import EventsLost, Halted, LedgerError
from ledger.forks import on_fork
from ledger.gate.draft import Draft
from ledger.gate.halt_log import log_stops_and_notices
from ledger.gate.refusals import refusal_of, without_wrap_up
from ledger.gate.request_history import RequestHistory
from ledger.gate.run_stream import RunStream, Write
from ledger.gate.shared_streams import SharedStreams, acquired
from ledger.gate.tool_tracker import ToolTracker
from ledger.gate.traces.detect import spans_if_traced
from ledger.gate.wrap_up_request import NoWrapUp
from ledger.log import read_models, snapshots
from ledger.log.content_writer import ContentWriter
from ledger.log.deadline import retrying, within
from ledger.log.digests import new_secret, read_secret
from ledger.log.outbox import queue_alert
from ledger.log.request_parts import RequestSplitter
from ledger.log.run_state import damage_explained, read_start
from projections import events as ev
from projections.chain import Head
from projections.halts import Halt
from projections.rules import time_left
from projections.run_state import RunState
from projections.shared.state import NO_SHARED_STATE

T = TypeVar("T")

# Takes back a request that was admitted, but whose caller got an error or was cancelled instead.
# It must be safe to repeat.
Undo = Callable[[Draft, T, BaseException], None]

_TAKES_THE_RUN = (ev.RunStarted.type, ev.RunResumed.type, ev.TurnStarted.type)


class RunWriter:
    """Appends to one run: `commit` a request, or `report` an outcome. Threads can share it."""

    def __init__(
        self,
        context: LedgerContext,
        run_id: str,
        state: RunState,
        head: Head,
        content: ContentWriter,
    ) -> None:
        self.context, self.run_id = context, run_id
        self.owner: str | None = None
        self.wraps_up = False
        self.splitter = RequestSplitter()
        self.tools = ToolTracker(context.tool_prices_micros, context.declared_tools)
        self.history = RequestHistory(context)
        self.spans = spans_if_traced(self, run_id)
        self.last_active = time.monotonic()  # at a write, or as a stream is read
        self._stream, self._content = RunStream(context, run_id, state, head), content
        self._lock = threading.RLock()
        self._halts: list[Halted] = []  # the first is the one that every caller gets
        self._after_turn: RunState | None = None  # as its own turn ended; others may follow
        self._trips: deque[Halt] = deque()
        self._unlogged: deque[list[ev.Event]] = deque()
        self._outcomes: deque[tuple[Write[object], PendingOutcome]] = deque()
        self._ancestors = NO_SHARED_STATE  # as last seen, for their time limits
        _writers.add(self)

    @classmethod
    def load(cls, context: LedgerContext, run_id: str, snapshot: bytes | None = None) -> Self:
        """Fold a stream that another process may be writing."""
        if not isinstance(run_id, str):
            raise TypeError(f"run_id is a {type(run_id).__name__}; give outcome.run_id or run.id")
        # Without the run's secret, what is added now is keyed with one that nobody keeps.
        secret = read_secret(context.store, run_id) or new_secret()
        content = ContentWriter(run_id, secret, context.content)
        if snapshot and (kept := snapshots.load(context.store, run_id, snapshot, secret)):
            head, state, content.earlier_requests = kept.head, kept.state, dict(kept.requests)
        else:
            head, state = read_start(context.store, run_id)
        writer = cls(context, run_id, state, head, content)
        with within(context.store.timeout_seconds):
            writer._stream.fold_new_events(writer)
        writer._stream.own_head = writer._stream.head
        return writer

    @property
    def state(self) -> RunState:
        return self._stream.state

    @property
    def streams(self) -> list[str]:
        """The run's own stream, and those that it shares with other runs."""
        return self._stream.streams

    @property
    def is_behind(self) -> bool:
        """Whether it holds outcomes that the store has failed to take."""
        return self.context.backlog.is_keeping(self)

    @property
    def oldest_report_time(self) -> float:
        """When, on the monotonic clock, the first outcome in its queue was reported."""
        with suppress(IndexError):
            return self._outcomes[0][1].reported_at
        return time.monotonic()

    def digest(self, content: bytes) -> str:
        return self._content.digest(content)

    def has_key(self, identity: bytes) -> bool:
        return self.state.started.key == self.digest(identity)

    def commit(self, operation: Callable[[Draft], T], *, undo: Undo[T] | None = None) -> T:
        """Make a request durable, after the outcomes before it. Return its result, or raise."""
        if may_hold_our_locks():
            raise LedgerError(
                f"run {self.run_id} can start nothing from a finalizer, which may have "
                "interrupted a write; close the generator yourself, with contextlib.closing"
            )
        write = Write(operation)
        if undo is not None:
            on_cancellation(partial(self._withdraw, write, undo))
        try:
            with self._in_time():
                self.context.backlog.write_related(self)
                with acquired(self._lock, self.context.store):
                    self._write_after_outcomes(write)
        except BaseException as error:
            unconfirmed = self._stream.unconfirmed
            if undo is not None and (write.is_durable or (unconfirmed and write in unconfirmed)):
                self._withdraw(write, undo, error)
            raise
        if write.is_withdrawn:
            raise CancelledError
        if write.is_refused:
            raise self.refusal()
        return write.result

    def report(
        self, operation: Callable[[Draft], object], about: str | Callable[[], str]
    ) -> PendingOutcome:
        """Queue an outcome, to be written before any later request. Wait for it, or leave it.

        `about` names it in the warning that it could not be written.
        """
        outcome = PendingOutcome(self, about)
        self.context.backlog.add(outcome)
        self._outcomes.append((Write(operation, outcome), outcome))
        return outcome

    def write_outcomes(self) -> None:
        with self._in_time(), acquired(self._lock, self.context.store):
            self._write_outcomes()

    def catch_up(self) -> None:
        """Fold what others have appended."""
        with self._in_time(), acquired(self._lock, self.context.store):
            self._stream.fold_new_events(self)

    def time_left(self) -> timedelta | None:
        """What its time limits leave, by the events seen so far. It asks nothing of the store."""
        limits = self.state.limits
        if self.wraps_up:
            return None
        if limits.max_active_time or limits.max_elapsed_time or self._ancestors.ancestors:
            return time_left(self.state, self.context.now(), self._ancestors)
        return None

    def refusal(self) -> Halted | LedgerError:
        """Why a run that has ended takes no request. A halt is the same object every time."""
        if not self._halts:
            state = self._after_turn or self.state
            refusal = refusal_of(self.context, self.run_id, state, self.tools.partial_results)
            if not isinstance(refusal, Halted):
                return refusal
            self._halts.append(refusal)
        return self._halts[0]

    def reset_after_fork(self) -> None:
        """Forget the parent's writes, in the child."""
        self._lock, self._stream.unconfirmed = threading.RLock(), None
        self._outcomes.clear()
        self._trips.clear()
        self._unlogged.clear()

    def draft(self, write: Write[Any], shared_streams: SharedStreams) -> Draft:
        """Run a write's operation on a copy of the state."""
        at, outcome = self.context.now(), write.outcome
        if outcome is not None and self.is_behind:
            # It is dated when it happened, or an outage would use up the run's time limits.
            at = max(at - timedelta(seconds=time.monotonic() - outcome.reported_at), self.state.now)
        draft = Draft(
            self.run_id,
            self.state.copy(),
            self._stream.head,
            self._content,
            at,
            self.owner,
            shared_streams,
        )
        draft.audience, draft.binder = self.context.audience, self._stream.binder
        draft.wraps_up = self.wraps_up
        draft.caller_has_left = outcome is not None and outcome.caller_has_left
        try:
            with damage_explained():
                write.run_on(draft)
        except NoWrapUp as why:
            raise without_wrap_up(self.refusal(), str(why)) from None
        is_cut_short = draft.state.is_turn_cut_short and self._ends_own_turn(draft)
        if draft.state.finished is not None or is_cut_short:
            self.tools.close_unentered(draft)
        return draft

    def complete_rows(self, draft: Draft) -> None:
        """Add the rows that depend on all of a draft's events."""
        started = self.state.started
        if (started.budgets or started.breaker) and draft.records[0].type in _TAKES_THE_RUN:
            self.context.check_wall_clock()
        read_models.update_run(draft.rows, self.run_id, draft.state)
        if self._ends_own_turn(draft):
            kept = snapshots.Snapshot(draft.head, draft.state, self._content.latest_requests())
            snapshot = snapshots.dump(kept, self._content.secret)
            draft.rows.update("run_keys", {"run_id": self.run_id}, snapshot=snapshot)
        for alert in draft.alerts:
            draft.rows.also(queue_alert(self.context.store, *alert))

    def committed(self, before: RunState, draft: Draft) -> None:
        """Tell all who follow the run that a draft is durable."""
        self.last_active = time.monotonic()
        if self._ends_own_turn(draft):
            self._after_turn = draft.state
        if ancestors := draft.ancestors_seen:
            self._ancestors = NO_SHARED_STATE._replace(ancestors=ancestors)
        if draft.records:
            self._content.committed(draft.rows)
        for action in draft.after_commit:
            action()
        if draft.state.finished is not None or self._after_turn is not None:
            self.history.parser.forget()  # the application may keep the run's handle for long
        self._trips += draft.trips
        self._unlogged.append(draft.events)
        if (listener := self.context.listener) is not None:
            for record, event in zip(draft.records, draft.events, strict=True):
                listener.add(self.run_id, record.version, event)
        if self.spans is not None:
            self.spans.take(before, draft.events, draft.state)

    @contextmanager
    def _in_time(self) -> Iterator[None]:
        """Bound the waits of one caller, and keep the outcomes that it could not write."""
        context = self.context
        try:
            with within(context.store_wait_seconds(self.time_left())):
                yield
        except BaseException as error:
            if self._outcomes:
                context.backlog.keep(self, error)
            raise
        finally:
            # The application's callback runs with no lock held.
            while self._unlogged:
                with suppress(IndexError):
                    log_stops_and_notices(self.run_id, self._unlogged.popleft())
            while self._trips:
                with suppress(IndexError):
                    context.alert(self._trips.popleft())

    def _withdraw(self, write: Write[T], undo: Undo[T], error: BaseException) -> PendingOutcome:
        def operation(draft: Draft) -> None:
            if write.is_durable and not write.is_refused:
                undo(draft, write.result, error)

        write.is_withdrawn = True
        outcome = self.report(operation, "that a request was given up before its work began")
        outcome.leave()
        return outcome

    def _write_after_outcomes(self, write: Write[Any]) -> None:
        queued = self._outcomes.copy()
        can_carry = queued and self._stream.unconfirmed is None and not self.is_behind
        if can_carry and all(each.shares_next_commit for _, each in queued):
            write.carried = [earlier for earlier, _ in queued if not earlier.is_durable]
            self._write(write)
            self._write_outcomes()  # tells them that they are durable
        else:
            self._write_outcomes()
            self._write(write)

    def _write_outcomes(self) -> None:
        while self._outcomes:
            write, outcome = self._outcomes[0]
            failure: Exception | None = None
            try:
                self._write(write)
            except EventsLost as error:
                logging.getLogger("haltledger").error("not booked: %s (%s)", outcome, error)
                failure = error
            except LedgerError:
                raise
            except Exception as error:  # no second try would mend it
                logging.getLogger("haltledger").exception("not booked: %s", outcome)
                failure = error
            self._outcomes.popleft()
            self.context.backlog.remove(outcome)
            outcome.settle(failure, is_refused=write.is_refused)
        self.context.backlog.stop_keeping(self)

    def _write(self, write: Write[Any]) -> None:
        attempt = partial(self._stream.try_to_write, write, self)
        retrying(attempt, self.context.store.timeout_seconds)

    def _ends_own_turn(self, draft: Draft) -> bool:
        return self.owner is not None and any(r.type == ev.TurnEnded.type for r in draft.records)


_writers: weakref.WeakSet[RunWriter] = weakref.WeakSet()


def _leave_commits_to_the_parent() -> None:
    """A child has none of the threads that were committing, and must not repeat their work."""
    for writer in _writers:
        writer.reset_after_fork()


on_fork(after_in_child=_leave_commits_to_the_parent)
