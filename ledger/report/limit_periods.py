"""The periods in which each route, or each name of a run, had each set of limits.

Code sets run limits, so no event says that they changed: the log knows only what each run had.
"""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from itertools import pairwise
from statistics import median_low
from typing import NamedTuple, TypedDict

from ledger.report.capped_list import CappedList, Listing
from projections.events import RunStarted
from projections.limits import Limits

# An application may work out a new limit, or a new name, for every run.
MOST_SETS = 5_000
MOST_NAMES = 5
_MOST_STRETCHES = 64
# A set that comes back more often than this is in use side by side with another. Its period then
# ends only at a pause that is many times its usual one.
_MOST_RETURNS, _LONG_PAUSE_TIMES = 6, 8


class LimitPeriod(TypedDict):
    route: str | None
    why: str | None
    limits: Limits
    names: list[str]
    has_more_names: bool
    runs: int
    first_at: datetime
    first_run_id: str
    first_owner: str
    last_at: datetime
    side_by_side: bool  # runs of the same route or name had other limits in this period too


class LimitPeriodsSection(Listing[LimitPeriod]):
    uncounted_runs: int


class _Group(NamedTuple):
    route: str | None
    name: str | None  # None on a route, and for the names that are too many to tell apart


@dataclass(slots=True)
class _Stretch:
    """Runs that had one set of limits, and the time from the first to the last."""

    first_at: datetime
    last_at: datetime
    first_run_id: str
    first_owner: str
    runs: int = 0
    names: list[str] = field(default_factory=list)  # at most one more than is shown
    longest_pause: timedelta = timedelta()  # in which another set was used

    def take(self, runs: int, names: list[str], first_at: datetime, last_at: datetime) -> None:
        self.runs += runs
        self.names = list(dict.fromkeys(self.names + names))[: MOST_NAMES + 1]
        self.first_at, self.last_at = min(self.first_at, first_at), max(self.last_at, last_at)


@dataclass(slots=True)
class _Set:
    why: str | None
    limits: Limits
    stretches: list[_Stretch] = field(default_factory=list)  # oldest first

    def pauses(self) -> list[timedelta]:
        return [late.first_at - early.last_at for early, late in pairwise(self.stretches)]

    def usual_pause(self) -> timedelta:
        """Zero for a set that came back only a few times."""
        pauses, joined = self.pauses(), [stretch.longest_pause for stretch in self.stretches]
        return max(*joined, median_low(pauses) if len(pauses) > _MOST_RETURNS else timedelta())

    def join(self, longest_pause: timedelta) -> None:
        """Join the stretches that are no further apart than this."""
        joined = self.stretches[:1]
        for late, pause in zip(self.stretches[1:], self.pauses(), strict=True):
            if pause > longest_pause:
                joined.append(late)
                continue
            early = joined[-1]
            early.take(late.runs, late.names, late.first_at, late.last_at)
            early.longest_pause = max(early.longest_pause, late.longest_pause, pause)
        self.stretches = joined


class LimitPeriods:
    def __init__(self, most_rows: int | None) -> None:
        self._most_rows = most_rows
        self._most_sets = most_rows and max(most_rows, MOST_SETS)
        self._groups: dict[_Group, dict[tuple[str | None, str], _Set]] = {}
        self._latest: dict[_Group, _Stretch] = {}
        self._sets = self.uncounted_runs = 0

    def add(self, run_id: str, started: RunStarted) -> None:
        """Runs come in the order of their ids, which is that of their starts but for clock skew."""
        if (found := self._set_of(started)) is None:
            self.uncounted_runs += 1
            return
        (group, used), at = found, started.at
        place = bisect_right(used.stretches, at, key=lambda stretch: stretch.first_at)
        own, latest = used.stretches[place - 1] if place else None, self._latest.get(group)
        if own is None or not (own is latest or at < own.last_at):
            own = _Stretch(at, at, run_id, started.owner)
            used.stretches.insert(place, own)
        own.take(1, [started.name], at, at)
        if latest is None or at >= latest.last_at:
            self._latest[group] = own
        if len(used.stretches) > 2 * _MOST_STRETCHES:
            used.join(median_low(used.pauses()))
            if self._latest[group] is own:
                self._latest[group] = used.stretches[-1]

    @property
    def section(self) -> LimitPeriodsSection:
        """Every period. Names that had the same limits throughout share a row."""
        rows = CappedList[LimitPeriod](self._most_rows)
        unchanged: dict[str, LimitPeriod] = {}
        for group, sets in self._groups.items():
            for row, _ in self._periods(group):
                if group.route is not None or len(sets) > 1:
                    rows.add(row, row["last_at"])
                else:
                    key = row["limits"].model_dump_json()
                    unchanged[key] = _together(unchanged[key], row) if key in unchanged else row
        for row in unchanged.values():
            rows.add(row, row["last_at"])
        return {**rows.listing, "uncounted_runs": self.uncounted_runs}

    def latest(self) -> Iterator[LimitPeriod]:
        """For each route or name, the limits of its last run, and any still in use beside them."""
        for group, last in self._latest.items():
            for row, stretch in self._periods(group):
                if last.last_at - stretch.last_at <= 2 * stretch.longest_pause:
                    yield row

    def _set_of(self, started: RunStarted) -> tuple[_Group, _Set] | None:
        key = started.route_why, started.limits.model_dump_json()
        own = _Group(started.route, started.name if started.route is None else None)
        for room, group in enumerate((own, _Group(started.route, None)), 1):
            if key in self._groups.get(group, ()):
                return group, self._groups[group][key]
            if self._most_sets is None or self._sets < room * self._most_sets:
                self._sets += 1
                new = _Set(started.route_why, started.limits)
                return group, self._groups.setdefault(group, {}).setdefault(key, new)
        return None

    def _periods(self, group: _Group) -> Iterator[tuple[LimitPeriod, _Stretch]]:
        sets = self._groups[group].values()
        for used in sets:
            used.join(timedelta.max if len(sets) == 1 else used.usual_pause() * _LONG_PAUSE_TIMES)
        periods = [(stretch, used) for used in sets for stretch in used.stretches]
        periods.sort(key=lambda period: (period[0].first_at, period[0].last_at))
        reached = periods[0][0].first_at
        for number, (stretch, used) in enumerate(periods, 1):
            is_overtaken = number < len(periods) and periods[number][0].first_at < stretch.last_at
            row: LimitPeriod = {
                "route": group.route,
                "why": used.why,
                "limits": used.limits,
                "names": stretch.names[:MOST_NAMES],
                "has_more_names": len(stretch.names) > MOST_NAMES,
                "runs": stretch.runs,
                "first_at": stretch.first_at,
                "first_run_id": stretch.first_run_id,
                "first_owner": stretch.first_owner,
                "last_at": stretch.last_at,
                "side_by_side": is_overtaken or stretch.first_at < reached,
            }
            reached = max(reached, stretch.last_at)
            yield row, stretch


def _together(one: LimitPeriod, other: LimitPeriod) -> LimitPeriod:
    names = list(dict.fromkeys(one["names"] + other["names"]))
    return {
        **min(one, other, key=lambda row: row["first_at"]),
        "names": names[:MOST_NAMES],
        "has_more_names": len(names) > MOST_NAMES
        or one["has_more_names"]
        or other["has_more_names"],
        "runs": one["runs"] + other["runs"],
        "last_at": max(one["last_at"], other["last_at"]),
    }
