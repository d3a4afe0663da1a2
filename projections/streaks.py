"""Failure streaks, loops and cycles over a run's observations, in constant space."""

from typing import NamedTuple, Self

LONGEST_PERIOD = 8
# How many observations are remembered, and so how many events a halt can name.
WINDOW = 64


class StreakEntry(NamedTuple):
    """One observation: a tool's outcome, a denial or an invalid decision. Or else one batch."""

    order: int  # the version at which its tool started
    version: int  # the version at which it was recorded
    failed: bool | None  # None leaves the count of failures as it is
    tool: str | None = None
    fingerprint: str | None = None  # None breaks a loop sequence
    # The rest is a batch's.
    tools: tuple[str, ...] = ()
    versions: tuple[int, ...] = ()
    calls: str | None = None  # equal for the same tools and arguments, whatever came of them


class Streaks(NamedTuple):
    """How many of the latest observations failed, and how often they repeat."""

    failures: int = 0
    recent: tuple[StreakEntry, ...] = ()
    # How many observations have come since the last one that breaks a loop sequence.
    unbroken: int = 0
    # matches[p - 1]: how many of the latest observations each equal the one p places before.
    matches: tuple[int, ...] = (0,) * LONGEST_PERIOD

    def after(self, seen: StreakEntry) -> Self:
        failures = 0 if seen.failed is False else self.failures + bool(seen.failed)
        recent = (*self.recent[1 - WINDOW :], seen)
        if seen.fingerprint is None:
            return type(self)(failures, recent)
        matches = [0] * LONGEST_PERIOD
        for period in range(1, min(self.unbroken, LONGEST_PERIOD) + 1):
            if self.recent[-period].fingerprint == seen.fingerprint:
                matches[period - 1] = self.matches[period - 1] + 1
        return type(self)(failures, recent, self.unbroken + 1, tuple(matches))

    def without_repeats(self) -> Self:
        return type(self)(self.failures, self.recent)

    @property
    def latest_tools(self) -> tuple[str, ...]:
        if not self.recent:
            return ()
        return self.recent[-1].tools if self.recent[-1].tool is None else (self.recent[-1].tool,)

    def repeats(self, period: int) -> int:
        """How many times in a row the latest `period` observations have come."""
        # A block of identical observations is a loop and no cycle, so that a tool's own
        # `loop_threshold` lets it poll while `cycle_threshold` is set.
        if self.unbroken < period or (period > 1 and self.matches[0] >= period - 1):
            return 0
        return self.matches[period - 1] // period + 1

    def versions(self, count: int, *, only_failed: bool = False) -> tuple[int, ...]:
        """The events of the latest `count` entries, as far as they are remembered."""
        if not count:
            return ()
        entries = [seen for seen in self.recent if seen.failed] if only_failed else self.recent
        latest = entries[-count:]
        return tuple(v for seen in latest for v in seen.versions or (seen.version,))[-WINDOW:]
