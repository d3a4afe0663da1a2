"""The index of a seal: every run and every act in the order of their times, as a Merkle tree.

Entries that stand side by side in it have nothing between them. So a stretch of entries, with the
one before it and the one after, proves a period whole. An entry shows only a time and a digest.
"""

from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from hashlib import sha256
from typing import NamedTuple

from pydantic import AwareDatetime

from projections.chain import Head, Record, UnreadableEvent, decode
from projections.custody import custody_stream, is_custody
from projections.events import RunStarted
from projections.evidence.events import SEALS_STREAM, IndexRoot, head_leaf, leaf_time
from projections.evidence.merkle import Tree
from projections.imported import ImportedRun
from projections.shared.events import BreakerClosed, BreakerOpened
from projections.values import Value

NO_TIME = ""  # of an import whose source gives none. It sorts first.
_BREAKER_ACTS = (BreakerOpened.type, BreakerClosed.type)


class Period(Value):
    """With neither end, it is the whole ledger."""

    since: AwareDatetime | None = None
    until: AwareDatetime | None = None  # exclusive

    def is_after(self, at: str) -> bool:
        if at == NO_TIME:
            return bool(self.since or self.until)
        return self.since is not None and datetime.fromisoformat(at) < self.since

    def is_before(self, at: str) -> bool:
        return bool(self.until and at != NO_TIME and datetime.fromisoformat(at) >= self.until)

    def holds(self, at: str) -> bool:
        return not self.is_after(at) and not self.is_before(at)


class Entry(NamedTuple):
    at: str
    digest: str
    stream: str  # this and the version are not in the leaf
    version: int


def entry_leaf(at: str, digest: str) -> bytes:
    return f"entry\n{at}\n{digest}".encode()


def is_ledger_wide(stream: str) -> bool:
    """Whether every bundle carries this stream, as it does the definitions of limits."""
    return str(stream).startswith("admin:") and stream != SEALS_STREAM


def run_entry(run_id: str, records: Iterable[Record], heads: Mapping[str, Head]) -> Entry:
    """A run's entry, which fixes its custody too. `records` end at the run's head."""
    both = (run_id, custody_stream(run_id))
    digest = _digest(head_leaf(stream, *heads.get(stream, Head())) for stream in both)
    return Entry(_start_of(iter(records)), digest, run_id, heads[run_id].version)


def act_entries(records: Iterable[Record]) -> Iterator[Entry]:
    """An entry for each event of custody, and each opening or closing of the breaker."""
    for record in records:
        if is_custody(record.stream) or record.type in _BREAKER_ACTS:
            try:
                event = decode(record)
                at = leaf_time(getattr(event, "operated_at", None) or event.at)
            except (UnreadableEvent, OverflowError):
                at = NO_TIME
            yield Entry(at, _digest([head_leaf(record.stream, *record.head)]), *record[:2])


def ledger_wide_digest(heads: Mapping[str, Head]) -> str:
    streams = sorted(filter(is_ledger_wide, heads))
    return _digest(head_leaf(stream, *heads[stream]) for stream in streams)


class Index:
    """The entries in order, and their tree."""

    def __init__(self, entries: Iterable[Entry], heads: Mapping[str, Head]) -> None:
        self.entries, self.tree = sorted(entries), Tree()
        for entry in self.entries:
            self.tree.append(entry_leaf(entry.at, entry.digest))
        self.root = IndexRoot(
            size=self.tree.size, root=self.tree.root().hex(), admin=ledger_wide_digest(heads)
        )

    def places_around(self, period: Period) -> range:
        """The places of a period's entries, and of one more on each side."""
        first = sum(period.is_after(entry.at) for entry in self.entries)
        stop = sum(not period.is_before(entry.at) for entry in self.entries)
        return range(max(first - 1, 0), min(stop + 1, len(self.entries)))


def _start_of(records: Iterator[Record]) -> str:
    try:
        first = next(map(decode, records), None)
        if not isinstance(first, RunStarted):
            return NO_TIME
        if first.source is None:
            return leaf_time(first.at)
        at = ImportedRun.of([first, *map(decode, records)]).totals(first.source).started_at
        return leaf_time(at) if at else NO_TIME
    except (UnreadableEvent, OverflowError):
        return NO_TIME


def _digest(leaves: Iterable[bytes]) -> str:
    return sha256(b"\n".join(leaves)).hexdigest()
