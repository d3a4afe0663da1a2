"""End the session of a client that went silent while it held a stream's lock.

The server does that itself only between round trips. No timeout of its own runs while it waits for
the rest of a request, or for room to send an answer. So whoever waits for the lock asks it to.
"""

from collections.abc import Sequence

from ledger.log.statements import Statement, placeholders

SILENT_SECONDS = 30


def end_silent_holders(lock_keys: Sequence[int]) -> Statement:
    """Their transactions roll back. Without a grant, a role sees only its own sessions."""
    sql = f"""
        SELECT pg_terminate_backend(pid) FROM pg_catalog.pg_stat_activity
        WHERE datname = current_database() AND wait_event IN ('ClientRead', 'ClientWrite')
        AND state_change < clock_timestamp() - make_interval(secs => ?)
        AND pid IN (
            SELECT pid FROM pg_catalog.pg_locks
            WHERE locktype = 'advisory' AND granted AND objsubid = 1
            AND CAST(classid AS BIGINT) << 32 | CAST(objid AS BIGINT)
                IN ({placeholders(len(lock_keys))})
        )
    """
    return Statement(sql, (SILENT_SECONDS, *lock_keys))
