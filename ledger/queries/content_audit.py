"""Compare a run's content and secrets with what its events say was kept."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ledger.log.content import ContentReader
from ledger.log.content_log import ContentLog, readable_events
from ledger.log.digests import find_user_keys
from ledger.log.streams import read_stream
from ledger.queries.logged_runs import LoggedRun
from ledger.queries.rows_beside import RowsBeside
from projections.audit.findings import Finding, Kind
from projections.custody import Erased, custody_stream
from projections.events import Event, RunReopened, RunStarted

_ERASED_TABLES = (
    ("content", "run_id"),
    ("prompt_sizes", "run_id"),
    ("run_keys", "run_id"),
    ("secrets", "owner"),
)
_FAULTS: dict[str, tuple[Kind, str]] = {
    "altered": ("altered_content", "its content, or the run's secret, does not match it"),
    "removed": ("removed_content", "its content is gone, and no erasure is recorded"),
}


class ContentAudit(NamedTuple):
    findings: list[Finding]
    unchecked: int  # values for which the log has nothing to compare with
    reader: ContentReader
    records_inexact: bool


def audit_content(run: LoggedRun, beside: RowsBeside | None = None) -> ContentAudit:
    """Check every value that the run's events name. An erasure meanwhile is no finding."""
    store, stream = run.store, custody_stream(str(run.id))
    records = beside.custody if beside else list(read_stream(store, stream))
    custody = list(readable_events(records))
    log = ContentLog.of([*run.readable_events, *custody])
    reader = ContentReader(store, run.id, log, beside.content if beside else None)
    reopened = list(_reopened_after_erasure(run, (event for _, event in custody)))
    if store.excerpt and run.id in store.excerpt.without_content:
        return ContentAudit(reopened, 0, reader, log.records_inexact)
    findings = reopened + _findings(run, run.id, log, reader)
    if not log.is_erased and not store.excerpt:  # a bundle has no user's secret
        findings += _user_findings(run, reader)
    elif log.is_erased and not (store.excerpt and stream in store.excerpt.without_content):
        notes = ContentLog.of_kept_notes(custody)
        findings += _findings(run, stream, notes, ContentReader(store, stream, notes))
    if findings and len(list(read_stream(store, stream))) > len(records):
        return audit_content(run)
    unchecked = sum(not reader.check(digest)[1] for digest in log.named)
    return ContentAudit(findings, unchecked, reader, log.records_inexact)


def _findings(run: LoggedRun, owner: str, log: ContentLog, reader: ContentReader) -> list[Finding]:
    if log.is_erased:
        return list(_left_after_erasure(run, owner))
    if reader.secret is None:
        return [Finding(run.id, 1, "wrong_secret", "no erasure", "the run's secret is gone")]
    reader.load_all()
    findings = []
    for digest, version in log.named.items():
        if fault := _FAULTS.get(reader.check(digest)[0]):
            kind, found = fault
            findings.append(Finding(run.id, version, kind, f"the digest {digest}", found))
    return findings


def _reopened_after_erasure(run: LoggedRun, custody: Iterable[Event]) -> Iterator[Finding]:
    if erasure := next((event for event in custody if isinstance(event, Erased)), None):
        versions = [v for v, event in run.readable_events if isinstance(event, RunReopened)]
        for version in versions[erasure.reopenings :]:
            yield Finding(run.id, version, "inconsistent", RunReopened.type, "the run was erased")


def _left_after_erasure(run: LoggedRun, owner: str) -> Iterator[Finding]:
    for table, column in _ERASED_TABLES:
        if run.store.select(f"SELECT 1 FROM {table} WHERE {column} = ? LIMIT 1", (owner,)):
            yield Finding(run.id, 1, "not_erased", "an erasure", f"it still has rows in {table}")


def _user_findings(run: LoggedRun, reader: ContentReader) -> Iterator[Finding]:
    """The user's secret is what ties their runs and budgets together."""
    started = run.readable_events[0][1] if run.readable_events else None
    if not isinstance(started, RunStarted) or (key := started.user_key) is None:
        return
    is_sound = bool(run.store.select("SELECT 1 FROM secrets WHERE user_key = ?", (key,)))
    # A sub-run takes its parent's key, with whatever was kept of the id.
    if (
        is_sound
        and not started.ancestors
        and (user := reader.read_user_id(started.user)).form == "exact"
    ):
        is_sound = key in find_user_keys(run.store, str(user.value))
    if not is_sound and started.user is None:  # it may have begun after its parent's erasure
        is_sound = any(ContentLog.read(run.store, each).is_erased for each in started.ancestors)
    if not is_sound:
        found = "the user's secret is gone or changed, or the ledger's id is"
        yield Finding(run.id, 1, "wrong_secret", f"the user's key {key}", found)
