"""The ids that a source's run can have. They are derived, so that a second import finds it."""

from datetime import UTC, datetime, timedelta
from hashlib import sha256

from ledger.importers.source_run import SourceRun
from ledger.log.ids import RANDOM_CHARS, TIME_CHARS, spelled
from ledger.log.json_value import to_json

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_ID_CHARS = TIME_CHARS + RANDOM_CHARS
# Without a time, an id begins with three zeros. That is January 1970, before every live run.
_UNTIMED_CHARS = _ID_CHARS - 3


def start_of(run: SourceRun) -> datetime | None:
    """From the first step alone, so that it stays the same as the file grows."""
    start = next((step.started_at or step.finished_at for step in run.steps), None)
    return start if start and start > _EPOCH else None


def stream_id(run: SourceRun, start: datetime | None, rank: int) -> str:
    """`rank` counts the different runs that have this identity and start."""
    hashed = int.from_bytes(sha256(to_json([run.format, run.identity, rank]).data).digest())
    if start is None:
        number = hashed % 32**_UNTIMED_CHARS
    else:
        start_us = (start - _EPOCH) // timedelta(microseconds=1)
        number = start_us * 32**RANDOM_CHARS + hashed % 32**RANDOM_CHARS
    return spelled(number)
