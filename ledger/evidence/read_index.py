"""Derive the entries of a seal's index from a log, which may be a bundle's."""

from collections.abc import Iterator, Mapping

from ledger.log.store import Store
from ledger.log.streams import is_run, read_streams
from projections.chain import Head
from projections.evidence.index import Entry, act_entries, run_entry


def read_entries(store: Store, heads: Mapping[str, Head]) -> Iterator[Entry]:
    """The entries of the streams in `heads`, each as it stood at its head."""
    for stream, records in read_streams(store):
        if (head := heads.get(stream)) is not None:
            sealed = (r for r in records if type(r.version) is int and r.version <= head.version)
            if is_run(stream):
                yield run_entry(stream, sealed, heads)
            else:
                yield from act_entries(sealed)
