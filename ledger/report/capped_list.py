"""A list that counts everything and keeps only its head, so that memory stays flat."""

from heapq import heappush, heappushpop
from typing import Any

from ledger.queries.rows import JsonRow


class CappedList:
    def __init__(self, most_rows: int | None) -> None:
        self.count = 0
        self._most_rows = most_rows
        self._kept: list[tuple[Any, int, JsonRow]] = []

    def add(self, row: JsonRow, rank: Any = 0) -> None:
        """The highest ranks are kept, and among equals the ones added last."""
        self.count += 1
        is_full = len(self._kept) == self._most_rows
        (heappushpop if is_full else heappush)(self._kept, (rank, self.count, row))

    @property
    def facts(self) -> JsonRow:
        return {"count": self.count, "rows": [row for *_, row in sorted(self._kept, reverse=True)]}
