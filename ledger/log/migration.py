"""Bring a ledger of an older format up to this release's, in one transaction.

It only adds, so no event changes, and a process of the older release can go on writing.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from ledger.errors import LedgerError, StoreUnavailable
from ledger.log.schema import FORMAT_VERSION, added_after, runs_view
from ledger.log.schema_parts import Column, Index, Table
from ledger.log.statements import Statement
from ledger.log.store import Store

_LOCK_NAME = "admin:migration"


@dataclass(frozen=True)
class Migration:
    """The ledger's format before and after. They are equal if nothing was left to do."""

    from_format: int
    to_format: int


def migrate(store: Store) -> Migration:
    """Waits for locks end at the store's timeout. The work itself takes as long as it needs."""

    def migrate_unless_done() -> int:
        found = store.read_format()  # under the lock, since another process may have been first
        if found < FORMAT_VERSION:
            # This comes first, so that a role without the rights holds up nobody.
            store.execute([Statement("UPDATE haltledger SET format = ?", (FORMAT_VERSION,))])
            store.execute(map(Statement, _statements(store, found)))
        return found

    found = store.format
    if found < FORMAT_VERSION:
        needs = f"this release writes format {FORMAT_VERSION}, and the ledger has format {found}"
        try:
            found = store.transact([_LOCK_NAME], migrate_unless_done)
        except StoreUnavailable as error:
            raise StoreUnavailable(
                f"{needs}; let long transactions on it end, and run: haltledger migrate ({error})"
            ) from None
        except LedgerError as error:
            raise LedgerError(
                f"{needs}; as the ledger's owner, run: haltledger migrate ({error})"
            ) from None
        store.format = FORMAT_VERSION
    return Migration(found, FORMAT_VERSION)


def _tables_to_lock(old_format: int) -> list[str]:
    """The old tables that change, and the view. Most writers reach `events` first."""
    added = added_after(old_format)
    changed = {part.table for part in added if isinstance(part, Column)}
    changed |= {part.on.split()[0] for part in added if isinstance(part, Index)}
    changed -= {part.name for part in added if isinstance(part, Table)}
    if old_format < 2:
        changed |= {"content", "secrets", "run_tags", "events"}  # for the planner's statistics
    return sorted(changed | {"run_rows", "runs"}, key=lambda table: (table != "events", table))


def _statements(store: Store, old_format: int) -> Iterator[str]:
    dialect = store.dialect
    # All at once and before the work, or busy writers would deadlock with us at every try.
    yield from store.lock_tables_statements(_tables_to_lock(old_format))
    for part in added_after(old_format):
        yield part.create_statement(dialect)
        if isinstance(part, Column) and part.old_rows:
            yield dialect.fill(f"UPDATE {part.table} SET {part.name} = {part.old_rows}")
        elif isinstance(part, Table):
            if part.old_rows:
                yield dialect.fill(f"INSERT INTO {part.name} {part.old_rows}")
            if part.rights_like:
                yield from store.copy_rights_statements(part.rights_like, part.name)
    yield from store.replace_view_statements("runs", runs_view(dialect))
    if old_format < 2:
        yield from store.forget_samples_statements()
