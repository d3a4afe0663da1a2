"""Failure streaks, loops and cycles over a run's observations, in constant space."""

from typing import NamedTuple, Self

LONGEST_PERIOD = 8
# How many observations are remembered, and so how many events a halt can name.
WINDOW = 64


class StreakEntry(NamedTuple):
    """One observation: a tool's outcome, a denial, or an invalid decision."""

    order: int  # the version at which its tool started
    version: int  # the version at which it was recorded
    failed: bool
    tool: str | None = None
    fingerprint: str | None = None  # None breaks a loop sequence


class Streaks(NamedTuple):
    """How many of the latest observations failed, and how often they repeat."""

    failures: int = 0
    recent: tuple[StreakEntry, ...] = ()
    # How many observations have come since the last one that breaks a loop sequence.
    unbroken: int = 0
    # matches[p - 1]: how many of the latest observations each equal the one p places before.
    matches: tuple[int, ...] = (0,) * LONGEST_PERIOD

    def after(self, seen: StreakEntry) -> Self:
        failures = self.failures + 1 if seen.failed else 0
        recent = (*self.recent[1 - WINDOW :], seen)
        if seen.fingerprint is None:
            return type(self)(failures, recent)
        matches = tuple(
            count + 1
            if period <= self.unbroken and self.recent[-period].fingerprint == seen.fingerprint
            else 0
            for period, count in enumerate(self.matches, start=1)
        )
        return type(self)(failures, recent, self.unbroken + 1, matches)

    def repeats(self, period: int) -> int:
        """How many times in a row the latest `period` observations have come."""
        # A block of identical observations is a loop and no cycle, so that a tool's own
        # `loop_threshold` lets it poll while `cycle_threshold` is set.
        if self.unbroken < period or (period > 1 and self.matches[0] >= period - 1):
            return 0
        return self.matches[period - 1] // period + 1

    def versions(self, count: int) -> tuple[int, ...]:
        """The events of the latest `count` observations, as far as they are remembered."""
        return tuple(seen.version for seen in self.recent[-count:]) if count else ()
