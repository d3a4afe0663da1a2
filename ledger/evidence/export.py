"""Write runs, their proofs and whatever their audit reads into one file."""

import json
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import nullcontext
from datetime import UTC
from itertools import chain
from math import ceil
from pathlib import Path
from typing import NamedTuple, TextIO

from ledger.errors import LedgerError
from ledger.evidence import bundle
from ledger.evidence.content_check import named_content
from ledger.evidence.files import SignedCheckpoint, has_bytes, reading, replacing
from ledger.evidence.reach import ReachReader
from ledger.evidence.read_index import read_entries
from ledger.evidence.seal import Contradiction
from ledger.evidence.verify_bundle import BundleCheck, verify_bundle
from ledger.evidence.verify_ledger import compare_streams, fold_to_checkpoint, other_ledger
from ledger.log.digests import read_secret
from ledger.log.store import Store
from ledger.log.streams import LATEST, is_run, read_back, read_stream
from ledger.queries.audit import audit_records
from ledger.queries.logged_runs import logged_run_ids
from ledger.queries.progress import Advance, Progress, ignore_advance, no_progress
from ledger.queries.run_ids import streams_under
from ledger.queries.selection import RunFilter
from projections.custody import CUSTODY_PREFIX, custody_stream, is_custody
from projections.evidence.index import Entry, Index, Period, act_entries, is_ledger_wide
from projections.evidence.merkle import Tree
from projections.evidence.seals import Breach, Seals


class NoRunSelected(LedgerError):
    """A bundle would hold nothing."""


class Exported(NamedTuple):
    runs: int
    check: BundleCheck


def export_runs(
    store: Store,
    names: Sequence[str],
    selection: RunFilter,
    out: Path,
    signed: SignedCheckpoint | None,
    *,
    content: bool,
    writing: Progress = no_progress,
    checking: Progress = no_progress,
    into: TextIO | None = None,
) -> Exported:
    """Write the chosen runs as a bundle, and then check it as its reader will.

    With `into`, an empty file that is open, the bundle goes there and `out` is only its name.
    """
    if store.excerpt:
        raise LedgerError(f"{store.location} is a bundle already; export from its ledger")
    with writing(lambda: None) as advance:
        chosen, period = logged_run_ids(store, selection, names, advance), None
    if not names and selection.at_any_time.is_everything:
        since, until = (at and at.astimezone(UTC) for at in (selection.since, selection.until))
        period = Period(since=since, until=until)
    if not chosen and not (period and _has_acts(store, period)):
        raise NoRunSelected(
            "no run is selected, so nothing was written; `runs` lists what there is"
        )
    with writing(lambda: len(chosen)) as advance:
        export(
            store, chosen, out, signed, content=content, period=period, advance=advance, into=into
        )
    with checking(lambda: None) as advance:
        check = verify_bundle(out, None, advance, into)
    return Exported(check.audit.runs, check)


def export(
    store: Store,
    runs: Sequence[str],
    out: Path,
    signed: SignedCheckpoint | None,
    *,
    content: bool,
    period: Period | None = None,
    advance: Advance = ignore_advance,
    into: TextIO | None = None,
) -> None:
    """Write the runs as a bundle, with what people did to them and what their audit needs."""
    if into is None:
        _refuse_to_replace_another_file(out)
    seals = Seals()
    if signed is not None:
        if breach := other_ledger(store, signed.checkpoint):
            raise Contradiction([breach])
        if findings := fold_to_checkpoint(store, seals, signed.checkpoint):
            raise Contradiction(findings)
    index = _sealed_index(store, seals)
    if index and period:
        # An import can have changed a run's start since the seal, and the seal's word counts.
        starts = {entry.stream: entry.at for entry in index.entries if is_run(entry.stream)}
        sealed = [run for run, at in starts.items() if period.holds(at)]
        runs = sorted([*sealed, *(run for run in runs if run not in starts)])
    with nullcontext(into) if into else replacing(out, 0o600) as file:
        ends, needs = _audit(store, runs, advance)
        for stream, version in _acts(store, runs, seals, index, period):
            needs[stream] = max(needs.get(stream, 0), version)
        others, checksum = sorted(needs.keys() - ends.keys()), bundle.Checksum()

        def write(lines: Iterable[bundle.Line]) -> None:
            for line in lines:
                checksum.add(line)
                file.write(_text(line))

        write([_header(signed, seals, period, content)])
        for run in runs:
            advance(0)
            proof = _proof(seals, run, LATEST)
            write(_lines(store, run, ends[run], proof, selected=True, content=content))
        for stream in others:
            proof = _proof(seals, stream, needs[stream])
            end = max(needs[stream], proof.version if proof else 0)
            # Review notes that were kept through an erasure are content of the custody stream.
            has_notes = content and stream.removeprefix(CUSTODY_PREFIX) in ends
            write(_lines(store, stream, end, proof, content=has_notes))
        if index:
            write(_entry_lines(index, ends.keys(), period))
        write([bundle.End(streams=len(runs) + len(others), checksum=checksum.hex())])


def _has_acts(store: Store, period: Period) -> bool:
    """Whether anybody reviewed, held or erased a run then, though none may have started."""
    streams = (read_stream(store, stream) for stream in streams_under(store, CUSTODY_PREFIX))
    return any(period.holds(entry.at) for records in streams for entry in act_entries(records))


def _sealed_index(store: Store, seals: Seals) -> Index | None:
    if seals.index is None:
        return None
    heads = seals.newest_heads()
    index = Index(read_entries(store, heads), heads)
    if index.root != seals.index:
        breaches = (each.breach for _, each in compare_streams(store, seals, ignore_advance))
        unnamed = Breach("seals_rewritten", "The log does not give the index that was sealed.")
        raise Contradiction(list(filter(None, breaches)) or [unnamed])
    return index


def _acts(
    store: Store, runs: Sequence[str], seals: Seals, index: Index | None, period: Period | None
) -> Iterator[tuple[str, int]]:
    """The streams that say what people did, and how far the bundle must hold each."""
    sql = (
        "SELECT originator_id, MAX(originator_version) FROM events WHERE originator_id LIKE "
        "'admin:%' OR originator_id LIKE 'breaker:%' OR originator_id LIKE ? GROUP BY 1"
    )
    ends = dict[str, int](store.select(sql, (f"{CUSTODY_PREFIX}%",)))
    for stream in filter(is_ledger_wide, {*ends, *seals.heads}):
        yield stream, seals.newest(stream) if seals.tree.size else ends[stream]
    # These go past the seal: a later erasure is why content is missing.
    for stream in map(custody_stream, runs):
        if end := max(ends.get(stream, 0), seals.newest(stream)):
            yield stream, end
    if period is None:
        return
    entries: Iterable[Entry] = index.entries if index else ()
    if index is None:
        reach = {s: seals.newest(s) if seals.tree.size else end for s, end in ends.items()}
        entries = (e for s in reach for e in act_entries(read_stream(store, s, 0, reach[s])))
    for at, _, stream, version in entries:
        if period.holds(at) and not is_run(stream):
            yield stream, max(version, seals.newest(stream)) if is_custody(stream) else version


def _entry_lines(
    index: Index, runs: Container[str], period: Period | None
) -> Iterator[bundle.EntryLine]:
    of_runs = (place for place, entry in enumerate(index.entries) if entry.stream in runs)
    for place in index.places_around(period) if period else of_runs:
        at, digest, *_ = index.entries[place]
        yield bundle.EntryLine(at=at, digest=digest, leaf=place, path=_path(index.tree, place))


def _audit(
    store: Store, runs: Iterable[str], advance: Advance
) -> tuple[dict[str, int], dict[str, int]]:
    """Where each run ends, and how far their audits read every other stream."""
    needs = ReachReader(store)
    ends: dict[str, int] = {}
    due = list(runs)
    while due:
        for run in due:
            advance(run not in ends)
            last = read_back(store, run, 0, LATEST, 1)
            ends[run] = ceil(last[0].version) if last else 0  # SQLite lets an edit leave a fraction
            audit_records(run, read_stream(store, run, 0, ends[run]), needs)
        # A live run can have grown since its turn, and a relative's audit has read that far.
        due = [
            run
            for run, end in ends.items()
            if needs.reach.get(run, 0) > end and read_back(store, run, end, LATEST, 1)
        ]
    return ends, needs.reach


def _header(
    signed: SignedCheckpoint | None, seals: Seals, period: Period | None, content: bool
) -> bundle.Header:
    time, last = None, seals.tree.size - 1
    if seals.at is not None:
        path = _path(seals.tree, last)
        time = bundle.TimeProof(at=seals.at, index=seals.index, leaf=last, path=path)
    checkpoint = str(signed.note) if signed else None
    return bundle.Header(format=2, checkpoint=checkpoint, time=time, period=period, content=content)


def _proof(seals: Seals, stream: str, needed: int) -> bundle.HeadProof | None:
    """A stream's proof: of the first sealed head that covers what is needed, or of the last."""
    if not (heads := sorted(seals.heads.get(stream, ()))):
        return None
    head = next((head for head in heads if head.version >= needed), heads[-1])
    return bundle.HeadProof(**head._asdict(), path=_path(seals.tree, head.leaf))


def _path(tree: Tree, leaf: int) -> list[str]:
    return [node.hex() for node in tree.path(leaf)]


def _lines(
    store: Store,
    stream: str,
    end: int,
    proof: bundle.HeadProof | None,
    *,
    selected: bool = False,
    content: bool = False,
) -> Iterator[bundle.Line]:
    if content and store.content_access:
        store.content_access.require(stream)
    secret = read_secret(store, stream) if content else None
    if secret is not None and (type(secret) is not bytes or len(secret) != 32):
        raise LedgerError(f"the secret of run {stream} is damaged; export it without --content")
    yield bundle.StreamLine(
        id=stream,
        selected=selected,
        events=end,
        proof=proof,
        secret=secret.hex() if secret else None,
    )
    # Only an edited row holds bytes that are no text, and it will fail its hash either way.
    for _, version, type_, data, hash_ in read_stream(store, stream, 0, end):
        text = data.decode(errors="replace")
        yield bundle.EventLine(version=ceil(version), type=str(type_), data=text, hash=str(hash_))
    if secret:
        records = chain(
            read_stream(store, stream, 0, end), read_stream(store, custody_stream(stream))
        )
        for digest, form, data in named_content(store, stream, records):
            yield bundle.ContentLine(digest=digest, form=form, data=data.decode(errors="replace"))


def _text(line: bundle.Line) -> str:
    # ASCII, so that no recorded character ends a line for another reader, or acts on a terminal.
    text = json.dumps(line.model_dump(mode="json"), separators=(",", ":")) + "\n"
    if len(text) > bundle.MAX_LINE_CHARS:
        raise LedgerError("one record is over the 64 MiB that a bundle's line holds; leave it out")
    return text


def _refuse_to_replace_another_file(out: Path) -> None:
    if has_bytes(out):
        with reading(out, "bundle", "it was left as it is, so give --out another name") as file:
            if "haltledger.bundle" not in file.read(40):
                raise ValueError("it does not begin like one")
