"""The ids that a source's run can have. They are derived, so that a second import finds it."""

from datetime import datetime, timedelta
from hashlib import sha256

from ledger.importers.source_run import UNIX_EPOCH, SourceRun
from ledger.log.ids import RANDOM_CHARS, TIME_CHARS, spelled
from ledger.log.json_value import to_json

_ID_CHARS = TIME_CHARS + RANDOM_CHARS
# Without a time, an id begins with three zeros. That is January 1970, before every live run.
_UNTIMED_CHARS = _ID_CHARS - 3


def start_of(run: SourceRun) -> datetime | None:
    """From the first step alone, so that it stays the same as the file grows."""
    start = next((step.started_at or step.finished_at for step in run.steps), None)
    return start if start and start > UNIX_EPOCH else None


def stream_id(run: SourceRun, start: datetime | None, rank: int) -> str:
    """`rank` counts the different runs that have this identity and start."""
    hashed = int.from_bytes(sha256(to_json([run.format, run.identity, rank]).data).digest())
    if start is None:
        number = hashed % 32**_UNTIMED_CHARS
    else:
        start_us = (start - UNIX_EPOCH) // timedelta(microseconds=1)
        number = start_us * 32**RANDOM_CHARS + hashed % 32**RANDOM_CHARS
    return spelled(number)
