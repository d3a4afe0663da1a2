"""Work on many runs a few at a time, so that their own writers never wait for long."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

# Writers wait while a batch is committed, so batches are small.
BATCH_RUNS = 100


def batches(run_ids: Sequence[str]) -> Iterator[Sequence[str]]:
    return (run_ids[start : start + BATCH_RUNS] for start in range(0, len(run_ids), BATCH_RUNS))


@contextmanager
def pause_afterwards() -> Iterator[None]:
    """For a block that holds the write lock. SQLite's writers poll, so they need a gap."""
    locked_at = time.monotonic()
    yield
    time.sleep(min((time.monotonic() - locked_at) / 4, 1))
