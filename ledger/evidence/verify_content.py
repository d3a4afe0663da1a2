"""Check a bundle's content against its events, whatever its flags and labels say."""

from collections.abc import Container
from dataclasses import dataclass, field
from itertools import chain
from typing import cast

from ledger.evidence.content_check import content_checker, named_content
from ledger.evidence.unpack import BundleStore
from ledger.log.content_log import ContentLog
from ledger.log.streams import is_run, read_stream
from ledger.queries.content_audit import audit_content
from ledger.queries.logged_runs import LoggedRun
from projections.custody import CUSTODY_PREFIX, custody_stream
from projections.evidence.seals import Breach, Kind


@dataclass
class ContentCheck:
    findings: list[Breach] = field(default_factory=list)
    confirmed: int = 0
    unchecked: int = 0
    unrecorded: int = 0  # values of format 1 runs, whose log does not say how they were kept


def streams_without_content(store: BundleStore) -> frozenset[str]:
    """Those that the bundle never promised content for. If one chosen run has it, all must."""
    # A format 1 bundle has no custody, so there an erased run simply has no secret.
    is_promised = store.header.format > 1 and store.has_content
    chosen = {stream.id for stream in store.streams.values() if stream.selected and is_promised}
    return frozenset(
        stream.id
        for stream in store.streams.values()
        if stream.secret is None and stream.id.removeprefix(CUSTODY_PREFIX) not in chosen
    )


def check_content(store: BundleStore, damaged: Container[str | None]) -> ContentCheck:
    """Check each value that is there, and then that none is gone. Set `store.excerpt` first."""
    result = ContentCheck()
    for stream in store.streams.values():
        breaches = _check_rows(store, stream.id, stream.secret, result)
        if is_run(stream.id) and not breaches and stream.id not in damaged:
            audit = audit_content(LoggedRun(store, stream.id, read_stream(store, stream.id)))
            result.unrecorded += audit.unchecked
            breaches = [
                Breach(cast(Kind, kind), f"The log has {recorded}, but {found}.", run_id, version)
                for run_id, version, kind, recorded, found in audit.findings
            ]
        result.findings += breaches
    return result


def _check_rows(
    store: BundleStore, owner: str, secret: str | None, result: ContentCheck
) -> list[Breach]:
    ((stray,),) = store.select("SELECT COUNT(*) FROM content WHERE run_id = ?", (owner,))
    details = []
    if secret is not None:
        check = content_checker(bytes.fromhex(secret), ContentLog.read(store, owner))
        records = chain(read_stream(store, owner), read_stream(store, custody_stream(owner)))
        for digest, form, data in named_content(store, owner, records):
            stray -= 1
            verdict = check(digest, form, data)
            result.confirmed += verdict == "matches"
            result.unchecked += verdict == "unchecked"
            if verdict == "altered":
                details.append(f"The content {digest} does not match that digest.")
    if stray:
        details.append(f"No event vouches for {stray:,} of its values.")
    return [Breach("altered_content", detail, owner) for detail in details]
