"""The commands' filters and groupings, as a Python caller gives them."""

from collections.abc import Collection, Iterable, Mapping
from datetime import UTC, date, datetime, timedelta, tzinfo
from typing import TypedDict
from uuid import UUID

from ledger.queries.periods import Period, read_period
from ledger.queries.selection import STATUSES, RunFilter
from projections.reasons import ENDINGS
from projections.values import suggest

When = date | timedelta | str
Names = str | Iterable[str]


class Filters(TypedDict, total=False):
    """A run must pass every filter. It needs all of the tags, and one value of each other kind."""

    since: When | None
    until: When | None
    status: Names
    reason: Names
    name: Names
    user: Names | int | UUID
    route: Names
    model: Names
    tool: Names
    tags: Mapping[str, object]  # None is any value


def run_filter(given: Filters, zone: tzinfo, now: datetime) -> RunFilter:
    for keyword in given:
        if keyword not in (known := Filters.__annotations__):
            raise TypeError(f"{keyword!r} is no filter; {suggest(keyword, known)}")
    values = {key: names(key, given[key]) for key in given if key not in ("since", "until", "tags")}  # type: ignore[literal-required]
    status = values.get("status", ())
    require_among("status", status, STATUSES)
    if "imported" not in status:  # an imported run keeps its source's own word
        require_among("reason", values.get("reason", ()), ENDINGS)
    if not isinstance(tags := given.get("tags", {}), Mapping):
        raise TypeError(f"tags is a {type(tags).__name__}; give a dict of names and values")
    first, last = given.get("since"), given.get("until")
    since = None if first is None else _period("since", first, zone, now).start
    until = None if last is None else _period("until", last, zone, now).end
    if since and until and since >= until:
        raise ValueError("since is not before until, so no run can match; swap them")
    wanted = tuple((str(key), None if value is None else str(value)) for key, value in tags.items())
    return RunFilter(since, until, tag=wanted, **values)


def names(keyword: str, given: object) -> tuple[str, ...]:
    """One value or several. None and [] are refused, or a missing user would select everybody."""
    listed = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    values = list(listed)
    if not values or not all(isinstance(value, str | int | UUID) for value in values):
        raise TypeError(f"{keyword} is {given!r:.40}; give a string or several, or leave it out")
    return tuple(dict.fromkeys(map(str, values)))


def require_among(keyword: str, values: Iterable[str], known: Collection[str]) -> None:
    for value in values:
        if value not in known:
            raise ValueError(f"{value!r} is no {keyword}; {suggest(value, known)}")


def _period(keyword: str, when: When, zone: tzinfo, now: datetime) -> Period:
    if isinstance(when, datetime) and when.utcoffset() is None:
        raise ValueError(f"{keyword} has no time zone; give one, as datetime.now(UTC) has")
    if isinstance(when, datetime | timedelta):
        try:
            at = (now - when if isinstance(when, timedelta) else when).astimezone(UTC)
        except OverflowError:
            raise ValueError(
                f"{keyword} is outside the years 1 to 9999; leave it out to set no bound"
            ) from None
        return Period(at, at)
    if not isinstance(when, str | date):
        raise TypeError(f'{keyword} is a {type(when).__name__}; give a datetime, or text like "7d"')
    return read_period(str(when), zone, now)
