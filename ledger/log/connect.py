"""Turn what the user calls the database into an open store."""

import os
import re
from pathlib import Path
from typing import Literal

from ledger.config import load_config
from ledger.errors import LedgerError
from ledger.log.deadline import DEFAULT_TIMEOUT_SECONDS
from ledger.log.migration import migrate
from ledger.log.store import DEFAULT_POOL_SIZE, Store

DEFAULT_PATH = "haltledger.db"

Database = str | os.PathLike[str] | None

_BUNDLE_START = re.compile(rb'(\xef\xbb\xbf)?\s*\{.*"kind"\s*:\s*"', re.DOTALL)


class IsBundle(LedgerError):
    """The file is a bundle. Whoever only reads can open it with `open_bundle`."""

    def __init__(self, path: Path) -> None:
        super().__init__(
            f"{path} is a bundle, which can only be read; to write, name a ledger with --db "
            "or HALTLEDGER_DB"
        )
        self.path = path


def open_store(
    db: Database,
    mode: Literal["read", "write", "create"],
    *,
    timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS,
    pool_size: int = DEFAULT_POOL_SIZE,
) -> Store:
    """Open the ledger at a path or URL. Only "create" makes one that is not there.

    "read" takes a ledger of an older format as it is. The other modes migrate it.
    """
    store = open_unmigrated(db, mode, timeout_seconds=timeout_seconds, pool_size=pool_size)
    if mode != "read":
        with store.closed_on_error():
            migrate(store)
    return store


def open_for_application(db: Database, timeout_seconds: float, pool_size: int) -> Store:
    """The store of a `Ledger`. Only its code can ask for ":memory:", and no setting can."""
    if db == ":memory:":
        from ledger.log.memory import MemoryStore

        store: Store = MemoryStore(timeout_seconds)
    else:
        store = open_store(db, "create", timeout_seconds=timeout_seconds, pool_size=pool_size)
    store.allows_long_statements = False
    return store


def find_location(db: Database) -> str:
    """The path or URL that `db` stands for. It may hold a password."""
    return os.fspath(db or os.environ.get("HALTLEDGER_DB") or load_config().db or DEFAULT_PATH)


def open_unmigrated(
    db: Database,
    mode: Literal["read", "write", "create"],
    *,
    timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS,
    pool_size: int = DEFAULT_POOL_SIZE,
) -> Store:
    """Open the ledger in whichever format it has."""
    location = find_location(db)
    create, read_only = mode == "create", mode == "read"
    # Each driver is slow to import, so only the one in use is.
    if location.startswith(("postgresql://", "postgres://")):
        from ledger.log.postgres.store import PostgresStore

        return PostgresStore(
            location,
            create=create,
            read_only=read_only,
            timeout_seconds=timeout_seconds,
            pool_size=pool_size,
        )
    # The location is not quoted here, because it may hold a password.
    if re.search(r"://|^\s*[\w+]{2,}:/|\bpassword\s*=", location):
        raise LedgerError("the database must be a file's path or a postgresql:// URL")
    if location == ":memory:":
        raise LedgerError(
            "a ledger must outlast its process; give a file's path, or in a test "
            'Ledger(":memory:")'
        )
    from ledger.log.sqlite import SQLiteStore

    path = Path(os.path.expanduser(location))
    try:
        return SQLiteStore(
            path, create=create, read_only=read_only, timeout_seconds=timeout_seconds
        )
    except LedgerError as error:
        # Never before: closing a descriptor of a real ledger drops this process's locks on it.
        if "file is not a database" in str(error):
            with path.open("rb") as file:
                if _BUNDLE_START.match(file.read(2**18)):
                    raise IsBundle(path) from None
        raise
