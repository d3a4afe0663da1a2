"""The one way to append to a run's stream.

An operation writes its events on a draft, which is a copy of the run's state. If the store takes
them, the draft becomes the state. If another process got there first, the writer folds what is new
and runs the operation again. That is also how a cancel from another process arrives.

No caller waits past the ledger's timeout or the run's time limits. Until then a write is tried
again, and a commit whose answer was lost is recognised by its hash.
"""

import logging
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Any, Generic, Self, TypeVar

from ledger.background.cancellation import on_cancellation
from ledger.background.outcomes import PendingOutcome
from ledger.background.threads import may_hold_our_locks
from ledger.context import LedgerContext
from ledger.errors import EventsLost, Halted, LedgerError, StoreUnavailable
from ledger.gate.binding import Binder
from ledger.gate.draft import Draft, NeedsLock, Refused
from ledger.gate.halt_log import log_stops_and_notices
from ledger.gate.refusals import refusal_of, without_wrap_up
from ledger.gate.request_history import RequestHistory
from ledger.gate.shared_streams import KnownStreams, SharedStreams, acquired
from ledger.gate.tool_tracker import ToolTracker
from ledger.gate.traces.detect import spans_if_traced
from ledger.gate.wrap_up_request import NoWrapUp
from ledger.gate.write_queue import GroupFailed, QueuedWrite, Shares, queue_of
from ledger.log import read_models, snapshots
from ledger.log.content_writer import ContentWriter
from ledger.log.deadline import retrying, within
from ledger.log.digests import new_secret, read_secret
from ledger.log.outbox import queue_alert
from ledger.log.request_parts import RequestSplitter
from ledger.log.run_state import apply_or_explain, damage_explained, read_start
from ledger.log.statements import Statement, fail_if_lost
from ledger.log.store import Append, VersionTaken
from ledger.log.stream_cache import Folded
from ledger.log.streams import events_after, read_stream, records_after
from projections import events as ev
from projections.chain import Head, Record
from projections.halts import Halt
from projections.rules import time_left
from projections.shared.definitions import DEFINITIONS_STREAM
from projections.shared.state import NO_SHARED_STATE, linked_streams
from projections.state import RunState

T = TypeVar("T")

# Takes back a request that was admitted, but whose caller got an error or was cancelled instead.
# It must be safe to repeat.
Undo = Callable[[Draft, T, BaseException], None]

_TAKES_THE_RUN = (ev.RunStarted.type, ev.RunResumed.type, ev.TurnStarted.type)


class _Write(Generic[T]):
    """An operation, and what became of its latest attempt."""

    result: T
    shares: Shares = "locks"

    def __init__(
        self, operation: Callable[[Draft], T], outcome: PendingOutcome | None = None
    ) -> None:
        self.operation, self.outcome = operation, outcome
        self.is_durable = self.is_refused = self.is_withdrawn = False
        self.carried: list[_Write[object]] = []  # outcomes that go ahead of it, in its commit

    def run_on(self, draft: Draft) -> None:
        for outcome in self.carried:
            outcome.run_on(draft)
        try:
            self.result, self.is_refused = self.operation(draft), False
        except Refused:
            self.is_refused = True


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
        self.context, self.run_id, self.state = context, run_id, state
        self.owner: str | None = None
        self.wraps_up = False
        self.splitter = RequestSplitter()
        self.tools = ToolTracker(context.tool_prices_micros, context.declared_tools)
        self.history = RequestHistory(context)
        self.spans = spans_if_traced(self, run_id)
        self.last_active = time.monotonic()  # at a write, or as a stream is read
        self._head, self._content = head, content
        self._own_head = head  # the last event that it wrote, or was loaded with
        self._has_lost_events = False
        self._lock = threading.RLock()
        self._halts: list[Halted] = []  # the first is the one that every caller gets
        self._after_turn: RunState | None = None  # as its own turn ended; others may follow
        self._trips: deque[Halt] = deque()
        self._unlogged: deque[list[ev.Event]] = deque()
        self._outcomes: deque[tuple[_Write[object], PendingOutcome]] = deque()
        # A commit that got no answer, and so may be in the log.
        self._unconfirmed: tuple[_Write[Any], Draft] | None = None
        self._ancestors = NO_SHARED_STATE  # as last seen, for their time limits
        self._binder = Binder(context.streams)
        self._forks_before = _forks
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
            writer._fold_new_events()
        writer._own_head = writer._head
        return writer

    @property
    def streams(self) -> list[str]:
        """The run's own stream, and those that it shares with other runs."""
        started = self.state.started
        return [self.run_id, *linked_streams(started), *self._binder.known(started).streams()]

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
        write = _Write(operation)
        if undo is not None:
            on_cancellation(partial(self._withdraw, write, undo))
        try:
            with self._in_time():
                self.context.backlog.write_related(self)
                with acquired(self._lock, self.context.store):
                    self._write_after_outcomes(write)
        except BaseException as error:
            unconfirmed = self._unconfirmed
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
        self._outcomes.append((_Write(operation, outcome), outcome))
        return outcome

    def write_outcomes(self) -> None:
        with self._in_time(), acquired(self._lock, self.context.store):
            self._write_outcomes()

    def catch_up(self) -> None:
        """Fold what others have appended."""
        with self._in_time(), acquired(self._lock, self.context.store):
            self._fold_new_events()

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
        self._lock, self._unconfirmed = threading.RLock(), None
        self._outcomes.clear()
        self._trips.clear()
        self._unlogged.clear()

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

    def _withdraw(self, write: _Write[T], undo: Undo[T], error: BaseException) -> PendingOutcome:
        def operation(draft: Draft) -> None:
            if write.is_durable and not write.is_refused:
                undo(draft, write.result, error)

        write.is_withdrawn = True
        outcome = self.report(operation, "that a request was given up before its work began")
        outcome.leave()
        return outcome

    def _write_after_outcomes(self, write: _Write[Any]) -> None:
        queued = self._outcomes.copy()
        can_carry = queued and self._unconfirmed is None and not self.is_behind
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
            outcome.is_refused = write.is_refused
            if failure is None:
                outcome.written.set_result(None)
            else:
                outcome.written.set_exception(failure)
        self.context.backlog.stop_keeping(self)

    def _write(self, write: _Write[Any]) -> None:
        retrying(partial(self._try_to_write, write), self.context.store.timeout_seconds)

    def _try_to_write(self, write: _Write[Any]) -> None:
        if write.is_durable or write.is_withdrawn:
            return
        if self._has_lost_events:
            raise self._events_lost()
        # After a fork, a copy in another process can draft the very same bytes, and a writer that
        # met them would take them for its own.
        must_read_run = self._unconfirmed is not None or self._forks_before != _forks
        if not must_read_run:
            try:
                self._write_from_memory(write)
            except VersionTaken:  # perhaps by its own first attempt, whose answer was lost
                must_read_run = True
            except NeedsLock:
                pass
        while not write.is_durable:
            try:
                self._write_locked(write, must_read_run=must_read_run)
            except NeedsLock:
                pass
            except GroupFailed as failure:
                write.shares = failure.shares
                if failure.shares == "commit":
                    continue  # nothing was drafted
            except VersionTaken:
                self._unconfirmed = None
                self._require_own_events()
                if not self._binder.refresh(self.state.started):
                    raise
            must_read_run = True

    def _write_from_memory(self, write: _Write[Any]) -> None:
        """Decide by the streams as last seen, and commit unless one of them has changed."""
        store, reader = self.context.store, self.context.streams
        as_ancestor = reader.known_run(self.run_id)
        if as_ancestor is not None and as_ancestor.head.version > self._head.version:
            self._head, self.state = as_ancestor
        self._binder.catch_up(self.state.started)
        with queue_of(store).without_waiting() as take:
            known = KnownStreams(reader, take)
            shared_streams = SharedStreams(known, self.state.started.ancestors, is_locked=False)
            try:
                draft = self._draft(write, shared_streams)
            except Exception as error:
                if isinstance(error, StoreUnavailable) or not shared_streams.has_read_any:
                    raise
                raise NeedsLock from None  # what it saw may be out of date
            append = self._to_append(write, draft, shared_streams.read_at)
            seen = shared_streams.unwritten()
            if seen:
                own = {} if append.records else {self.run_id: self._head.version}
                store.append_if_unchanged(append, seen | own)
            elif append.records:
                store.append(*append)
            if shared_streams.records:
                known.add(shared_streams)
                known.remember()
        self._adopt(write, draft)
        if as_ancestor is not None:
            reader.learn([], {}, {self.run_id: Folded(self._head, self.state)})

    def _write_locked(self, write: _Write[Any], *, must_read_run: bool) -> None:
        """Wait for the run's streams, read new events and run the operation again.

        Without the lock, a cancel could lose every race against a busy run.
        """
        store, locked, drafts = self.context.store, frozenset(self.streams), list[Draft]()

        def draft_again(new: list[Record] | None, shared_streams: SharedStreams) -> Append | None:
            if new is not None:
                self._fold_new_events(new)
                self._unconfirmed = None  # with the lock ours, no earlier commit is under way
            self._binder.catch_up(self.state.started)
            # The run may now be bound to more budgets, whose locks are needed too.
            if write.is_durable or not locked.issuperset(self.streams):
                return None
            try:
                draft = self._draft(write, shared_streams)
            except Exception:
                if new is None:
                    raise NeedsLock from None
                raise
            if new is None and not draft.records:
                raise NeedsLock  # no append would prove that the run is unchanged
            append = self._to_append(write, draft, {})  # the others were checked under their locks
            drafts.append(draft)
            return append if append.records else None

        ancestors, shared = frozenset(self.state.started.ancestors), locked - {self.run_id}
        queued = QueuedWrite(
            self.run_id,
            self._head,
            ancestors,
            shared,
            draft_again,
            must_read_run,
            write.shares,
        )
        queue_of(store).commit(store, self.context.streams, queued)
        if drafts:
            self._adopt(write, drafts[0])

    def _fold_new_events(self, found: list[Record] | None = None) -> None:
        records = records_after(self.context.store, self.run_id, self._head, found=found)
        if records is None:
            self._require_own_events()
            self.context.streams.forget()  # what is lost is what others had added
            self._head, self.state = read_start(self.context.store, self.run_id)
            records = read_stream(self.context.store, self.run_id, self._head.version)
        new = events_after(self._head, records)
        if self._unconfirmed is not None:
            write, draft = self._unconfirmed
            listed = list(new)
            if any(record == draft.records[-1] for record, _ in listed):
                self._adopt(write, draft)
            new = (each for each in listed if each[0].version > self._head.version)
        state, head = self.state.copy(), self._head
        for record, event in new:
            apply_or_explain(state, record, event)
            head = record.head
        self.state, self._head = state, head

    def _require_own_events(self) -> None:
        if not self.context.store.has_reached(self.run_id, self._own_head):
            self._has_lost_events = True
            self.context.streams.forget()
            raise self._events_lost()

    def _events_lost(self) -> EventsLost:
        return EventsLost(
            f"the ledger at {self.context.store.location} no longer has event "
            f"{self._own_head.version} of run {self.run_id}, as after a restore or a failover to a "
            "replica that was behind; start a new run, and close this one with: haltledger recover"
        )

    def _guard(self, others: Mapping[str, Head]) -> list[Statement]:
        """Fails a commit if the log has lost anything that its draft goes on from."""
        own = [(self.run_id, head) for head in {self._own_head, self._head}]
        definitions = DEFINITIONS_STREAM, self._binder.unrecorded(self.state.started)
        return fail_if_lost([*own, definitions, *others.items()])

    def _draft(self, write: _Write[Any], shared_streams: SharedStreams) -> Draft:
        at, outcome = self.context.now(), write.outcome
        if outcome is not None and self.is_behind:
            # It is dated when it happened, or an outage would use up the run's time limits.
            at = max(at - timedelta(seconds=time.monotonic() - outcome.reported_at), self.state.now)
        draft = Draft(
            self.run_id,
            self.state.copy(),
            self._head,
            self._content,
            at,
            self.owner,
            shared_streams,
        )
        draft.audience, draft.binder = self.context.audience, self._binder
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

    def _to_append(self, write: _Write[Any], draft: Draft, others: Mapping[str, Head]) -> Append:
        """What to send the store. From here on, the draft may be in the log."""
        if not draft.records:
            return Append([], self._guard(others))
        started = self.state.started
        if (started.budgets or started.breaker) and draft.records[0].type in _TAKES_THE_RUN:
            self.context.check_wall_clock()
        read_models.update_run(draft.rows, self.run_id, draft.state)
        if self._ends_own_turn(draft):
            kept = snapshots.Snapshot(draft.head, draft.state, self._content.latest_requests())
            snapshot = snapshots.dump(kept, self._content.secret)
            draft.rows.update("run_keys", {"run_id": self.run_id}, snapshot=snapshot)
        if draft.relies_on_binding:
            draft.rows.also(self._binder.guard(draft.state.started))
        for alert in draft.alerts:
            draft.rows.also(queue_alert(self.context.store, *alert))
        self._unconfirmed = write, draft
        changes = draft.rows.statements() + self._guard(others)
        return Append(draft.records + draft.echo_records, changes)

    def _ends_own_turn(self, draft: Draft) -> bool:
        return self.owner is not None and any(r.type == ev.TurnEnded.type for r in draft.records)

    def _adopt(self, write: _Write[Any], draft: Draft) -> None:
        if self._ends_own_turn(draft):
            self._after_turn = draft.state
        before, self.state, self._head = self.state, draft.state, draft.head
        write.is_durable, self.last_active = True, time.monotonic()
        for outcome in write.carried:
            outcome.is_durable = True
        self._unconfirmed = None
        if ancestors := draft.ancestors_seen:
            self._ancestors = NO_SHARED_STATE._replace(ancestors=ancestors)
        if draft.records:
            self._own_head = draft.head
            self._content.committed(draft.rows)
        for action in draft.after_commit:
            action()
        self._trips += draft.trips
        self._unlogged.append(draft.events)
        if (listener := self.context.listener) is not None:
            for record, event in zip(draft.records, draft.events, strict=True):
                listener.add(self.run_id, record.version, event)
        if self.spans is not None:
            self.spans.take(before, draft.events, draft.state)


_writers: weakref.WeakSet[RunWriter] = weakref.WeakSet()
_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


def _leave_commits_to_the_parent() -> None:
    """A child has none of the threads that were committing, and must not repeat their work."""
    for writer in _writers:
        writer.reset_after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork, after_in_child=_leave_commits_to_the_parent)
