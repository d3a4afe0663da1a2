"""The event that adds leaves to the tree, and the bytes of each leaf."""

from datetime import UTC, datetime
from typing import Annotated

from pydantic import AfterValidator, AwareDatetime, Field

from projections.events import Event, Version
from projections.values import MAX_TOTAL, Value

SEALS_STREAM = "admin:seals"
MAX_HEADS_PER_EVENT = 1_000


def _in_utc(at: datetime) -> datetime:
    if at.utcoffset():
        raise ValueError("a seal's time is in UTC")
    return at


SealTime = Annotated[AwareDatetime, AfterValidator(_in_utc)]
Position = Annotated[int, Field(ge=1, lt=MAX_TOTAL)]
Hex = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class IndexRoot(Value):
    """What a seal fixes of the whole ledger, so that a bundle can prove that it lacks nothing."""

    size: Version
    root: Hex
    admin: Hex  # the digest of the ledger-wide streams' heads


class SealAdded(Event):
    """Adds a leaf for each head, and then one for its own time."""

    type = "seal.added"
    at: SealTime
    heads: tuple[tuple[str, Position, str], ...] = ()  # stream, version, hash
    index: IndexRoot | None = None  # in the last event of each sealing


SEAL_EVENT_TYPES: dict[str, type[Event]] = {SealAdded.type: SealAdded}


def head_leaf(stream: str, version: int, hash_: str) -> bytes:
    # The stream is last, because only it could hold a newline.
    return f"head\n{version}\n{hash_}\n{stream}".encode()


def time_leaf(at: datetime, index: IndexRoot | None = None) -> bytes:
    of_index = f"\n{index.size}\n{index.root}\n{index.admin}" if index else ""
    return f"time\n{leaf_time(at)}{of_index}".encode()


def leaf_time(at: datetime) -> str:
    """Always of one length, so that these texts sort as their times do."""
    return at.astimezone(UTC).isoformat(timespec="microseconds")
