"""Spread a reading of the whole log over processes, and keep the order of its results.

A worker is a new interpreter and never a fork, so the caller may have threads and open ledgers.
"""

import gc
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from itertools import cycle
from typing import IO, Any, TypeVar, cast

from ledger.errors import LedgerError
from ledger.log.connect import Database, open_store
from ledger.log.store import Store

P = TypeVar("P")
T = TypeVar("T")

_MOST_WORKERS = 8
# More than a batch holds at once. By default each batch is searched many times for no garbage.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000
_PROGRAM = f"from {__name__} import serve; serve()"


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_WORKERS)


def in_workers(
    db: Database, job: Callable[[Store], Callable[[P], Iterable[T]]], parts: Sequence[P]
) -> Generator[T, None, None]:
    """All that `job(store)(part)` yields, part after part. Closing this ends the workers.

    They take the parts in turn, and one that is ahead waits once its pipe is full.
    """
    count = min(usable_cores(), len(parts))
    with ExitStack() as stack:
        workers = [_start(stack) for _ in range(count)]
        try:
            for place, worker in enumerate(workers):
                with cast(IO[bytes], worker.stdin) as orders:
                    pickle.dump((db, job, parts[place::count]), orders)
            for _, worker in zip(parts, cycle(workers)):
                while (result := pickle.load(cast(IO[bytes], worker.stdout))) is not None:
                    if isinstance(result, LedgerError):
                        raise result
                    yield result
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise LedgerError(
                "a worker process ended before its part of the ledger was read; check that the "
                "machine has memory to spare, and try again"
            ) from None


def _start(stack: ExitStack) -> subprocess.Popen[bytes]:
    # With -P and our own path it imports what we did, and no ledger.py from the current folder.
    worker = subprocess.Popen(
        [sys.executable, "-P", "-c", _PROGRAM],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        start_new_session=True,  # Ctrl-C reaches only us, and we end it
    )
    stack.enter_context(worker)
    stack.callback(worker.kill)
    return worker


def serve() -> None:
    """A worker's whole life. It also ends when it finds that its parent has gone."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    with suppress(EOFError, BrokenPipeError), open(os.dup(1), "wb") as results:
        for result in _results(*pickle.load(sys.stdin.buffer)):
            pickle.dump(result, results)
            results.flush()


def _results(db: Database, job: Any, parts: Sequence[object]) -> Iterator[object]:
    try:
        with closing(open_store(db, "read", pool_size=1)) as store:
            work = job(store)
            for part in parts:
                yield from work(part)
                yield None
    except LedgerError as error:
        yield LedgerError(str(error))
