"""A private copy of some of the source's runs, so that what is written is what was checked."""

from collections.abc import Iterator, Sequence
from typing import Any

from ledger.copy.heads import add_row, inserts
from ledger.log.batches import batches
from ledger.log.digests import MERGED_LEDGERS
from ledger.log.memory import TemporaryStore
from ledger.log.schema import create_statements
from ledger.log.statements import placeholders
from ledger.log.store import Store
from ledger.log.streams import read_short_streams
from projections.chain import UnreadableEvent, decode
from projections.custody import custody_stream
from projections.events import RunStarted

_PAGE_ROWS = 500


class SourceCopy(TemporaryStore):
    """It is filled in a few round trips a batch, and leaves no file behind."""

    def __init__(self, source: Store) -> None:
        super().__init__(source.location)
        self._source, self.ledger_id = source, source.ledger_id
        self.runs: set[str] = set()
        self.live_runs: set[str] = set()
        with self._explained("copy"), self.datastore.connection() as database:
            database.executescript(";".join(create_statements(self.dialect)))
        self._load_secrets(MERGED_LEDGERS, ())

    def load(self, run_ids: Sequence[str]) -> None:
        for batch in batches([run for run in run_ids if run not in self.runs]):
            self._load(batch)

    def _load(self, run_ids: Sequence[str]) -> None:
        owners, keys = [*run_ids, *map(custody_stream, run_ids)], set[str]()
        self._note_leases(run_ids)  # before and after, since a run may end or resume meanwhile
        for records in read_short_streams(self._source, owners).values():
            self.execute(inserts(records))
            try:
                if records and isinstance(first := decode(records[0]), RunStarted):
                    keys.update(filter(None, [first.user_key]))
            except UnreadableEvent:
                continue  # the audit of that run reports it
        self._note_leases(run_ids)
        self._load_secrets(f"owner IN ({placeholders(len(owners))})", owners)
        if keys:
            self._load_secrets(f"user_key IN ({placeholders(len(keys))})", list(keys))
        data = f"form, CAST(data AS {self._source.dialect.blob})"
        # A keyed run's snapshot is only a cache, so it stays behind.
        for table, columns in ("content", data), ("prompt_sizes", "tokens"), ("run_keys", "NULL"):
            for page in self._pages(table, columns, owners):
                self.execute(add_row(table, row) for row in page)
        self.runs.update(run_ids)

    def _pages(self, table: str, columns: str, owners: list[str]) -> Iterator[list[Any]]:
        sql = (
            f"SELECT run_id, digest, {columns} FROM {table} "
            f"WHERE run_id IN ({placeholders(len(owners))}) AND (run_id, digest) > (?, ?) "
            f"ORDER BY 1, 2 LIMIT {_PAGE_ROWS}"
        )
        after: Sequence[str] = ("", "")
        while page := self._source.select(sql, (*owners, *after)):
            yield page
            after = page[-1][:2]

    def _load_secrets(self, where: str, values: Sequence[str]) -> None:
        secret = f"CAST(secret AS {self._source.dialect.blob})"
        sql = f"SELECT owner, {secret}, user_key FROM secrets WHERE {where}"
        self.execute(add_row("secrets", row) for row in self._source.select(sql, values))

    def _note_leases(self, run_ids: Sequence[str]) -> None:
        sql = (
            f"SELECT run_id FROM leases WHERE run_id IN ({placeholders(len(run_ids))}) "
            f"AND expires_ms > {self._source.dialect.now_ms}"
        )
        self.live_runs.update(run for (run,) in self._source.select(sql, run_ids))
