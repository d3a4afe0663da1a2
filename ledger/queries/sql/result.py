"""What a query gives back, and why one is refused."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ledger.errors import LedgerError

PAGE_ROWS = 1_000
PRIVATE_TABLES = ("secrets", "content", "prompt_sizes", "run_keys")

ONLY_READS = "only one SELECT is allowed, and it cannot change anything"
PRIVATE = "the tables secrets and content are closed to it; `show` prints a run's content"


class QueryResult(NamedTuple):
    columns: list[str]
    pages: Iterator[Sequence[Sequence[Any]]]


def refusal(cause: object) -> LedgerError:
    line = str(cause).strip().partition("\n")[0].rstrip(".")
    return LedgerError(f"cannot run this query: {line} (for the tables, see: haltledger sql)")
