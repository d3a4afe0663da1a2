"""How an event becomes a stored record, and how records form a hash chain.

    hash = SHA-256(previous hash, stream, version, type, stored bytes)

The five parts are joined by newlines, with the previous hash in hex (64 zeros before version 1) and
the version in decimal. Only the last part could hold a newline, so the join is unambiguous.
"""

from hashlib import sha256
from typing import NamedTuple

from pydantic import ValidationError

from projections.access import ACCESS_EVENT_TYPES
from projections.custody import CUSTODY_EVENT_TYPES
from projections.events import EVENT_TYPES, Event
from projections.evidence.events import SEAL_EVENT_TYPES
from projections.reconciliation.events import RECONCILIATION_EVENT_TYPES
from projections.shared.events import SHARED_EVENT_TYPES

ALL_EVENT_TYPES = EVENT_TYPES | SHARED_EVENT_TYPES | CUSTODY_EVENT_TYPES | SEAL_EVENT_TYPES
ALL_EVENT_TYPES |= RECONCILIATION_EVENT_TYPES | ACCESS_EVENT_TYPES


class UnreadableEvent(ValueError):
    """A record that this release cannot turn into an event."""


class MalformedEvent(UnreadableEvent):
    """A record that no release, however new, would have written."""


# What a later release's event can look like: it has more fields, or more values for one.
_SIGNS_OF_A_LATER_FORMAT = {"extra_forbidden", "literal_error", "union_tag_invalid", "value_error"}


class Head(NamedTuple):
    """The end of a stream."""

    version: int = 0
    hash: str = "0" * 64


class Record(NamedTuple):
    """One row of the table `events`."""

    stream: str
    version: int
    type: str
    data: bytes
    hash: str

    @property
    def head(self) -> Head:
        return Head(self.version, self.hash)

    def follows(self, head: Head) -> bool:
        return self.version == head.version + 1 and self.hash == link_hash(head.hash, *self[:4])


def link_hash(previous_hash: str, stream: str, version: int, type_: str, data: bytes) -> str:
    return sha256(f"{previous_hash}\n{stream}\n{version}\n{type_}\n".encode() + data).hexdigest()


def encode(stream: str, head: Head, event: Event) -> Record:
    """Make the record that follows `head`."""
    data = event.__pydantic_serializer__.to_json(event, exclude_defaults=True)
    version = head.version + 1
    return Record(
        stream, version, event.type, data, link_hash(head.hash, stream, version, event.type, data)
    )


def decode(record: Record) -> Event:
    kind = ALL_EVENT_TYPES.get(record.type)
    if kind is None:
        raise UnreadableEvent(f"its type {record.type!r} is unknown")
    try:
        event: Event = kind.__pydantic_validator__.validate_json(record.data)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "its bytes"
        maybe_later = any(each["type"] in _SIGNS_OF_A_LATER_FORMAT for each in error.errors())
        problem = UnreadableEvent if maybe_later else MalformedEvent
        raise problem(f"it is no valid {record.type} ({where}: {first['msg']})") from None
    return event
