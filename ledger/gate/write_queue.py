"""Where a process's writes wait for their streams, and are committed in groups.

The first in line locks the streams, reads what is new in them, drafts every waiting write that
shares them, and commits them all. That takes two round trips, however many they are. A group only
saves time: if it fails, each of its writes is tried again, in the end alone.
"""

import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import copy_context
from functools import partial
from typing import Literal, NamedTuple

from ledger.forks import on_fork
from ledger.gate.draft import NeedsLock
from ledger.gate.shared_streams import KnownStreams, SharedStreams, still_waiting
from ledger.log.deadline import seconds_to_wait, within
from ledger.log.store import Append, Store
from ledger.log.stream_cache import StreamReader
from ledger.log.streams import records_from
from projections.chain import Head, Record

_MOST_IN_A_GROUP, _MOST_CONTENDED = 32, 4_096
# A stream is written without being read again once so many reads in a row have found nothing new.
_QUIET_READS = 4


# What a write does together with others. One that shares only the commit waits for its own locks.
Shares = Literal["locks", "commit", "nothing"]


class GroupFailed(Exception):
    """Any of its writes may be the cause, so each `shares` less at its next try."""

    def __init__(self, shares: Shares) -> None:
        self.shares = shares


class QueuedWrite(NamedTuple):
    """What the queue needs to know of a write."""

    run_id: str
    head: Head  # of the run, as its writer knows it
    ancestors: frozenset[str]
    shared: frozenset[str]  # its ancestors, budgets and breaker
    # Takes the run's records from `head` on, or None if unread. It may run on another thread.
    draft: Callable[[list[Record] | None, SharedStreams], Append | None]
    must_read_run: bool
    shares: Shares


class _Member:
    """A write, and the thread that waits for it."""

    def __init__(self, write: QueuedWrite, wait_seconds: float) -> None:
        self.gives_up_at = time.monotonic() + wait_seconds
        self.write, self.streams = write, write.shared | {write.run_id}
        self.variables = copy_context()
        self.leads: _Group | None = None
        self.error: Exception | None = None
        self.drafting, self.has_left = threading.Lock(), False
        self.woken = threading.Lock()
        self.woken.acquire()


class _Group:
    def __init__(self, first: _Member) -> None:
        self.members, self.streams = [first], set(first.streams)
        self.has_locks = self.is_committed = False

    def may_add(self, other: _Member) -> bool:
        """A run's own events and its sub-runs' would need one state, so they go separately."""
        write, first = other.write, self.members[0].write
        allowed = ("locks", "commit") if self.has_locks else ("locks",)
        return (
            len(self.members) < _MOST_IN_A_GROUP
            and write.shares in allowed
            and first.shares in allowed
            and not self.streams.isdisjoint(write.shared)
            and write.run_id not in self.streams
            and not any(member.write.run_id in write.ancestors for member in self.members)
        )

    def failure(self) -> GroupFailed:
        return GroupFailed("nothing" if self.has_locks else "commit")

    def add(self, member: _Member) -> None:
        self.members.append(member)
        self.streams |= member.streams


class WriteQueue:
    """Gives each stream to one thread of this process at a time, in the order of asking."""

    def __init__(self) -> None:
        self._guard = threading.Lock()
        self._taken: set[str] = set()
        self._waiting: list[_Member] = []
        # Streams that another process adds to, each with the quiet reads that it still needs.
        self._contended: dict[str, int] = {}

    @contextmanager
    def without_waiting(self) -> Iterator[Callable[[str], None]]:
        """Gives a way to take a stream, which raises `NeedsLock` if a conflict is likely."""
        mine: list[str] = []

        def take(stream: str) -> None:
            with self._guard:
                if stream in self._taken or stream in self._contended:
                    raise NeedsLock
                if any(stream in member.streams for member in self._waiting):
                    raise NeedsLock
                mine.append(stream)
                self._taken.add(stream)

        try:
            yield take
        finally:
            if mine:
                with self._guard:
                    self._taken.difference_update(mine)
                    self._form_groups()

    def commit(self, store: Store, reader: StreamReader, write: QueuedWrite) -> None:
        """Return once the write's draft, if it made one, is durable."""
        wait_seconds = seconds_to_wait(store.timeout_seconds)
        member = _Member(write, wait_seconds)
        try:
            with self._guard:
                self._waiting.append(member)
                self._form_groups()
            if not member.woken.acquire(timeout=wait_seconds):
                raise still_waiting(store)
            if member.leads is not None:
                self._lead(store, reader, member.leads)
        finally:
            self._leave(member)
        if member.error is not None:
            raise member.error

    def _form_groups(self) -> None:
        blocked = set(self._taken)

        def is_free(member: _Member) -> bool:
            return blocked.isdisjoint(member.streams)

        for first in list(self._waiting):
            if is_free(first):
                first.leads = group = _Group(first)
                self._waiting.remove(first)
                self._fill(group, is_free)
                self._taken |= group.streams
                blocked |= group.streams
                first.woken.release()
            blocked |= first.streams  # so that no later write gets ahead of it for ever

    def _fill(self, group: _Group, is_ready: Callable[[_Member], bool]) -> None:
        for other in list(self._waiting):
            if group.may_add(other) and is_ready(other):
                self._waiting.remove(other)
                group.add(other)

    def _leave(self, member: _Member) -> None:
        """A write that is given up after its draft was made is as one whose answer was lost."""
        try:
            member.has_left = True
            with member.drafting:
                pass
        finally:
            with self._guard:
                if member in self._waiting:
                    self._waiting.remove(member)
                if (group := member.leads) is not None:
                    member.leads = None
                    self._taken -= group.streams
                    for other in group.members[1:]:
                        if not group.is_committed:
                            other.error = group.failure()
                        other.woken.release()
                self._form_groups()

    def _lead(self, store: Store, reader: StreamReader, group: _Group) -> None:
        known, writes = KnownStreams(reader), [member.write for member in group.members]
        queries = {write.run_id: records_from(store, write.run_id, write.head) for write in writes}
        for write in writes:
            queries |= known.queries(store, write.shared - queries.keys(), write.ancestors)
        try:
            store.read_then_append(
                list(group.streams), queries, partial(self._draft_all, group, known)
            )
        except Exception:
            if len(group.members) == 1:
                raise
            raise group.failure() from None
        group.is_committed = True
        known.remember()

    def _draft_all(
        self, group: _Group, known: KnownStreams, found: dict[str, list[Record]]
    ) -> Iterator[Append]:
        group.has_locks = True
        known.catch_up(found)
        heads = known.asked_from | {each.write.run_id: each.write.head for each in group.members}
        self._note_other_writers(
            {
                stream: any(record.version > head.version for record in found[stream])
                for stream, head in heads.items()
            }
        )
        for member in self._with_latecomers(group):
            write, records = member.write, found.get(member.write.run_id)
            shared_streams = SharedStreams(known, write.ancestors, is_locked=records is not None)
            # Its thread cannot leave during the draft, so the draft's reads keep to its deadline.
            with member.drafting, within(member.gives_up_at - time.monotonic()):
                try:
                    if member.has_left:
                        continue
                    append = member.variables.run(write.draft, records, shared_streams)
                except Exception as error:
                    member.error = error
                    continue
            if append is not None:
                yield append
                known.add(shared_streams)

    def _note_other_writers(self, has_news: dict[str, bool]) -> None:
        with self._guard:
            if len(self._contended) > _MOST_CONTENDED:
                self._contended.clear()
            for stream, is_new in has_news.items():
                reads_left = self._contended.pop(stream, 1) - 1
                if is_new or reads_left:
                    self._contended[stream] = _QUIET_READS if is_new else reads_left

    def _with_latecomers(self, group: _Group) -> Iterator[_Member]:
        """Its members, and then those who came while it waited and need no other lock."""

        def is_ready(other: _Member) -> bool:
            run_id = other.write.run_id
            is_own = run_id not in self._taken and run_id not in self._contended
            return is_own and other.write.shared <= group.streams and not other.write.must_read_run

        yield from (early := list(group.members))
        with self._guard:
            self._fill(group, is_ready)
            self._taken |= group.streams
        yield from group.members[len(early) :]


_queues: weakref.WeakKeyDictionary[Store, WriteQueue] = weakref.WeakKeyDictionary()


def queue_of(store: Store) -> WriteQueue:
    return _queues.get(store) or _queues.setdefault(store, WriteQueue())


on_fork(after_in_child=_queues.clear)
