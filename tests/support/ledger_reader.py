"""Look into a ledger as a second process would."""

from contextlib import closing

from ledger.log.connect import open_store
from ledger.log.past_streams import PastStreams
from ledger.log.streams import is_run, read_events, read_streams
from projections.audit.links import read_links
from projections.audit.other_streams import audit_shared_links
from projections.audit.run import audit_run


def rows(db, sql, *parameters):
    with closing(open_store(db, "read")) as store:
        return store.select(sql, parameters)


def events_of(db, run_id):
    with closing(open_store(db, "read")) as store:
        return [event for _, event in read_events(store, run_id)]


def types_of(db, run_id):
    return [event.type for event in events_of(db, run_id)]


def audit_shared(stream, records, streams):
    return audit_shared_links(stream, read_links(records), streams)


def findings(db):
    with closing(open_store(db, "read")) as store:
        others = PastStreams(store)
        audits = (
            (audit_run if is_run(stream) else audit_shared)(stream, records, others)
            for stream, records in read_streams(store)
        )
        return [finding for audit in audits for finding in audit.findings]


def statuses(db):
    return [status for (status,) in rows(db, "SELECT status FROM runs ORDER BY id")]
