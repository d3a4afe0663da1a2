"""Check a bundle against its seal's index: that nothing which belongs in it was left out."""

from collections.abc import Iterator, Mapping, Sequence

from ledger.evidence.bundle import EntryLine
from ledger.evidence.read_index import read_entries
from ledger.evidence.unpack import BundleStore
from ledger.log.streams import is_run
from projections.chain import Head
from projections.evidence.events import IndexRoot
from projections.evidence.index import Period, entry_leaf, ledger_wide_digest
from projections.evidence.seals import Breach


def index_breaches(
    store: BundleStore, index: IndexRoot, heads: Mapping[str, Head]
) -> Iterator[Breach]:
    """`index` and `heads` are those whose proofs hold."""
    lines, period, root = store.entries, store.header.period, bytes.fromhex(index.root)
    if not all(line.proves(entry_leaf(line.at, line.digest), index.size, root) for line in lines):
        yield Breach("bad_proof", "An entry of the bundle's index is not the sealed one.")
        return
    if ledger_wide_digest(heads) != index.admin:
        yield Breach("incomplete", "Sealed changes of limits or reconciliations are missing.")
    listed, held = {(line.at, line.digest) for line in lines}, set()
    for at, digest, stream, _ in read_entries(store, heads):
        if not is_run(stream):
            held.add((at, digest))
        elif store.streams[stream].selected:
            held.add((at, digest))
            if (at, digest) not in listed:
                detail = "Some of its sealed events, reviews, holds or erasures may be missing."
                yield Breach("incomplete", detail, stream)
            elif period and not period.holds(at):
                detail = "It did not start in the period that the bundle states."
                yield Breach("wrong_period", detail, stream)
    if period is None:
        return
    if not _encloses(lines, period, index.size):
        yield Breach("incomplete", "The bundle's index does not cover the period that it states.")
    for line in lines:
        if period.holds(line.at) and (line.at, line.digest) not in held:
            detail = (
                f"The seal has a run or an act of {line.at or 'no date'} that the bundle lacks."
            )
            yield Breach("incomplete", detail)


def _encloses(lines: Sequence[EntryLine], period: Period, size: int) -> bool:
    """Whether the entries have no gap, and reach past each end of the period or of the index."""
    if not lines:
        return size == 0
    first, last = lines[0], lines[-1]
    return (
        all(line.leaf == place for place, line in enumerate(lines, first.leaf))
        and (first.leaf == 0 or period.is_after(first.at))
        and (last.leaf == size - 1 or period.is_before(last.at))
    )
