"""End the session of a client that went silent while it held a lock.

The server does that itself only between round trips. No timeout of its own runs while it waits for
the rest of a request, or for room to send an answer. So whoever waits for the lock asks it to.
"""

from collections.abc import Sequence

import psycopg

from ledger.log.schema import SCHEMA
from ledger.log.schema_parts import Table
from ledger.log.statements import Statement, placeholders

SILENT_SECONDS = 30

_TABLES = ", ".join(f"to_regclass('{part.name}')" for part in SCHEMA if isinstance(part, Table))


def end_silent_holders(lock_keys: Sequence[int], timeout: psycopg.Error) -> Statement:
    """End those who may have caused a `timeout`. Their transactions roll back.

    A role sees and ends only its own sessions, and those of roles that it is a member of.
    """
    # The server lists no row's holder, so any writer of our tables may be it. Only a wait for a
    # row, and a migration's for its tables, fails with a context.
    mode = "<> 'AccessShareLock'" if timeout.diag.context else "= 'AccessExclusiveLock'"
    # Other programs lock tables too, so their idle transactions and a restore's COPY are spared.
    sql = f"""
        SELECT pg_terminate_backend(pid) FROM pg_catalog.pg_stat_activity
        WHERE datname = current_database() AND wait_event IN ('ClientRead', 'ClientWrite')
        AND state_change < clock_timestamp() - make_interval(secs => ?)
        AND pid IN (
            SELECT pid FROM pg_catalog.pg_locks WHERE granted AND (
                relation IN ({_TABLES}) AND mode {mode}
                AND state = 'active' AND query !~* '(FROM|TO) +STD(IN|OUT)'
                OR locktype = 'advisory' AND objsubid = 1
                AND CAST(classid AS BIGINT) << 32 | CAST(objid AS BIGINT)
                    IN ({placeholders(len(lock_keys)) or "NULL"})
            )
        )
    """
    return Statement(sql, (SILENT_SECONDS, *lock_keys))
