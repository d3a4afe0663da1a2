"""Check a bundle with no ledger: its signature, proofs, chains and content, and then its halts."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, cast

from ledger.errors import LedgerError
from ledger.evidence import bundle
from ledger.evidence.content_check import content_checker, named_content
from ledger.evidence.files import SignedCheckpoint, reading
from ledger.evidence.keys import PublicKey
from ledger.evidence.verify_ledger import Extent
from ledger.log.schema import create_statements
from ledger.log.sqlite import SQLiteStore
from ledger.log.store import Store
from ledger.log.stream_cache import StreamReader
from ledger.log.streams import is_run, read_stream
from ledger.queries.audit import AuditTotals, audit_records
from ledger.queries.progress import Advance, ignore_advance
from projections.audit import Finding
from projections.evidence.checkpoint import Checkpoint
from projections.evidence.events import head_leaf, time_leaf
from projections.evidence.merkle import is_included
from projections.evidence.seals import Breach, SealedHead, compare


@dataclass
class BundleCheck:
    findings: list[Breach] = field(default_factory=list)
    audit_findings: list[Finding] = field(default_factory=list)
    audit: AuditTotals = field(default_factory=AuditTotals)
    origin: str | None = None  # None without a checkpoint
    signature_checked: bool = False
    sealed_at: datetime | None = None
    sealed: Extent = field(default_factory=Extent)
    unsealed: dict[str, int] = field(default_factory=dict)  # events that no proof covers, by stream
    brought_along: list[str] = field(default_factory=list)
    other_run_ids: list[str] = field(default_factory=list)  # named or held, but not selected
    secrets: int = 0
    content_confirmed: int = 0
    content_unchecked: int = 0

    @property
    def is_clean(self) -> bool:
        return not self.findings and not self.audit_findings

    @property
    def is_proven(self) -> bool:
        return self.is_clean and self.signature_checked and not self.unsealed


class _Scratch:
    """As much of a store as the readers use. SQLite spills it to an unnamed file when it grows."""

    dialect = SQLiteStore.dialect

    def __init__(self) -> None:
        self.connection = sqlite3.connect("")
        self.connection.executescript(";".join(create_statements(self.dialect)))
        self.connection.execute("CREATE TABLE streams (id TEXT PRIMARY KEY, line TEXT)")

    def select(self, sql: str, parameters: Sequence[Any] = ()) -> list[tuple[Any, ...]]:
        return self.connection.execute(sql, parameters).fetchall()

    def add(self, table: str, *row: object) -> None:
        self.connection.execute(f"INSERT INTO {table} VALUES ({','.join('?' * len(row))})", row)

    def streams(self) -> Iterator[bundle.StreamLine]:
        for (line,) in self.connection.execute("SELECT line FROM streams ORDER BY rowid"):
            yield bundle.StreamLine.model_validate_json(line)

    def close(self) -> None:
        self.connection.close()


def verify_bundle(
    path: Path, key: PublicKey | None, advance: Advance = ignore_advance
) -> BundleCheck:
    """Check a bundle's chains, proofs and halts. A file that is no bundle is a `LedgerError`."""
    result = BundleCheck()
    try:
        with closing(_Scratch()) as scratch:
            header, signed = _load(path, scratch)
            checkpoint = _check_header(header, signed, key, result)
            store, selected = cast(Store, scratch), set()
            reader = StreamReader(store)
            for stream in scratch.streams():
                advance(1)
                _check_stream(store, stream, checkpoint, result)
                _check_content(store, stream, result)
                if stream.selected:
                    selected.add(stream.id)
                    _audit(store, stream.id, reader, result)
                else:
                    result.brought_along.append(stream.id)
            result.other_run_ids = sorted(_run_ids(store) - selected)
    except sqlite3.Error as error:
        raise LedgerError(f"cannot unpack {path}: {error}; check that TMPDIR has room") from None
    return result


def _load(path: Path, scratch: _Scratch) -> tuple[bundle.Header, SignedCheckpoint | None]:
    with reading(path, "usable bundle", "give a whole file, as `export` wrote it") as file:
        lines = bundle.read_lines(file)
        _, header = next(lines, (0, None))
        if not isinstance(header, bundle.Header):
            raise ValueError("it does not begin like one")
        try:
            signed = (
                None if header.checkpoint is None else SignedCheckpoint.parse(header.checkpoint)
            )
        except ValueError as error:
            raise ValueError(f"its checkpoint is damaged ({error})") from None
        stream, streams = None, 0
        for number, line in lines:
            try:
                match line:
                    case bundle.StreamLine() if is_run(line.id) or not line.selected:
                        stream, streams = line.id, streams + 1
                        scratch.add("streams", stream, line.model_dump_json())
                    case bundle.EventLine() if stream is not None:
                        data = line.data.encode()
                        scratch.add("events", stream, line.version, line.type, data, line.hash)
                    case bundle.ContentLine() if stream is not None:
                        scratch.add("content", stream, line.digest, line.form, line.data.encode())
                    case bundle.End() if line.streams != streams:
                        raise ValueError(f"it holds {streams} of its {line.streams} streams")
                    case bundle.End() if next(lines, None) is None:
                        return header, signed
                    case _:
                        raise ValueError(f"line {number} is out of place")
            except sqlite3.IntegrityError:
                raise ValueError(f"line {number} repeats an earlier record") from None
        raise ValueError("its end was cut off")


def _check_header(
    header: bundle.Header,
    signed: SignedCheckpoint | None,
    key: PublicKey | None,
    result: BundleCheck,
) -> Checkpoint | None:
    if signed is None:
        # Otherwise whoever strips the checkpoint from a forged bundle would pass.
        if key is not None:
            detail = "The bundle has none for the key to check. Ask for one made with --checkpoint."
            result.findings.append(Breach("no_checkpoint", detail))
        return None
    checkpoint, time = signed.checkpoint, header.time
    result.origin = checkpoint.origin
    if key is not None:
        result.findings += filter(None, [key.check(signed.note)])
        result.signature_checked = not result.findings
    if time and time.leaf == checkpoint.size - 1 and _holds(time, time_leaf(time.at), checkpoint):
        result.sealed_at = time.at
    else:
        result.findings.append(Breach("bad_proof", "The time of sealing is not the sealed one."))
    return checkpoint


def _holds(proof: bundle.Proof, leaf: bytes, checkpoint: Checkpoint) -> bool:
    path = [bytes.fromhex(node) for node in proof.path]
    return is_included(leaf, proof.leaf, path, checkpoint.size, checkpoint.root)


def _check_stream(
    store: Store, stream: bundle.StreamLine, checkpoint: Checkpoint | None, result: BundleCheck
) -> None:
    sealed = []
    if (proof := stream.proof) is not None:
        if checkpoint and _holds(
            proof, head_leaf(stream.id, proof.version, proof.hash), checkpoint
        ):
            sealed.append(SealedHead(proof.version, proof.hash, proof.leaf))
            result.sealed.add(stream.id, proof.version)
        else:
            detail = "Its proof does not lead to the root of the bundle's checkpoint."
            result.findings.append(Breach("bad_proof", detail, stream.id))
    end, newer_events, breach, newer_breach = compare(
        stream.id, read_stream(store, stream.id), sealed
    )
    if breach := breach or newer_breach:
        result.findings.append(breach)
    elif end.version < stream.events:
        detail = f"The bundle should hold {stream.events} of its events, and holds {end.version}."
        result.findings.append(Breach("cut_tail", detail, stream.id, end.version + 1))
    if newer_events:
        result.unsealed[stream.id] = newer_events


def _check_content(store: Store, stream: bundle.StreamLine, result: BundleCheck) -> None:
    ((stray,),) = store.select("SELECT COUNT(*) FROM content WHERE run_id = ?", (stream.id,))
    if stream.secret is not None:
        result.secrets += 1
        check = content_checker(bytes.fromhex(stream.secret))
        for digest, form, data in named_content(store, stream.id, read_stream(store, stream.id)):
            stray -= 1
            verdict = check(digest, form, data)
            result.content_confirmed += verdict == "matches"
            result.content_unchecked += verdict == "unchecked"
            if verdict == "altered":
                detail = f"The content {digest} does not match that digest."
                result.findings.append(Breach("altered_content", detail, stream.id))
    if stray:
        detail = f"No event vouches for {stray:,} of its values."
        result.findings.append(Breach("altered_content", detail, stream.id))


def _audit(store: Store, run_id: str, reader: StreamReader, result: BundleCheck) -> None:
    try:
        audit = audit_records(run_id, read_stream(store, run_id), reader)
    except OverflowError as error:
        raise LedgerError(
            f"cannot replay run {run_id}, which holds an impossible number or time ({error}); "
            "ask for the bundle again"
        ) from None
    result.audit.count(audit)
    result.audit_findings += audit.findings


def _run_ids(store: Store) -> set[str]:
    """The ids of the runs that the bundle holds, or that its echoes name."""
    held = store.select("SELECT id FROM streams")
    named = store.select(
        "SELECT DISTINCT CAST(json_extract(json, '$.run_id') AS BLOB) FROM "
        "(SELECT CAST(state AS TEXT) AS json FROM events WHERE topic NOT LIKE 'run.%') "
        "WHERE json_valid(json)"
    )
    return {run for (run,) in held if is_run(run)} | {
        run.decode(errors="replace") for (run,) in named if run
    }
