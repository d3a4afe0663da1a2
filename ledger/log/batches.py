"""Work on many runs a few at a time, so that their own writers never wait for long."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import TypeVar

T = TypeVar("T")

# Writers wait while a batch is committed, so batches are small.
BATCH_RUNS = 100


def batches(run_ids: Sequence[str]) -> Iterator[Sequence[str]]:
    return in_groups(run_ids, BATCH_RUNS)


def in_groups(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """`itertools.batched`, which Python 3.11 lacks."""
    rest = iter(items)
    while group := list(islice(rest, size)):
        yield group


@contextmanager
def pause_afterwards() -> Iterator[None]:
    """For a block that holds the write lock. SQLite's writers poll, so they need a gap."""
    locked_at = time.monotonic()
    yield
    time.sleep(min((time.monotonic() - locked_at) / 4, 1))
