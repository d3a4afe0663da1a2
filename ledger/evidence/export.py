"""Write runs, their proofs and whatever their audit reads into one file."""

import json
from collections.abc import Iterable, Iterator, Sequence
from math import ceil
from pathlib import Path
from typing import NamedTuple

from ledger.errors import LedgerError
from ledger.evidence import bundle
from ledger.evidence.content_check import named_content
from ledger.evidence.files import SignedCheckpoint, has_bytes, reading, replacing
from ledger.evidence.seal import Contradiction
from ledger.evidence.verify_bundle import BundleCheck, verify_bundle
from ledger.evidence.verify_ledger import fold_to_checkpoint, other_ledger
from ledger.log.digests import read_secret
from ledger.log.store import Store
from ledger.log.stream_cache import StreamReader
from ledger.log.streams import LATEST, read_back, read_stream
from ledger.queries.audit import audit_records
from ledger.queries.logged_runs import logged_run_ids
from ledger.queries.progress import Advance, Progress, ignore_advance, no_progress
from ledger.queries.selection import RunFilter
from projections.events import Event
from projections.evidence.seals import Seals
from projections.shared.definitions import DEFINITIONS_STREAM, Definitions
from projections.shared.meter import Meter
from projections.state import RunState


class _Needs(StreamReader):
    """Notes how far an audit reads each stream, so that no rule about that is written twice."""

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self.reach: dict[str, int] = {}

    def note(self, stream: str, version: int) -> int:
        if version > self.reach.get(stream, 0):
            self.reach[stream] = version
        return version

    def event(self, stream: str, version: int) -> Event:
        return super().event(stream, self.note(stream, version))

    def meter(self, stream: str, version: int) -> Meter:
        return super().meter(stream, self.note(stream, version))

    def run(self, run_id: str, version: int) -> RunState:
        return super().run(run_id, self.note(run_id, version))

    def definitions(self, version: int) -> Definitions:
        return super().definitions(self.note(DEFINITIONS_STREAM, version))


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
) -> Exported:
    """Write the chosen runs as a bundle, and then check it as its reader will."""
    if not (chosen := runs_to_export(store, names, selection)):
        raise LedgerError("no run is selected, so nothing was written; `runs` lists what there is")
    with writing(lambda: len(chosen)) as advance:
        export(store, chosen, out, signed, content=content, advance=advance)
    with checking(lambda: None) as advance:
        return Exported(len(chosen), verify_bundle(out, None, advance))


def runs_to_export(store: Store, names: Sequence[str], selection: RunFilter) -> list[str]:
    return logged_run_ids(store, selection, names)


def export(
    store: Store,
    runs: Sequence[str],
    out: Path,
    signed: SignedCheckpoint | None,
    *,
    content: bool,
    advance: Advance = ignore_advance,
) -> None:
    """Write the runs as a bundle, with the other streams that their audit needs."""
    _refuse_to_replace_another_file(out)
    seals = Seals()
    if signed is not None:
        if breach := other_ledger(store, signed.checkpoint):
            raise Contradiction([breach])
        if findings := fold_to_checkpoint(store, seals, signed.checkpoint):
            raise Contradiction(findings)
    with replacing(out, 0o600) as file:
        ends, needs = _audit(store, runs, advance)
        others = sorted(needs.keys() - ends.keys())
        file.write(_text(_header(signed, seals)))
        for run in runs:
            proof = _proof(seals, run, LATEST)
            lines = _lines(store, run, ends[run], proof, selected=True, content=content)
            file.writelines(map(_text, lines))
        for stream in others:
            proof = _proof(seals, stream, needs[stream])
            end = max(needs[stream], proof.version if proof else 0)
            file.writelines(map(_text, _lines(store, stream, end, proof)))
        file.write(_text(bundle.End(streams=len(runs) + len(others))))


def _audit(
    store: Store, runs: Iterable[str], advance: Advance
) -> tuple[dict[str, int], dict[str, int]]:
    """Where each run ends, and how far their audits read every other stream."""
    needs = _Needs(store)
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


def _header(signed: SignedCheckpoint | None, seals: Seals) -> bundle.Header:
    time, last = None, seals.tree.size - 1
    if seals.at is not None:
        time = bundle.TimeProof(at=seals.at, leaf=last, path=_path(seals, last))
    return bundle.Header(format=1, checkpoint=str(signed.note) if signed else None, time=time)


def _proof(seals: Seals, stream: str, needed: int) -> bundle.HeadProof | None:
    """A stream's proof: of the first sealed head that covers what is needed, or of the last."""
    if not (heads := sorted(seals.heads.get(stream, ()))):
        return None
    head = next((head for head in heads if head.version >= needed), heads[-1])
    return bundle.HeadProof(**head._asdict(), path=_path(seals, head.leaf))


def _path(seals: Seals, leaf: int) -> list[str]:
    return [node.hex() for node in seals.tree.path(leaf)]


def _lines(
    store: Store,
    stream: str,
    end: int,
    proof: bundle.HeadProof | None,
    *,
    selected: bool = False,
    content: bool = False,
) -> Iterator[bundle.Line]:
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
        for digest, form, data in named_content(store, stream, read_stream(store, stream, 0, end)):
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
