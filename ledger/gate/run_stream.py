"""A run's stream as one writer knows it, and how a draft gets onto it.

If the store takes a draft, it becomes the state. If another process got there first, what is new
is folded and the write is drafted again. That is also how a cancel from another process arrives.
A commit whose answer was lost is recognised by its hash.
"""

from collections.abc import Callable, Mapping
from typing import Any, Generic, Protocol, TypeVar

from ledger.background.outcomes import PendingOutcome
from ledger.context import LedgerContext
from ledger.errors import EventsLost, StoreUnavailable
from ledger.forks import on_fork
from ledger.gate.binder import Binder
from ledger.gate.draft import Draft, NeedsLock, Refused
from ledger.gate.shared_streams import KnownStreams, SharedStreams
from ledger.gate.write_queue import GroupFailed, QueuedWrite, Shares, queue_of
from ledger.log.run_state import apply_or_explain, read_start
from ledger.log.statements import Statement, fail_if_lost
from ledger.log.store import Append, VersionTaken
from ledger.log.stream_cache import Folded
from ledger.log.streams import events_after, read_stream, records_after
from projections.chain import Head, Record
from projections.run_state import RunState
from projections.shared.definitions import DEFINITIONS_STREAM
from projections.shared.state import linked_streams

T = TypeVar("T")


class Write(Generic[T]):
    """An operation, and what became of its latest attempt."""

    result: T
    shares: Shares = "locks"

    def __init__(
        self, operation: Callable[[Draft], T], outcome: PendingOutcome | None = None
    ) -> None:
        self.operation, self.outcome = operation, outcome
        self.is_durable = self.is_refused = self.is_withdrawn = False
        self.carried: list[Write[object]] = []  # outcomes that go ahead of it, in its commit

    def run_on(self, draft: Draft) -> None:
        for outcome in self.carried:
            outcome.run_on(draft)
        try:
            self.result, self.is_refused = self.operation(draft), False
        except Refused:
            self.is_refused = True


class Writer(Protocol):
    """What a stream asks of its writer. It keeps no reference, so both are freed at once."""

    def draft(self, write: Write[Any], shared_streams: SharedStreams) -> Draft: ...

    def complete_rows(self, draft: Draft) -> None: ...

    def committed(self, before: RunState, draft: Draft) -> None: ...


class RunStream:
    """One thread uses it at a time."""

    def __init__(self, context: LedgerContext, run_id: str, state: RunState, head: Head) -> None:
        self._context, self._run_id, self.state, self.head = context, run_id, state, head
        self.own_head = head  # the last event that it wrote, or was loaded with
        self.binder = Binder(context.streams)
        # A commit that got no answer, and so may be in the log.
        self.unconfirmed: tuple[Write[Any], Draft] | None = None
        self._has_lost_events = False
        self._forks_before = _forks

    @property
    def streams(self) -> list[str]:
        """Its own name, and those of the streams that the run shares with other runs."""
        started = self.state.started
        return [self._run_id, *linked_streams(started), *self.binder.known(started).streams()]

    def try_to_write(self, write: Write[Any], writer: Writer) -> None:
        """Make a write durable. After a `StoreUnavailable`, it is safe to ask again."""
        if write.is_durable or write.is_withdrawn:
            return
        if self._has_lost_events:
            raise self._events_lost()
        # After a fork, a copy in another process can draft the very same bytes, and a writer that
        # met them would take them for its own.
        must_read_run = self.unconfirmed is not None or self._forks_before != _forks
        if not must_read_run:
            try:
                self._write_from_memory(write, writer)
            except VersionTaken:  # perhaps by its own first attempt, whose answer was lost
                must_read_run = True
            except NeedsLock:
                pass
        while not write.is_durable:
            try:
                self._write_locked(write, writer, must_read_run=must_read_run)
            except NeedsLock:
                pass
            except GroupFailed as failure:
                write.shares = failure.shares
                if failure.shares == "commit":
                    continue  # nothing was drafted
            except VersionTaken:
                self.unconfirmed = None
                self._require_own_events()
                if not self.binder.refresh(self.state.started):
                    raise
            must_read_run = True

    def fold_new_events(self, writer: Writer, found: list[Record] | None = None) -> None:
        """Catch up with the log. `found` is its records from `head` on, if they are read."""
        store, run_id = self._context.store, self._run_id
        records = records_after(store, run_id, self.head, found=found)
        if records is None:
            self._require_own_events()
            self._context.streams.forget()  # what is lost is what others had added
            self.head, self.state = read_start(store, run_id)
            records = read_stream(store, run_id, self.head.version)
        new = events_after(self.head, records)
        if self.unconfirmed is not None:
            write, draft = self.unconfirmed
            listed = list(new)
            if any(record == draft.records[-1] for record, _ in listed):
                self._adopt(write, draft, writer)
            new = (each for each in listed if each[0].version > self.head.version)
        state, head = self.state.copy(), self.head
        for record, event in new:
            apply_or_explain(state, record, event)
            head = record.head
        self.state, self.head = state, head

    def _write_from_memory(self, write: Write[Any], writer: Writer) -> None:
        """Decide by the streams as last seen, and commit unless one of them has changed."""
        store, reader = self._context.store, self._context.streams
        as_ancestor = reader.known_run(self._run_id)
        if as_ancestor is not None and as_ancestor.head.version > self.head.version:
            self.head, self.state = as_ancestor
        self.binder.catch_up(self.state.started)
        with queue_of(store).without_waiting() as take:
            known = KnownStreams(reader, take)
            shared_streams = SharedStreams(known, self.state.started.ancestors, is_locked=False)
            try:
                draft = writer.draft(write, shared_streams)
            except Exception as error:
                if isinstance(error, StoreUnavailable) or not shared_streams.has_read_any:
                    raise
                raise NeedsLock from None  # what it saw may be out of date
            append = self._to_append(write, draft, writer, shared_streams.read_at)
            if seen := shared_streams.unwritten():
                own = {} if append.records else {self._run_id: self.head.version}
                store.append_if_unchanged(append, seen | own)
            elif append.records:
                store.append(*append)
            if shared_streams.records:
                known.add(shared_streams)
                known.remember()
        self._adopt(write, draft, writer)
        if as_ancestor is not None:
            reader.learn([], {}, {self._run_id: Folded(self.head, self.state)})

    def _write_locked(self, write: Write[Any], writer: Writer, *, must_read_run: bool) -> None:
        """Wait for the run's streams, read new events and run the operation again.

        Without the lock, a cancel could lose every race against a busy run.
        """
        store, locked, drafts = self._context.store, frozenset(self.streams), list[Draft]()

        def draft_again(new: list[Record] | None, shared_streams: SharedStreams) -> Append | None:
            if new is not None:
                self.fold_new_events(writer, new)
                self.unconfirmed = None  # with the lock ours, no earlier commit is under way
            self.binder.catch_up(self.state.started)
            # The run may now be bound to more budgets, whose locks are needed too.
            if write.is_durable or not locked.issuperset(self.streams):
                return None
            try:
                draft = writer.draft(write, shared_streams)
            except Exception:
                if new is None:
                    raise NeedsLock from None
                raise
            if new is None and not draft.records:
                raise NeedsLock  # no append would prove that the run is unchanged
            append = self._to_append(write, draft, writer, {})  # the others are locked and read
            drafts.append(draft)
            return append if append.records else None

        ancestors, shared = frozenset(self.state.started.ancestors), locked - {self._run_id}
        queued = QueuedWrite(
            self._run_id, self.head, ancestors, shared, draft_again, must_read_run, write.shares
        )
        queue_of(store).commit(store, self._context.streams, queued)
        if drafts:
            self._adopt(write, drafts[0], writer)

    def _to_append(
        self, write: Write[Any], draft: Draft, writer: Writer, others: Mapping[str, Head]
    ) -> Append:
        """What to send the store. From here on, the draft may be in the log."""
        if not draft.records:
            return Append([], self._guard(others))
        writer.complete_rows(draft)
        if draft.relies_on_binding:
            draft.rows.also(self.binder.guard(draft.state.started))
        self.unconfirmed = write, draft
        changes = draft.rows.statements() + self._guard(others)
        return Append(draft.records + draft.echo_records, changes)

    def _guard(self, others: Mapping[str, Head]) -> list[Statement]:
        """Fails a commit if the log has lost anything that its draft goes on from."""
        own = [(self._run_id, head) for head in {self.own_head, self.head}]
        definitions = DEFINITIONS_STREAM, self.binder.unrecorded(self.state.started)
        return fail_if_lost([*own, definitions, *others.items()])

    def _adopt(self, write: Write[Any], draft: Draft, writer: Writer) -> None:
        before, self.state, self.head = self.state, draft.state, draft.head
        write.is_durable = True
        for outcome in write.carried:
            outcome.is_durable = True
        self.unconfirmed = None
        if draft.records:
            self.own_head = draft.head
        writer.committed(before, draft)

    def _require_own_events(self) -> None:
        if not self._context.store.has_reached(self._run_id, self.own_head):
            self._has_lost_events = True
            self._context.streams.forget()
            raise self._events_lost()

    def _events_lost(self) -> EventsLost:
        return EventsLost(
            f"the ledger at {self._context.store.location} no longer has event "
            f"{self.own_head.version} of run {self._run_id}, as after a restore or a failover to a "
            "replica that was behind; start a new run, and close this one with: haltledger recover"
        )


_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


on_fork(before=_count_fork)
