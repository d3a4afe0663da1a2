"""Check a stream's chain and read its events, for whatever audits them."""

from collections.abc import Callable, Iterable, Iterator

from projections import events as ev
from projections.audit.findings import Finding, Mismatch, NewerFormat
from projections.chain import Head, MalformedEvent, Record, UnreadableEvent, decode, link_hash
from projections.rules import RULES_VERSION
from projections.state import InconsistentLog
from projections.values import label

# A record's version and type, what is wrong with its place in the chain, and its event.
Link = tuple[int, str, Mismatch | None, ev.Event | UnreadableEvent]


def read_links(records: Iterable[Record]) -> Iterator[Link]:
    last_version, last_hash = Head()
    for record in records:
        stream, version, type_, data, stored_hash = record
        broken: Mismatch | None = None
        is_number = type(version) is int  # in SQLite, an edited column can hold any type
        if version != last_version + 1:
            recorded = {"version": version if is_number else label(version)}
            broken = "missing_event", recorded, {"version": last_version + 1}
        elif stored_hash != (computed := link_hash(last_hash, stream, version, type_, data)):
            broken = "broken_chain", {"hash": label(stored_hash)}, {"hash": computed}
        last_version, last_hash = version if is_number else last_version + 1, stored_hash
        yield last_version, type_, broken, _decode_known(record)


def walk(
    stream: str,
    links: Iterable[Link],
    take: Callable[[int, ev.Event], Iterator[Mismatch]],
    findings: list[Finding] | None = None,
) -> tuple[int, list[Finding]]:
    """Report each broken link, and hand each event that could be read to `take`."""
    findings = [] if findings is None else findings
    count, chain_is_whole, later_format = 0, True, None
    for version, type_, broken, event in links:
        count += 1
        if broken is not None:
            chain_is_whole = False
            findings.append(Finding(stream, version, *broken))
        try:
            if isinstance(event, UnreadableEvent):
                raise event
            for mismatch in take(version, event):
                findings.append(Finding(stream, version, *mismatch))
        except (UnreadableEvent, InconsistentLog) as error:
            if type(error) is UnreadableEvent:
                later_format = later_format or f"event {version} of {stream}: {error}"
            findings.append(Finding(stream, version, "inconsistent", label(type_), str(error)))

    # Only now is it known: an edit that was hashed again breaks the link of the event after it.
    if later_format is not None and chain_is_whole:
        raise NewerFormat(later_format)
    return count, findings


def _decode_known(record: Record) -> ev.Event | UnreadableEvent:
    try:
        event = decode(record)
    except UnreadableEvent as error:
        return error
    if type(event) is ev.RunStarted and not 1 <= event.rules <= RULES_VERSION:
        problem = MalformedEvent if event.rules < 1 else UnreadableEvent
        return problem(f"it was decided by version {event.rules} of the rules")
    return event
