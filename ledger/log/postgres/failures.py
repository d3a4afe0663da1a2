"""Tell an outage, which is worth another try, from a mistake."""

import re

import psycopg
from eventsourcing.persistence import IntegrityError, OperationalError, PersistenceError

# The beginnings of SQLSTATE codes.
_OUTAGES = (
    "08",  # the connection
    "25P",  # the transaction has failed already, or stood idle too long
    "40",  # deadlock, or serialisation failure
    "53",  # no room on the disk, no memory, too many connections
    "55P03",  # the wait for a lock ran out
    "57",  # cancelled, shutting down, or starting up
    "58",  # input or output
)
# libpq gives no code for a failure to connect, and a pooler gives one code for everything.
_REFUSED_FOR_GOOD = re.compile(
    r"authentication failed|no password supplied|pg_hba\.conf|does not exist|permission denied"
    r"|not permitted|no such (database|user)|(unsupported|unrecognized) \w+ parameter"
    r"|invalid .*(value|option|argument)|certificate|does not support SSL|SSL required"
)


def classified(error: psycopg.Error, *, may_write: bool) -> PersistenceError:
    if isinstance(error, psycopg.IntegrityError):
        return IntegrityError(error)
    if isinstance(error, psycopg.errors.ReadOnlySqlTransaction):
        is_outage = may_write  # the server became a standby
    elif error.sqlstate is None:
        is_outage = isinstance(error, psycopg.OperationalError | psycopg.InterfaceError)
        is_outage = is_outage and not _REFUSED_FOR_GOOD.search(str(error))
    else:
        is_outage = error.sqlstate.startswith(_OUTAGES)
    return OperationalError(error) if is_outage else PersistenceError(error)
