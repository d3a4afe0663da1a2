"""Check a ledger against a checkpoint. It only reads, a page at a time."""

from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import cast

from ledger.evidence.files import read_checkpoint
from ledger.evidence.keys import read_public_key
from ledger.log.store import Store
from ledger.log.streams import LATEST, is_run, read_back, read_stream, read_streams
from ledger.queries.content_audit import audit_content
from ledger.queries.logged_runs import logged_runs
from ledger.queries.progress import Advance, ignore_advance
from ledger.queries.selection import RunFilter
from projections.evidence.checkpoint import Checkpoint, origin_of
from projections.evidence.events import SEALS_STREAM
from projections.evidence.seals import Breach, Comparison, Kind, Seals, compare

# Seal events are large, so they are read a few at a time.
_PAGE_SEALS = 20


@dataclass
class Extent:
    runs: int = 0
    other_streams: int = 0
    events: int = 0

    def add(self, stream: str, events: int) -> None:
        if events:
            self.runs += is_run(stream)
            self.other_streams += not is_run(stream)
            self.events += events


@dataclass
class Verification:
    """The verdict on a ledger. Time and extents are None unless its seals are the signed ones."""

    key: str  # the public key, without which a verdict could be anyone's
    findings: list[Breach] = field(default_factory=list)
    sealed_at: datetime | None = None
    sealed: Extent | None = None
    newer: Extent | None = None
    checks_all_content: bool = False  # not so where a run is of format 1

    @property
    def not_checked(self) -> list[str]:
        unsealed = "the read models" if self.checks_all_content else "content and the read models"
        return [
            "that the halts and charges follow from the rules: `audit` checks that",
            f"{unsealed}, which are not sealed",
            "that nothing was changed before it was sealed, or that this is the newest checkpoint",
        ]


def verify_ledger(
    store: Store, checkpoint: Path, key: Path, advance: Advance = ignore_advance
) -> Verification:
    """Whether the ledger still holds all that was sealed. An unusable file is a `LedgerError`."""
    signed, public = read_checkpoint(checkpoint), read_public_key(key)
    if breach := public.check(signed.note) or other_ledger(store, signed.checkpoint):
        return Verification(str(public), [breach])
    seals = Seals()
    findings = fold_to_checkpoint(store, seals, signed.checkpoint)
    seals_are_signed, sealed, newer = not findings, Extent(), Extent()
    # Even seals that are not the signed ones can name some of what was lost.
    for stream, compared in compare_streams(store, seals, advance):
        sealed.add(stream, seals.newest(stream))
        newer.add(stream, compared.newer_events)
        findings += filter(None, [compared.breach or compared.newer_breach])
    breaches, is_all = content_breaches(store, {finding.run_id for finding in findings})
    findings += breaches
    if not seals_are_signed:
        return Verification(str(public), findings)
    return Verification(str(public), findings, seals.at, sealed, newer, is_all)


def content_breaches(store: Store, damaged: Container[str | None]) -> tuple[list[Breach], bool]:
    """What is wrong with the content of undamaged runs, and whether all of it can be checked."""
    breaches, is_all = [], True
    for run in logged_runs(store, RunFilter()):
        if run.id not in damaged:
            audit = audit_content(run)
            is_all &= audit.records_inexact
            for run_id, version, kind, recorded, found in audit.findings:
                detail = f"The log has {recorded}, but {found}."
                breaches.append(Breach(cast(Kind, kind), detail, run_id, version))
    return breaches, is_all


def other_ledger(store: Store, checkpoint: Checkpoint) -> Breach | None:
    if checkpoint.origin == (origin := origin_of(store.ledger_id)):
        return None
    return Breach("wrong_ledger", f"It is of {checkpoint.origin}, and this ledger is {origin}.")


def fold_to_checkpoint(store: Store, seals: Seals, checkpoint: Checkpoint) -> list[Breach]:
    return list(
        filter(None, [fold_seals(store, seals, checkpoint.size), seals.against(checkpoint)])
    )


def fold_seals(store: Store, seals: Seals, size: int = LATEST) -> Breach | None:
    """Read seals until the tree has `size` leaves, or they end, or one of them is damaged."""
    while last := read_back(store, SEALS_STREAM, seals.end.version, LATEST, 1):
        after = seals.end.version
        # After a wide gap, the last record is what shows that there is one.
        for record in list(read_stream(store, SEALS_STREAM, after, after + _PAGE_SEALS)) or last:
            if seals.tree.size >= size:
                return None
            if breach := seals.take(record):
                return breach
    return None


def compare_streams(
    store: Store, seals: Seals, advance: Advance
) -> Iterator[tuple[str, Comparison]]:
    """Every stream that the log holds or that a seal names, but for the seals' own."""
    unseen = dict(seals.heads)
    for stream, records in read_streams(store):
        advance(1)
        if stream != SEALS_STREAM:
            yield stream, compare(stream, records, unseen.pop(stream, ()))
    for stream, heads in unseen.items():
        yield stream, compare(stream, (), heads)
