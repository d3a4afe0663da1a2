"""The stretch of time that a report is about."""

from datetime import datetime
from typing import NamedTuple


class Window(NamedTuple):
    since: datetime | None
    until: datetime | None  # exclusive

    def holds(self, at: datetime) -> bool:
        return self.overlaps(at, at)

    def overlaps(self, start: datetime, end: datetime | None) -> bool:
        """An `end` of None is still to come."""
        is_over_before = self.since is not None and end is not None and end < self.since
        return self.ends_after(start) and not is_over_before

    def ends_after(self, at: datetime) -> bool:
        return self.until is None or at < self.until
