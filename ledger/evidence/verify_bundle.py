"""Check a bundle with no ledger: its signature, proofs, chains and content, and then its halts."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Literal, TextIO

from ledger.errors import LedgerError
from ledger.evidence import bundle
from ledger.evidence.keys import PublicKey
from ledger.evidence.reach import ReachReader
from ledger.evidence.unpack import BundleStore
from ledger.evidence.verify_content import check_content, streams_without_content
from ledger.evidence.verify_index import index_breaches
from ledger.evidence.verify_ledger import Extent
from ledger.log.store import Excerpt, Store
from ledger.log.streams import is_run, read_events, read_stream
from ledger.queries.audit import AuditTotals, audit_records
from ledger.queries.progress import Advance, ignore_advance
from projections.audit.findings import Finding, RunAudit
from projections.chain import Head
from projections.custody import custody_stream, is_custody
from projections.events import RunStarted
from projections.evidence.checkpoint import Checkpoint
from projections.evidence.events import IndexRoot, head_leaf, time_leaf
from projections.evidence.index import Period
from projections.evidence.seals import Breach, SealedHead, compare
from projections.shared.definitions import DEFINITIONS_STREAM
from projections.shared.events import BudgetOverridden, BudgetSet

# Whether a bundle is all of a period, or why that cannot be proved.
Completeness = Literal[
    "whole", "up_to_seal", "other_filters", "no_checkpoint", "old_seal", "old_bundle"
]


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
    other_budget_keys: list[str] = field(default_factory=list)  # with an override or an opening
    secrets: int = 0
    content_confirmed: int = 0
    content_unchecked: int = 0
    content_unrecorded: int = 0
    has_content: bool = False
    period: Period | None = None
    index: IndexRoot | None = None  # only one whose proof holds
    completeness: Completeness = "old_bundle"
    other_audit: AuditTotals = field(default_factory=AuditTotals)  # of what came along
    unaudited: list[str] = field(default_factory=list)  # their audit needs more than is here

    @property
    def is_clean(self) -> bool:
        return not self.findings and not self.audit_findings

    @property
    def is_proven(self) -> bool:
        return self.is_clean and self.signature_checked and not self.unsealed


def verify_bundle(
    path: Path,
    key: PublicKey | None,
    advance: Advance = ignore_advance,
    opened: TextIO | None = None,
) -> BundleCheck:
    """Check a bundle's chains, proofs and halts. A file that is no bundle is a `LedgerError`."""
    with closing(BundleStore(path, opened)) as store:
        return check_bundle(store, key, advance)


def check_bundle(
    store: BundleStore, key: PublicKey | None, advance: Advance = ignore_advance
) -> BundleCheck:
    """Check an unpacked bundle, and note in the store what it was never meant to hold."""
    header, streams = store.header, store.streams.values()
    result = BundleCheck(period=header.period, has_content=store.has_content)
    checkpoint = _check_header(store, key, result)
    for stream in streams:
        _check_stream(store, stream, checkpoint, result)
    if result.index and not result.findings:
        heads = {s.id: Head(s.proof.version, s.proof.hash) for s in streams if s.proof}
        result.findings += index_breaches(store, result.index, heads)
    _audit(store, result, advance)
    store.excerpt = Excerpt(frozenset(result.unaudited), streams_without_content(store))
    content = check_content(store, {finding.run_id for finding in result.findings})
    result.findings += content.findings
    result.content_confirmed, result.content_unchecked = content.confirmed, content.unchecked
    result.content_unrecorded = content.unrecorded
    result.secrets = sum(is_run(s.id) and s.secret is not None for s in streams)
    selected = {stream.id for stream in streams if stream.selected}
    result.brought_along = [s.id for s in streams if not s.selected and not is_custody(s.id)]
    result.other_run_ids = sorted(_run_ids(store, store.streams) - selected)
    if result.is_clean:  # or else its events may be unreadable
        result.other_budget_keys = _other_budget_keys(store, selected)
    result.completeness = _completeness(header, result)
    # Any other finding about the file says more.
    if not store.matches_checksum and not result.findings:
        detail = "A line was changed, added or removed after the bundle was written."
        result.findings.append(Breach("altered_bundle", detail))
    return result


def _check_header(
    store: BundleStore, key: PublicKey | None, result: BundleCheck
) -> Checkpoint | None:
    if store.signed is None:
        # Otherwise whoever strips the checkpoint from a forged bundle would pass.
        if key is not None:
            detail = "The bundle has none for the key to check. Ask for one made with --checkpoint."
            result.findings.append(Breach("no_checkpoint", detail))
        return None
    (note, checkpoint), time = store.signed, store.header.time
    result.origin = checkpoint.origin
    if key is not None:
        result.findings += filter(None, [key.check(note)])
        result.signature_checked = not result.findings
    if (
        time
        and time.leaf == checkpoint.size - 1
        and _holds(time, time_leaf(time.at, time.index), checkpoint)
    ):
        result.sealed_at, result.index = time.at, time.index
    else:
        result.findings.append(Breach("bad_proof", "The time of sealing is not the sealed one."))
    return checkpoint


def _holds(proof: bundle.Proof, leaf: bytes, checkpoint: Checkpoint) -> bool:
    return proof.proves(leaf, checkpoint.size, checkpoint.root)


def _completeness(header: bundle.Header, result: BundleCheck) -> Completeness:
    if header.format == 1:
        return "old_bundle"
    if header.period is None:
        return "other_filters"
    if result.sealed_at is None:
        return "no_checkpoint"
    if result.index is None:
        return "old_seal"
    until = header.period.until
    return "whole" if until and until <= result.sealed_at else "up_to_seal"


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
    elif not end.version:
        result.findings.append(Breach("removed", "The bundle holds none of its events.", stream.id))
    if newer_events:
        result.unsealed[stream.id] = newer_events


def _audit(store: BundleStore, result: BundleCheck, advance: Advance) -> None:
    """Audit all that can be, so that the unsigned flag `selected` can hide nothing."""
    reader, needed = ReachReader(store), set[str]()
    ends = dict(
        store.select("SELECT originator_id, MAX(originator_version) FROM events GROUP BY 1")
    )
    for stream in store.streams.values():
        advance(1)
        reader.reach.clear()
        audit = _audit_stream(store, stream.id, reader)
        if stream.selected:
            needed.update(reader.reach)
        elif any(version > ends.get(other, 0) for other, version in reader.reach.items()):
            result.unaudited.append(stream.id)
            continue
        (result.audit if stream.selected else result.other_audit).count(audit)
        result.audit_findings += audit.findings
    if result.is_clean:  # or else an audit may have stopped before it read all that it needs
        detail = "It is marked as here only for another run's audit, and is not."
        result.findings += (
            Breach("altered_bundle", detail, stream.id)
            for stream in store.streams.values()
            if is_run(stream.id)
            and not stream.selected
            and (stream.secret or stream.id not in needed)
        )


def _audit_stream(store: Store, stream: str, reader: ReachReader) -> RunAudit:
    try:
        return audit_records(stream, read_stream(store, stream), reader)
    except OverflowError as error:
        raise LedgerError(
            f"cannot replay {stream}, which holds an impossible number or time ({error}); "
            "ask for the bundle again"
        ) from None


def _run_ids(store: Store, held: Iterable[str]) -> set[str]:
    """The ids of the runs that the bundle holds, or that its echoes and acts name."""
    named = store.select(
        "SELECT DISTINCT CAST(json_extract(json, '$.run_id') AS BLOB) FROM "
        "(SELECT CAST(state AS TEXT) AS json FROM events WHERE topic NOT LIKE 'run.%') "
        "WHERE json_valid(json)"
    )
    runs = filter(is_run, (stream.removeprefix(custody_stream("")) for stream in held))
    return {*runs, *(run.decode(errors="replace") for (run,) in named if run)}


def _other_budget_keys(store: Store, selected: Iterable[str]) -> list[str]:
    """The users, routes and tag values that changes of limits name, and no selected run has."""
    keys: set[str | None] = set()
    for _, event in read_events(store, DEFINITIONS_STREAM):
        if isinstance(event, BudgetOverridden):
            keys.add(event.key)
        elif isinstance(event, BudgetSet):
            keys.update(event.openings)
    reader = ReachReader(store)
    for run_id in filter(is_run, selected if keys else ()):
        if isinstance(started := reader.event(run_id, 1), RunStarted):
            keys -= {started.user_key, started.route, *started.tags.values()}
    return sorted(filter(None, keys))
