"""Audit the streams that are no run's: meters, definitions, custody and access."""

from collections.abc import Iterable, Iterator

from projections import events as ev
from projections.access import READS_STREAM, TOKENS_STREAM, ContentRead, Token, token_after
from projections.audit.findings import Mismatch, RunAudit
from projections.audit.links import Link, walk
from projections.custody import Custody, is_custody
from projections.evidence.events import SEALS_STREAM, SealAdded
from projections.reconciliation.events import RECONCILIATIONS_STREAM, check_reconciled
from projections.shared import audit as shared_audit
from projections.shared.audit import Streams
from projections.shared.definitions import DEFINITIONS_STREAM, Definitions
from projections.shared.events import MeterEvent
from projections.state import InconsistentLog


def audit_shared_links(stream: str, links: Iterable[Link], streams: Streams) -> RunAudit:
    """Audit a meter, or the definitions. What runs decided by them is each run's own audit."""
    if is_custody(stream):
        return _audit_custody(stream, links)
    if stream in (TOKENS_STREAM, READS_STREAM):
        return _audit_access(stream, links)
    if stream == RECONCILIATIONS_STREAM:
        count, findings = walk(stream, links, check_reconciled)
        return RunAudit(stream, count, None, findings)
    definitions, meter = Definitions(), streams.meter(stream, 0)

    def take(version: int, event: ev.Event) -> Iterator[Mismatch]:
        nonlocal definitions, meter
        if stream == DEFINITIONS_STREAM:
            definitions = definitions.after(event)
        elif stream == SEALS_STREAM and isinstance(event, SealAdded):
            pass  # its heads mean something only against a checkpoint
        elif isinstance(event, MeterEvent) and stream != SEALS_STREAM:
            before = meter._replace(version=version - 1)
            meter = before.after(event)
            yield from shared_audit.check_totals(before, event)
            yield from shared_audit.check_source(stream, version, event, streams)
        else:
            raise InconsistentLog(f"{event.type} has no place in {stream}")

    count, findings = walk(stream, links, take)
    return RunAudit(stream, count, None, findings)


def _audit_custody(stream: str, links: Iterable[Link]) -> RunAudit:
    custody = Custody()

    def take(version: int, event: ev.Event) -> Iterator[Mismatch]:
        nonlocal custody
        custody = custody.after(event)
        return iter(())

    count, findings = walk(stream, links, take)
    return RunAudit(stream, count, None, findings)


def _audit_access(stream: str, links: Iterable[Link]) -> RunAudit:
    tokens: dict[str, Token] = {}

    def take(version: int, event: ev.Event) -> Iterator[Mismatch]:
        if stream == TOKENS_STREAM:
            token = token_after(tokens, event)
            tokens[token.created.sha256] = token
        elif not isinstance(event, ContentRead):
            raise InconsistentLog(f"{event.type} has no place in {stream}")
        return iter(())

    count, findings = walk(stream, links, take)
    return RunAudit(stream, count, None, findings)
