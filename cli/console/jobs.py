"""Work that is too long for one request. Pages start it through `background.py`."""

import contextvars
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import datetime, timedelta
from typing import Any, Generic, TextIO, TypeVar

from cli.console.kept_answers import KeptAnswers
from cli.console.roles import Person
from cli.console.tokens import has_lost_token
from cli.console.unnamed_file import room_on_disk, unnamed_file
from ledger.context import LedgerContext
from ledger.errors import LedgerError
from ledger.queries.custody import count_erasures
from ledger.queries.progress import Advance

T = TypeVar("T")

MAX_RUNNING, MAX_RUNNING_EACH = 6, 2
MAX_RESULTS, MAX_RESULTS_EACH = 24, 4
# A job that nobody has asked about for this long is stopped. A result lasts as long.
MAX_UNWATCHED = timedelta(minutes=10)
# How often a job asks whether its token was revoked, and its result whether anything was erased.
CHECK_EVERY = timedelta(seconds=5)
# While a page is being made, a job works for the first time and then rests for up to the second.
WORK_SECONDS, _REST_SECONDS = 0.005, 0.1


class TooManyJobs(Exception):
    """The person, or the console, already has as many running as it may."""


class _Stopped(BaseException):
    """Not an `Exception`, so that no query takes it for a damaged run."""


class Job(Generic[T]):
    """Its work is given the job itself, for `context` and `progress`."""

    context: LedgerContext  # its own, open while it runs
    _result: T

    def __init__(self, jobs: "Jobs", person: Person, address: str, label: str, now: datetime):
        self.id, self.owner = secrets.token_hex(12), _owner(person)
        self.address, self.label = address, label
        self.started_at = self.watched_at = self._checked_at = now
        self._person = person
        self._erasures: int | None = None  # before its work began
        self.stage, self.done = "", 0
        self.looked_at = 0  # runs, while it searches the log for those that it is about
        self.total: int | None = None
        self.finished, self.stopped = threading.Event(), threading.Event()
        self._jobs, self._rested_at = jobs, time.monotonic()
        self._error: Exception | None = None
        self.file: TextIO | None = None
        self.file_name = ""
        self.is_reusable = True  # whether a visit to its address finds it
        self.is_gone = threading.Event()  # with its file
        self._cleanup = ExitStack()

    def new_file(self, name: str) -> TextIO:
        """Where the work writes a file for its owner, which lasts as long as the job."""
        self.file, self.file_name = self._cleanup.enter_context(unnamed_file()), name
        return self.file

    @contextmanager
    def progress(self, total: Callable[[], int | None], stage: str = "") -> Iterator[Advance]:
        """The `Progress` that long queries take."""
        self.stage, self.done, self.looked_at, self.total = stage, 0, 0, total()
        yield self.advance

    def advance(self, done: int) -> None:
        """Count what is done. This is also where the job stops, or gives way to a page."""
        self.done += done
        self.looked_at += not done
        if self.stopped.is_set() or self.is_unwatched(now := self.context.now()):
            raise _Stopped
        if now - self._checked_at >= CHECK_EVERY:
            self._checked_at = now
            if has_lost_token(self._person, self.context):
                raise _Stopped
        if time.monotonic() - self._rested_at > WORK_SECONDS:
            self._jobs.wait_for_pages()
            self._rested_at = time.monotonic()

    def watch(self, now: datetime) -> None:
        """Keep it running. Nothing lengthens the life of a result."""
        if not self.finished.is_set():
            self.watched_at = now

    def is_unwatched(self, now: datetime) -> bool:
        return now - self.watched_at > MAX_UNWATCHED

    def is_void(self, context: LedgerContext) -> bool:
        """Whether its result may hold what has since been erased, or its token is gone."""
        return self.finished.is_set() and (
            self._erasures not in (None, count_erasures(context.store))
            or has_lost_token(self._person, context)
        )

    def result(self) -> T:
        """What the finished work returned. What it raised is raised here."""
        if self._error is not None:
            raise self._error
        return self._result

    def run(self, open_context: Callable[[], LedgerContext], work: Callable[["Job[T]"], T]) -> None:
        try:
            with closing(open_context()) as self.context, room_on_disk():
                self._erasures = count_erasures(self.context.store)
                self._result = work(self)
                self.watched_at = self.context.now()
        except _Stopped:
            self.stopped.set()
        except Exception as error:
            self._error = error
        finally:
            vars(self).pop("context", None)  # with the streams that it has cached
            self.finished.set()
            with self._cleanup:
                self._keep_result(open_context)
                self._jobs.drop(self)
            self.is_gone.set()

    def _keep_result(self, open_context: Callable[[], LedgerContext]) -> None:
        """It may hold content, so it goes in time even if no request comes."""
        ends_at = time.monotonic() + MAX_UNWATCHED.total_seconds()
        while time.monotonic() < ends_at and not self.stopped.wait(CHECK_EVERY.total_seconds()):
            with suppress(LedgerError), closing(open_context()) as context:
                if self.is_void(context):
                    return


class Jobs:
    """One console's jobs. Each has a thread and a store, and only its owner can find it."""

    def __init__(self, open_context: Callable[[], LedgerContext]) -> None:
        self._open_context = open_context
        self.kept_answers = KeptAnswers(open_context)
        self._jobs: list[Job[Any]] = []  # the oldest first
        self._lock = threading.RLock()
        self._page_threads: set[int] = set()
        self._pages_changed = threading.Condition()

    def of(self, person: Person, now: datetime) -> list[Job[Any]]:
        """Their jobs that are running, or have a result."""
        with self._lock:
            self._drop_old(now)
            owner = _owner(person)
            return [job for job in self._jobs if job.owner == owner and not job.stopped.is_set()]

    def find_or_start(
        self, person: Person, address: str, label: str, now: datetime, work: Callable[[Job[T]], T]
    ) -> tuple[Job[T], bool]:
        """Their job for that address, and whether it is new."""
        with self._lock:
            theirs = self.of(person, now)
            for job in theirs:
                if job.address == address and job.is_reusable:
                    job.watch(now)
                    return job, False
            if _running(theirs) >= MAX_RUNNING_EACH or _running(self._jobs) >= MAX_RUNNING:
                raise TooManyJobs
            job = Job(self, person, address, label, now)
            # How its person was named goes along in a context variable.
            run, arguments = contextvars.copy_context().run, (job.run, self._open_context, work)
            threading.Thread(target=run, args=arguments, name="haltledger-job", daemon=True).start()
            self._jobs.append(job)
            return job, True

    def drop(self, job: Job[Any]) -> None:
        """Stop it, or forget its result. It counts as running until its thread has ended."""
        with self._lock:
            job.stopped.set()
            if job.finished.is_set() and job in self._jobs:
                self._jobs.remove(job)

    def _drop_old(self, now: datetime) -> None:
        kept: list[tuple[str, ...]] = []
        for job in self._jobs[::-1]:
            is_surplus = len(kept) >= MAX_RESULTS or kept.count(job.owner) >= MAX_RESULTS_EACH
            has_ended = job.finished.is_set()
            if job.stopped.is_set() or job.is_unwatched(now) or (has_ended and is_surplus):
                self.drop(job)
            elif has_ended:
                kept.append(job.owner)

    @contextmanager
    def giving_way(self) -> Iterator[None]:
        """Jobs mostly rest while this thread makes a page, as they share one interpreter."""
        self._page_threads.add(threading.get_ident())
        try:
            yield
        finally:
            self.stop_giving_way()

    def stop_giving_way(self) -> None:
        with self._pages_changed:
            self._page_threads.discard(threading.get_ident())
            self._pages_changed.notify_all()

    def wait_for_pages(self) -> None:
        with self._pages_changed:
            self._pages_changed.wait_for(lambda: not self._page_threads, _REST_SECONDS)

    def close(self) -> None:
        self.kept_answers.close()
        with self._lock:
            jobs, self._jobs = self._jobs, []
        for job in jobs:
            job.stopped.set()
        for job in jobs:
            job.is_gone.wait(1)


def _owner(person: Person) -> tuple[str, ...]:
    """A name alone is not enough: another role, or another token, may have the same."""
    return person.name, person.role, person.token_sha256 or ""


def _running(jobs: list[Job[Any]]) -> int:
    return sum(not job.finished.is_set() for job in jobs)
