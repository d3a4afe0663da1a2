"""--timezone, and the options that take a time."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta, tzinfo
from typing import TYPE_CHECKING, Any

import click

from cli.terminal import complain

if TYPE_CHECKING:
    from ledger.queries.periods import Period

_ZONE_KEY, _NOW_KEY = "haltledger.zone", "haltledger.now"
_MOST_LIKELY_MONTHS = 24


def chosen_zone() -> tzinfo:
    """The zone in which this command reads, groups and prints times."""
    context = click.get_current_context(silent=True)
    zone: tzinfo = context.meta.get(_ZONE_KEY, UTC) if context else UTC
    return zone


@contextmanager
def shown_in(zone: tzinfo) -> Iterator[None]:
    """Choose the zone for a thread that runs no command."""
    with click.Context(click.Command(None)) as context:
        context.meta[_ZONE_KEY] = zone
        yield


def local(at: datetime) -> datetime:
    """`at` as the clocks of the chosen zone show it."""
    from ledger.queries.time_groups import in_zone  # here, so that --help starts quickly

    return in_zone(at, chosen_zone())


def format_time(at: datetime) -> str:
    """A time in the chosen zone, which --since reads back as the same second."""
    text = local(at).isoformat(" ", "seconds")
    return f"{text[:19]} {'UTC' if text[19:] == '+00:00' else text[19:]}"


def _choose_zone(context: click.Context, option: click.Parameter, name: str | None) -> None:
    if name is None:
        return
    zone = zone_named(name.strip())
    if context.meta.setdefault(_ZONE_KEY, zone) != zone:
        raise click.UsageError("--timezone is given twice, with different zones; give one")


def zone_named(name: str) -> tzinfo:
    from ledger.queries.periods import read_zone  # here, so that --help starts quickly

    try:
        return read_zone(name)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def timezone_option(*, hidden: bool = False) -> Callable[..., Any]:
    return click.option(
        "--timezone",
        metavar="ZONE",
        callback=_choose_zone,
        is_eager=True,  # --since is read in it
        expose_value=False,
        hidden=hidden,
        help="Read, group and print times in this zone, such as Europe/Berlin or +02:00. "
        "It may also follow the command. Default: UTC.",
    )


def accept_timezone(command: click.Command) -> None:
    """Let --timezone follow the name of this command, and of those under it."""
    if not any(option.name == "timezone" for option in command.params):
        timezone_option(hidden=True)(command)
    if isinstance(command, click.Group):
        for each in command.commands.values():
            accept_timezone(each)


def read_age(context: click.Context, option: click.Parameter, age: str | None) -> timedelta | None:
    """The callback of an option that chooses old runs, where a slip would choose them all."""
    from projections.durations import parse_duration

    if age is None:
        return None
    if age.endswith("m"):
        raise click.BadParameter(
            f"{age!r} could be minutes or months; give days or hours, such as 180d or 0.5h"
        )
    if age[-1:].isalpha():  # a bare 90 would be seconds
        with suppress(ValueError, OverflowError):
            now = datetime.now(UTC)
            return now - (now - parse_duration(age))  # which overflows before the year 1
    raise click.BadParameter(f"{age!r} is no age; give one with its unit, such as 90d or 12h")


def period_start(
    context: click.Context, option: click.Parameter, text: str | None
) -> datetime | None:
    """An option's callback: the first instant of the day or period that `text` names."""
    return None if text is None else named_period(text).start


def period_end(
    context: click.Context, option: click.Parameter, text: str | None
) -> datetime | None:
    """An option's callback: the first instant after the day or period that `text` names."""
    return None if text is None else named_period(text).end


def named_period(text: str) -> "Period":
    """Read a time or a period that was given on the command line."""
    from ledger.queries.periods import read_period

    context = click.get_current_context()
    now = context.meta.setdefault(_NOW_KEY, datetime.now(UTC))  # one "now" for all options
    try:
        period = read_period(text, chosen_zone(), now)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
    # Scripts rely on "m" for minutes, so it is not refused.
    match = re.fullmatch(r"(\d+) ?m(?: ago)?", text.strip())
    if match and int(match[1]) <= _MOST_LIKELY_MONTHS:
        complain(
            f"warning: {match[0]} is read as minutes; write {match[1]}mo for months, "
            f"or {match[1]}min for minutes without this warning"
        )
    return period
