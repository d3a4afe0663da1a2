"""Find the schema that is the ledger's: the first of the search path, and never a later one."""

import logging
import re
from typing import NamedTuple

from ledger.errors import LedgerError
from ledger.log.store import Store

_NAME = re.compile(r'"((?:[^"]|"")*)"|([^\s,]+)')
_PATH = """
    SELECT current_setting('search_path'), CAST(current_schema() AS TEXT), ARRAY(
        SELECT CAST(nspname AS TEXT)
        FROM pg_catalog.pg_class JOIN pg_catalog.pg_namespace AS n ON n.oid = relnamespace
        WHERE relname = 'haltledger' AND nspname = ANY(current_schemas(false))
        ORDER BY array_position(current_schemas(false), nspname)
    )
"""
_NAME_IT = "?options=-csearch_path%3D"


class Place(NamedTuple):
    search_path: str  # begins with the ledger's schema, whatever is created later
    has_ledger: bool
    quoted_schema: str


def find_place(store: Store, *, is_path_given: bool) -> Place:
    [(path, schema, ledgers)] = store.select(_PATH)
    names = [quoted.replace('""', '"') or bare.lower() for quoted, bare in _NAME.findall(path)]
    # PostgreSQL passes over a schema that is missing. Only the role's own is optional.
    if schema is None or names[0] not in ("$user", schema):
        raise LedgerError(
            f"the first schema of the search path ({path}) does not exist at {store.location}, or "
            f"the role may not use it; create it, or name another with {_NAME_IT}SCHEMA"
        )
    if ledgers and ledgers[0] != schema:
        found = (
            f"the schema {schema} at {store.location} has no ledger, and {ledgers[0]}, later in "
            "the search path, has one"
        )
        if not is_path_given:
            raise LedgerError(
                f"{found}; end the URL with {_NAME_IT}{ledgers[0]} to use that one, "
                f"or with {_NAME_IT}{schema} for a separate one"
            )
        logging.getLogger("haltledger").warning("%s, which is not used", found)
    quoted = schema.replace('"', '""')
    return Place(f'"{quoted}", {path}, pg_temp', schema in ledgers, f'"{quoted}"')
