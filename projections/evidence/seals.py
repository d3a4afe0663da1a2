"""Fold the seal events into a tree, and compare a stream with what was sealed of it.

A stream is compared with every head that was ever sealed for it, not just the last. Otherwise a
forged seal of a rewritten run would hide the true one before it.
"""

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Literal, NamedTuple

from projections.chain import Head, Record, UnreadableEvent, decode, link_hash
from projections.evidence.checkpoint import Checkpoint
from projections.evidence.events import SEALS_STREAM, IndexRoot, SealAdded, head_leaf, time_leaf
from projections.evidence.merkle import Tree

Kind = Literal[
    "wrong_key",
    "bad_signature",
    "wrong_ledger",
    "seals_missing",
    "seals_rewritten",
    "removed",
    "cut_tail",
    "missing_event",
    "edited",
    "rewritten",
    "no_checkpoint",
    "bad_proof",
    "altered_content",
    "altered_bundle",
    "incomplete",
    "wrong_period",
    "removed_content",
    "wrong_secret",
    "not_erased",
]


class Breach(NamedTuple):
    """A finding against the evidence. One about the checkpoint itself names no stream."""

    kind: Kind
    detail: str
    run_id: str | None = None  # or the id of another stream, as in the audit's findings
    version: int | None = None


class SealedHead(NamedTuple):
    version: int
    hash: str
    leaf: int


class Seals:
    """The tree that the seals so far make, and every head in it."""

    def __init__(self) -> None:
        self.tree = Tree()
        self.heads: dict[str, list[SealedHead]] = {}
        self.end = Head()  # of the stream of seals
        self.at: datetime | None = None
        self.index: IndexRoot | None = None

    def take(self, record: Record) -> Breach | None:
        """Fold the next record, unless it is damaged."""
        if breach := broken_link(self.end, record):
            return breach
        try:
            event = decode(record)
        except UnreadableEvent as error:
            detail = f"It cannot be read: {error}. If a later release wrote it, upgrade haltledger."
            return Breach("edited", detail, *record[:2])
        if not isinstance(event, SealAdded):
            return Breach("edited", f"{event.type} is no seal.", *record[:2])
        for stream, version, hash_ in event.heads:
            self.heads.setdefault(stream, []).append(SealedHead(version, hash_, self.tree.size))
            self.tree.append(head_leaf(stream, version, hash_))
        self.tree.append(time_leaf(event.at, event.index))
        self.end, self.at, self.index = record.head, event.at, event.index
        return None

    def newest(self, stream: str) -> int:
        return max((head.version for head in self.heads.get(stream, ())), default=0)

    def newest_heads(self) -> dict[str, Head]:
        return {stream: Head(*max(heads)[:2]) for stream, heads in self.heads.items()}

    def against(self, checkpoint: Checkpoint) -> Breach | None:
        """How the seals differ from a signed checkpoint, if they do.

        Ask once the fold has reached the checkpoint's size, or can go no further.
        """
        if self.tree.size < checkpoint.size:
            last = f"end at {self.at:%Y-%m-%d %H:%M:%S} UTC" if self.at else "are all gone"
            detail = (
                f"The ledger's seals {last}. They hold {self.tree.size:,} of the "
                f"{checkpoint.size:,} entries that were signed. An older backup was restored, or "
                "seals were removed or damaged; what the lost entries covered cannot be named."
            )
            return Breach("seals_missing", detail, SEALS_STREAM)
        if (self.tree.size, self.tree.root()) != checkpoint[1:]:
            detail = (
                "The ledger's seals do not give the root that was signed. They were rewritten, or "
                "an older backup was restored and sealed again, so any run may have changed."
            )
            return Breach("seals_rewritten", detail, SEALS_STREAM)
        return None


class Comparison(NamedTuple):
    """How a stream compares with what was sealed of it."""

    end: Head  # as far as the chain holds
    newer_events: int  # beyond the last sealed head
    breach: Breach | None  # in what was sealed
    newer_breach: Breach | None


def compare(stream: str, records: Iterable[Record], sealed: Sequence[SealedHead]) -> Comparison:
    """Recompute the whole chain, and report the first place where it fails."""
    due = sorted(sealed, reverse=True)
    reach = due[0].version if due else 0
    end, agreed, newer, breach = Head(), 0, 0, None
    for record in records:
        newer += type(record.version) is not int or record.version > reach
        if breach := breach or broken_link(end, record):
            continue
        end = record.head
        while due and due[-1].version == end.version and not breach:
            if due[-1].hash == end.hash:
                agreed = due.pop().version
            else:
                detail = (
                    f"Among {_events(agreed + 1, end.version)}, something was changed and hashed "
                    "again: the chain is whole, but it is not the one that was sealed."
                )
                breach = Breach("rewritten", detail, stream, end.version)
    if not due:
        return Comparison(end, newer, None, breach)
    if breach is None:
        lost = f"The seal covers {_events(end.version + 1, reach)}, now gone"
        breach = (
            Breach("cut_tail", f"{lost} from its end.", stream, end.version + 1)
            if end.version
            else Breach("removed", f"{lost}: nothing of it is left.", stream)
        )
    return Comparison(end, newer, breach, None)


def broken_link(end: Head, record: Record) -> Breach | None:
    place = str(record.stream), end.version + 1
    if record.version != end.version + 1:
        return Breach("missing_event", "This event was removed or moved.", *place)
    if type(record.stream) is not str or record.hash != link_hash(end.hash, *record[:4]):
        return Breach("edited", "This event no longer matches its hash.", *place)
    return None


def _events(first: int, last: int) -> str:
    return f"event {first}" if first == last else f"events {first} to {last}"
