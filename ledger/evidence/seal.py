"""Add the heads that changed to the tree, and sign its root.

No lock is held. The log is read in pages, and each seal event is a short append of its own, so a
sealer that loses a race folds the winner's events and adds only what is still missing.
"""

from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from ledger.errors import LedgerError
from ledger.evidence.files import has_bytes, read_checkpoint, replacing
from ledger.evidence.keys import PrivateKey
from ledger.evidence.read_index import read_entries
from ledger.evidence.verify_ledger import (
    Extent,
    compare_streams,
    fold_seals,
    fold_to_checkpoint,
    other_ledger,
)
from ledger.log.migration import migrate
from ledger.log.schema import FORMAT_VERSION
from ledger.log.statements import fail_if_lost
from ledger.log.store import Store, VersionTaken
from ledger.queries.progress import Advance, ignore_advance
from projections.chain import Head, encode
from projections.evidence.checkpoint import Checkpoint, origin_of
from projections.evidence.events import MAX_HEADS_PER_EVENT, SEALS_STREAM, SealAdded
from projections.evidence.index import Index
from projections.evidence.seals import Breach, Seals

_Heads = list[tuple[str, int, str]]


class Sealing(NamedTuple):
    sealed_at: datetime | None
    added: Extent
    sealed: Extent


class Contradiction(Exception):
    """The log is not what was sealed before, so nothing may be built on it."""

    def __init__(self, findings: list[Breach]) -> None:
        self.findings = findings


def seal(
    store: Store,
    key: PrivateKey,
    out: Path,
    now: Callable[[], datetime],
    advance: Advance = ignore_advance,
) -> Sealing:
    """Seal what is new, and write the signed checkpoint. Damage raises `Contradiction`."""
    seals, added, sealed = Seals(), Extent(), Extent()
    # The checkpoint that is about to be replaced may be the only evidence of a rewrite.
    earlier = _checkpoint_at(out, store)
    with replacing(out, 0o644) as file:
        if earlier is not None and (findings := fold_to_checkpoint(store, seals, earlier)):
            raise Contradiction(findings)
        _catch_up(store, seals)
        changed = _changed_heads(store, seals, advance)
        for start in range(0, len(changed) or 1, MAX_HEADS_PER_EVENT):
            stop = start + MAX_HEADS_PER_EVENT
            _append(store, seals, changed[start:stop], now, added, is_last=stop >= len(changed))
        _catch_up_on_rivals(store, seals, out)
        checkpoint = Checkpoint(origin_of(store.ledger_id), seals.tree.size, seals.tree.root())
        file.write(str(key.sign(str(checkpoint))))
    for stream in seals.heads:
        sealed.add(stream, seals.newest(stream))
    return Sealing(seals.at, added, sealed)


def _checkpoint_at(out: Path, store: Store) -> Checkpoint | None:
    if not has_bytes(out):
        return None
    fix = "it was left as it is, so give --out another name"
    checkpoint = read_checkpoint(out, fix).checkpoint
    if other_ledger(store, checkpoint):
        raise LedgerError(f"{out} is the checkpoint of another ledger; {fix}")
    return checkpoint


def _catch_up(store: Store, seals: Seals) -> None:
    if breach := fold_seals(store, seals):
        raise Contradiction([breach])


def _catch_up_on_rivals(store: Store, seals: Seals, out: Path) -> None:
    """Take in what another sealer wrote to the same file meanwhile, so it does not go back."""
    rival = _checkpoint_at(out, store)
    is_ahead = rival is not None and rival.size > seals.tree.size
    if rival and is_ahead and (findings := fold_to_checkpoint(store, seals, rival)):
        raise Contradiction(findings)


def _changed_heads(store: Store, seals: Seals, advance: Advance) -> _Heads:
    changed: _Heads = []
    findings = []
    for stream, compared in compare_streams(store, seals, advance):
        if breach := compared.breach or compared.newer_breach:
            findings.append(breach)
        elif compared.newer_events:
            changed.append((stream, *compared.end))
    if findings:
        raise Contradiction(findings)
    return changed


def _append(
    store: Store,
    seals: Seals,
    heads: _Heads,
    now: Callable[[], datetime],
    added: Extent,
    *,
    is_last: bool,
) -> None:
    while True:
        heads = [head for head in heads if head[1] > seals.newest(head[0])]
        # An index alone is no reason to migrate a ledger, which may be a read-only copy.
        needs_index = is_last and seals.index is None and store.format == FORMAT_VERSION
        if not heads and seals.tree.size and not needs_index:
            return
        migrate(store)
        index = None
        if is_last:
            newest = seals.newest_heads() | {head[0]: Head(*head[1:]) for head in heads}
            index = Index(read_entries(store, newest), newest).root
        event = SealAdded(at=now(), heads=tuple(heads), index=index)
        record = encode(SEALS_STREAM, seals.end, event)
        try:
            store.append([record], fail_if_lost([(SEALS_STREAM, seals.end)]))
        except VersionTaken:
            # Unless it is our own commit, whose answer was lost.
            if not store.holds(record):
                _catch_up(store, seals)
                if seals.end.version < record.version:
                    raise  # it was no race
                continue
        for stream, version, _ in heads:
            added.add(stream, version - seals.newest(stream))
        seals.take(record)
        return
