"""Answers that read every run. They are worked out in the background, and kept for a while.

Everybody shares them, so they must hold no content.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, Generic, NamedTuple, TypeVar

from ledger.context import LedgerContext

T = TypeVar("T")

MAX_ANSWERS = 16
MAX_AGE = timedelta(minutes=5)
_LEAST_AGE_TO_RENEW = timedelta(seconds=3)
_AGE_TO_RENEW_IN_DURATIONS = 10  # so an open page keeps the database busy a tenth of the time
_THREADS = 3
_QUICK = timedelta(milliseconds=250)


class Answer(NamedTuple, Generic[T]):
    value: T
    began_at: datetime
    ended_at: datetime


@dataclass
class _Entry:
    answer: Answer[Any] | None = None
    renewal: Future[Answer[Any]] | None = None


class KeptAnswers:
    def __init__(self, open_context: Callable[[], LedgerContext]) -> None:
        self._open_context = open_context
        self._workers = ThreadPoolExecutor(_THREADS, "haltledger-answers")
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._lock = threading.Lock()

    def get(
        self, question: Hashable, now: datetime, work: Callable[[LedgerContext], T]
    ) -> Answer[T] | None:
        """The last answer, at once, or None until there is one. What `work` raised is raised."""
        with self._lock:
            entry = self._entry(question)
            if (renewal := entry.renewal) and renewal.done():
                entry.answer = entry.renewal = None
                entry.answer = renewal.result()
            if entry.answer and now - entry.answer.ended_at > MAX_AGE:
                entry.answer = None
            if entry.renewal is None and _is_due(entry.answer, now):
                entry.renewal = self._workers.submit(self._work_out, work)
            return entry.answer

    def get_or_wait(
        self, question: Hashable, now: datetime, work: Callable[[LedgerContext], T], seconds: float
    ) -> Answer[T] | None:
        """As `get`, but wait for a first answer, and for a new one if the last came quickly."""
        answer = self.get(question, now, work)
        if answer is not None and answer.ended_at - answer.began_at > _QUICK:
            return answer
        with self._lock:
            entry = self._entry(question)
            renewal = entry.renewal = entry.renewal or self._workers.submit(self._work_out, work)
        wait([renewal], seconds)
        return self.get(question, now, work)

    def close(self) -> None:
        self._workers.shutdown(cancel_futures=True)

    def _entry(self, question: Hashable) -> _Entry:
        entry = self._entries.setdefault(question, _Entry())
        self._entries.move_to_end(question)
        if len(self._entries) > MAX_ANSWERS:
            _, dropped = self._entries.popitem(last=False)
            if dropped.renewal:
                dropped.renewal.cancel()
        return entry

    def _work_out(self, work: Callable[[LedgerContext], T]) -> Answer[T]:
        with closing(self._open_context()) as context:
            began_at = context.now()
            return Answer(work(context), began_at, context.now())


def _is_due(answer: Answer[Any] | None, now: datetime) -> bool:
    if answer is None:
        return True
    rest = (answer.ended_at - answer.began_at) * _AGE_TO_RENEW_IN_DURATIONS
    return now - answer.began_at >= min(max(_LEAST_AGE_TO_RENEW, rest), MAX_AGE / 2)
