"""A list that counts everything and keeps only its head, so that memory stays flat."""

from datetime import datetime
from heapq import heappush, heappushpop
from typing import Generic, TypedDict, TypeVar

Row = TypeVar("Row")
Rank = int | datetime | tuple[int, ...]  # one kind for each list


class Listing(TypedDict, Generic[Row]):
    count: int  # of all rows, kept or not
    rows: list[Row]


class CappedList(Generic[Row]):
    def __init__(self, most_rows: int | None) -> None:
        self.count = 0
        self._most_rows = most_rows
        self._kept: list[tuple[Rank, int, Row]] = []

    def add(self, row: Row, rank: Rank = 0) -> None:
        """Count a row. The highest ranks are kept, and among equals the ones added last."""
        self.count += 1
        if len(self._kept) == self._most_rows:
            heappushpop(self._kept, (rank, self.count, row))
        else:
            heappush(self._kept, (rank, self.count, row))

    @property
    def listing(self) -> Listing[Row]:
        return {"count": self.count, "rows": [row for *_, row in sorted(self._kept, reverse=True)]}
